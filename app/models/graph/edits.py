"""Holds the edits that rewrites of an ONNX graph share. Each takes a model as `load_inlined` gives it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ..side_session import open_side_session
from .nodes import inner_graphs, reads

_LARGE_WEIGHT = 4096


def rename_tensor(graph: GraphProto, old: str, new: str) -> None:
    """Rename a tensor everywhere but among the graph's inputs and outputs."""
    read_instead(graph, old, new)
    for node in graph.node:
        node.output[:] = [new if name == old else name for name in node.output]
    entries: list[Any] = [*graph.value_info, *graph.initializer]
    for entry in entries:
        if entry.name == old:
            entry.name = new


def read_instead(graph: GraphProto, old: str, new: str) -> None:
    """Make nodes read another tensor, also in branches and loops that have none of their own by that name."""
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for inner in inner_graphs(node):
            given: list[Any] = [*inner.input, *inner.initializer]
            if all(entry.name != old for entry in given) and all(old not in each.output for each in inner.node):
                read_instead(inner, old, new)


def split_off_weights(model: ModelProto) -> tuple[ModelProto, list[TensorProto]]:
    """Return a copy whose large fp32 weights are inputs, and those weights. Such a copy is quick to copy again."""
    graph = model.graph
    large = {
        w.name: w for w in graph.initializer if w.data_type == TensorProto.FLOAT and math.prod(w.dims) > _LARGE_WEIGHT
    }
    inputs = [*graph.input, *(helper.make_tensor_value_info(name, w.data_type, w.dims) for name, w in large.items())]
    small = [weight for weight in graph.initializer if weight.name not in large]
    light = helper.make_graph(graph.node, graph.name, inputs, graph.output, small, None, graph.value_info)
    light.sparse_initializer.extend(graph.sparse_initializer)
    return model_like(model, light), list(large.values())


def model_like(model: ModelProto, graph: GraphProto) -> ModelProto:
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def model_of_nodes(
    model: ModelProto, nodes: Sequence[NodeProto], outputs: Iterable[str], inputs: Iterable[ValueInfoProto] = ()
) -> ModelProto:
    """Return a model of some nodes, which takes `inputs` and whichever of the model's own they read."""
    outputs = list(outputs)
    needed = {*outputs, *(name for node in nodes for name in reads(node))} - {x for node in nodes for x in node.output}
    weights = [weight for weight in model.graph.initializer if weight.name in needed]
    inputs = [*inputs, *(entry for entry in model.graph.input if entry.name in needed)]
    declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return model_like(model, helper.make_graph(nodes, "part", inputs, declared, weights))


def run_to_see(
    model: ModelProto, feed: Mapping[str, Any], values: Sequence[str], shapes: Sequence[str]
) -> tuple[dict[str, Any], dict[str, tuple[int, ...]]]:
    """Run a model on the CPU for the values of some tensors and the shapes of others, in place of its outputs."""
    questions = [*(("Identity", name) for name in values), *(("Shape", name) for name in shapes)]
    readers = [helper.make_node(operator, [name], [f"{name}/observed_{operator}"]) for operator, name in questions]
    model.graph.node.extend(readers)
    del model.graph.output[:]
    model.graph.output.extend(helper.make_empty_tensor_value_info(reader.output[0]) for reader in readers)
    found = open_side_session(model.SerializeToString(), optimise=False).run(None, feed)
    sizes = {name: tuple(array.tolist()) for name, array in zip(shapes, found[len(values) :], strict=True)}
    return dict(zip(values, found, strict=False)), sizes
