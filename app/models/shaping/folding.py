"""Runs a graph once to learn every shape, and replaces whatever no input's values affect with a constant."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from ..graph.edits import model_like, run_to_see
from ..graph.nodes import attribute, dependants, load_inlined, reads, with_data
from .static_graph import LARGE_BYTES, Array, CannotShapeError, StaticGraph

_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
# The shape of what these make follows from the values of every input.
_SIZED_BY_ALL = {"NonZero", "Compress", "Unique", "NonMaxSuppression", "Range", "ConstantOfShape", "If", "Loop", "Scan"}
# For these, it follows from the values of every input but the first.
_SIZED_BY_OPERANDS = {"Reshape", "Expand", "Slice", "Split", "Tile", "Pad", "Resize", "Upsample", "TopK", "OneHot"}
_SIZED_BY_OPERANDS |= {"Squeeze", "Unsqueeze", "CenterCropPad", "Col2Im", "AffineGrid"}


def read_graph(path: Path, outputs: list[str]) -> StaticGraph:
    """Read the part of a model that these outputs need. Its shapes are not known yet."""
    model = load_inlined(path)
    if model.graph.sparse_initializer:
        raise CannotShapeError("it has sparse weights")
    declared = {entry.name: entry for entry in model.graph.output}
    ends = helper.make_graph([], model.graph.name or "graph", model.graph.input, [declared[name] for name in outputs])
    header = model_like(model, ends)
    header.producer_name = model.producer_name
    header.metadata_props.extend(model.metadata_props)
    graph = StaticGraph(header, [], {})
    graph.nodes = _take_constants(graph, model.graph, path)
    graph.drop_unused()
    return graph


def has_arithmetic_to_fold(graph: StaticGraph) -> bool:
    varying = _varying(graph)
    return any(node.op_type != "Identity" and varying.isdisjoint(node.output) for node in graph.nodes)


def fold(graph: StaticGraph, feed: Mapping[str, Array]) -> None:
    """Fix the graph to the shapes of this feed."""
    while True:
        varying = _varying(graph)
        _require_steady_shapes(graph, varying)
        branching = [node for node in graph.nodes if node.op_type == "If" and not varying.isdisjoint(node.output)]
        if not branching:
            break
        taken = _observe(graph, feed, [branching[0].input[0]], [])[0]
        _inline_branch(graph, branching[0], taken=bool(taken[branching[0].input[0]].item()))

    kept = [node for node in graph.nodes if not varying.isdisjoint(node.output)]
    needed = {*graph.outputs, *(name for node in kept for name in node.input if name)}
    made = [name for node in kept for name in node.output if name]
    values, shapes = _observe(graph, feed, needed - varying - graph.constants.keys(), made)
    graph.nodes = kept
    graph.shapes = {name: array.shape for name, array in feed.items()} | shapes
    graph.constants |= values
    graph.drop_unused()


def _take_constants(graph: StaticGraph, source: GraphProto, path: Path) -> list[NodeProto]:
    """Put the weights of `source` among the graph's constants, and return copies of its other nodes."""
    graph.constants |= {weight.name: numpy_helper.to_array(with_data(weight, path)) for weight in source.initializer}
    nodes = []
    for node in source.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.constants[node.output[0]] = numpy_helper.to_array(with_data(node.attribute[0].t, path))
        elif node.op_type == "Constant" and node.attribute[0].name.startswith(("value_int", "value_float")):
            dtype = np.int64 if "int" in node.attribute[0].name else np.float32
            graph.constants[node.output[0]] = np.array(helper.get_attribute_value(node.attribute[0]), dtype)
        else:
            nodes.append(NodeProto.FromString(node.SerializeToString()))
    return nodes


def _varying(graph: StaticGraph) -> set[str]:
    """Return the tensors that depend on the values of an input, and not only on its shape."""
    # Quantised weights stay as they are, since providers look for their DequantizeLinear.
    kept = [node.output[0] for node in graph.nodes if node.op_type in ("DequantizeLinear", *_RANDOM)]
    return dependants(graph.nodes, [*kept, *(entry.name for entry in graph.header.graph.input)])


def _require_steady_shapes(graph: StaticGraph, varying: set[str]) -> None:
    """Refuse a graph for which one run does not stand for all. No proof on a few photos could show that."""
    for node in graph.nodes:
        operator = node.op_type
        if varying.isdisjoint(node.output):
            continue
        if node.domain not in _KNOWN_DOMAINS or operator in _RANDOM or "Sequence" in operator or "Optional" in operator:
            raise CannotShapeError(f"the shapes of its {operator} cannot be followed")
        by_operands = operator in _SIZED_BY_OPERANDS or operator.startswith("Reduce")
        deciding = node.input[1:] if by_operands else reads(node) if operator in _SIZED_BY_ALL else []
        if not varying.isdisjoint({"If": node.input, "OneHot": node.input[1:2]}.get(operator, deciding)):
            raise CannotShapeError(f"what its {operator} makes depends on the values of its inputs")


def _inline_branch(graph: StaticGraph, node: NodeProto, *, taken: bool) -> None:
    branch = attribute(node, "then_branch" if taken else "else_branch", None)
    nodes = _take_constants(graph, branch, Path())
    results = zip(branch.output, node.output, strict=True)
    nodes += [helper.make_node("Identity", [inner.name], [outer]) for inner, outer in results]
    place = graph.nodes.index(node)
    graph.nodes[place : place + 1] = nodes


def _observe(
    graph: StaticGraph, feed: Mapping[str, Array], values: Iterable[str], shapes: list[str]
) -> tuple[dict[str, Array], dict[str, tuple[int, ...]]]:
    """Run the graph, and return the values of some tensors and the shapes of others."""
    model = ModelProto.FromString(graph.header.SerializeToString())
    # The large weights become inputs, so that they are not copied and may exceed what a protobuf holds.
    large = {name: a for name, a in graph.constants.items() if a.nbytes >= LARGE_BYTES and a.dtype.isbuiltin == 1}
    for name, array in graph.constants.items():
        if name in large:
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    model.graph.node.extend(graph.nodes)
    return run_to_see(model, {**feed, **large}, sorted(values), shapes)
