"""The class activation map: a network that ends in pooling and a linear layer scores every place that it pools."""

import math

from onnx import NodeProto, helper

from ...core.spec import ModelSpec
from .network import Network

_MEANS = ("GlobalAveragePool", "AveragePool", "ReduceMean")


def add_class_activation(network: Network, spec: ModelSpec) -> tuple[str, tuple[int, int]] | None:
    """Add the map of each image's best class. Gives its output, rows and columns, or None for another network."""
    head = network.head()
    pool = head and network.makers.get(network.before_reshaping(head.input[0]))
    if not (head and pool and pool.op_type in _MEANS):
        return None
    places, pooled, kernel = (network.shapes.get(name, ()) for name in (pool.input[0], pool.output[0], head.input[1]))
    if len(places) != 4 or not (pooled and kernel):
        return None
    channels = math.prod(pooled) // places[0]
    channels_first = _pools_last_axes(pool, places, channels)
    if channels_first is None:
        return None
    rows, columns = places[2:] if channels_first else places[1:3]
    if min(rows, columns) < 2:
        return None

    node, reshape, classes = network.node, network.reshape, math.prod(kernel) // channels
    matrix = network.as_float(head.input[1])
    if head.op_type == "MatMul" or (head.op_type == "Gemm" and not _attribute(head, "transB")):
        matrix = node("Transpose", matrix)
    scores = reshape(network.as_float(spec.output.name), -1, classes)
    weights = node("Gather", reshape(matrix, classes, channels), node("ArgMax", scores, axis=1, keepdims=0))
    features = network.as_float(pool.input[0])
    if channels_first:
        heat = node("MatMul", reshape(weights, -1, 1, channels), reshape(features, -1, channels, rows * columns))
    else:
        heat = node("MatMul", reshape(features, -1, rows * columns, channels), reshape(weights, -1, channels, 1))
    return network.add_output(reshape(heat, -1, rows * columns), rows * columns), (rows, columns)


def _pools_last_axes(pool: NodeProto, places: tuple[int, ...], channels: int) -> bool | None:
    """None if it leaves more than one value a channel, or if the shapes do not tell."""
    first, last = places[1] == channels, places[3] == channels
    if pool.op_type != "ReduceMean":
        return first or None
    return first if first != last else None


def _attribute(node: NodeProto, name: str) -> object:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), None)
