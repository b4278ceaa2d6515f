"""Finds what a class activation map needs: the map that a network pools, and the linear layer that scores it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from ...core.spec import FeatureMap
from ..graph.edits import model_of_nodes
from ..graph.nodes import attribute, load_inlined, makers_of, take_in_weights
from ..side_session import open_side_session
from .open_graph import OpenGraph

_MEANS = ("GlobalAveragePool", "AveragePool", "ReduceMean")


def add_feature_map(network: OpenGraph) -> tuple[str, dict[str, Any]] | None:
    """Make an output of the map that is pooled. Return its name and the fields of its `FeatureMap`, if there is one."""
    head = network.head()
    pool = head and network.makers.get(network.before_reshaping(head.input[0]))
    if not (head and pool and pool.op_type in _MEANS and network.is_constant(head.input[1])):
        return None
    places, pooled = (network.shapes.get(name, ()) for name in (pool.input[0], pool.output[0]))
    if len(places) != 4 or not pooled:
        return None
    channels = math.prod(pooled) // places[0]
    channels_first = _pools_last_axes(pool, places, channels)
    if channels_first is None:
        return None
    rows, columns = places[2:] if channels_first else places[1:3]
    if min(rows, columns) < 2:
        return None
    width = channels * rows * columns
    output = network.add_output(network.reshape(network.as_float(pool.input[0]), -1, width), width)
    classes_first = not (head.op_type == "MatMul" or (head.op_type == "Gemm" and not attribute(head, "transB", 0)))
    grid = {"rows": rows, "columns": columns, "channels_first": channels_first}
    return output, {**grid, "weights": head.input[1], "classes_first": classes_first}


def class_weights(feature_map: FeatureMap, channels: int) -> NDArray[np.float32]:
    """Return a row of weights for each class. They are computed, since a graph may store them quantised."""
    model = load_inlined(feature_map.graph)
    cast = helper.make_node("Cast", [feature_map.weights], ["class weights"], to=TensorProto.FLOAT)
    nodes, _ = makers_of([*model.graph.node, cast], cast.output)
    part = take_in_weights(model_of_nodes(model, nodes, cast.output), feature_map.graph)
    weights: NDArray[np.float32] = open_side_session(part.SerializeToString(), threads=1).run(None, {})[0]
    return weights.reshape(-1, channels) if feature_map.classes_first else weights.reshape(channels, -1).T


def _pools_last_axes(pool: NodeProto, places: tuple[int, ...], channels: int) -> bool | None:
    """Tell whether a node pools the last axes. Return None if unknown, or if a channel keeps several values."""
    first, last = places[1] == channels, places[3] == channels
    if pool.op_type != "ReduceMean":
        return first or None
    return first if first != last else None
