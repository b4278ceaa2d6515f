"""Answers the small questions that every reader of an ONNX graph has."""

from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner

from ...errors import ModelError

SHAPE_READERS = ("Shape", "Size")


def load_inlined(path: Path, *, with_weights: bool = False) -> ModelProto:
    """Load a model with its functions written out as nodes. External weights stay on disk unless asked for."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    model = inliner.inline_local_functions(model) if model.functions else model
    # Before IR version 4 every weight had to be an input too. We never feed one.
    remove_named(model.graph.input, {weight.name for weight in model.graph.initializer})
    model.ir_version = max(model.ir_version, 4)
    return take_in_weights(model, path) if with_weights else model


def take_in_weights(model: ModelProto, path: Path) -> ModelProto:
    for tensor in all_tensors(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(with_data(tensor, path))
    return model


def remove_named(entries: Any, names: Container[str]) -> None:
    for place in reversed(range(len(entries))):
        if entries[place].name in names:
            del entries[place]


def with_data(tensor: TensorProto, model: Path) -> TensorProto:
    """Return a tensor with its values. The onnx package refuses linked files, of which the Hub's cache is made."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return tensor
    name, offset, length = external_place(tensor, model)
    with (model.parent / name).open("rb") as file:
        file.seek(offset)
        data = file.read(length or -1)
    return TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)


def external_place(tensor: TensorProto, model: Path) -> tuple[str, int, int]:
    """Return the file that holds a tensor's values, with their offset and length. A length of 0 means all the rest."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    name, offset, length = fields.get("location", ""), fields.get("offset") or "0", fields.get("length") or "0"
    if not name or Path(name).anchor or ".." in Path(name).parts or not (offset + length).isdecimal():
        raise ModelError(
            f"model {model} looks for its weights at {name!r}, which is not a place inside its folder; "
            "export it again with the weights beside it"
        )
    return name, int(offset), int(length)


def all_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for each in all_graphs(graph):
        yield from each.initializer
        yield from (entry.t for node in each.node for entry in node.attribute if entry.HasField("t"))


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for each in all_graphs(graph):
        yield from each.node


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in inner_graphs(node):
            yield from all_graphs(inner)


def inner_graphs(node: NodeProto) -> Iterator[GraphProto]:
    for entry in node.attribute:
        yield from [entry.g] if entry.HasField("g") else entry.graphs


def has_subgraph(graph: GraphProto) -> bool:
    """Tell whether a node has a subgraph, which may read any tensor by its name."""
    return len(list(all_graphs(graph))) > 1


def is_operator(node: NodeProto | None, *operators: str) -> bool:
    return node is not None and node.op_type in operators and not node.domain


def opset_of(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def reads(node: NodeProto) -> list[str]:
    """Return a node's inputs, with whatever its branches read."""
    inner = [name for entry in node.attribute for each in entry.g.node for name in reads(each)]
    return [*filter(None, node.input), *inner]


def dependants(nodes: Iterable[NodeProto], names: Iterable[str]) -> set[str]:
    """Return these tensors, and all that depend on their values and not only on their shapes."""
    reached = set(names)
    for node in nodes:
        if node.op_type not in SHAPE_READERS and not reached.isdisjoint(reads(node)):
            reached.update(filter(None, node.output))
    return reached


def makers_of(
    nodes: Sequence[NodeProto], names: Iterable[str], given: Container[str] = ()
) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes that make some tensors from the given ones, and those tensors with all that the nodes read."""
    needed, kept = set(names), []
    for node in reversed(nodes):
        if any(name in needed and name not in given for name in node.output):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1], needed
