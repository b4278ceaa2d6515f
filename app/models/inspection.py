"""Reads an ONNX file with the `onnx` package, which is too slow to import for a model seen before."""

import contextlib
import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner

from ..core.files import explain_os_error
from ..core.spec import TensorSpec
from ..errors import ModelError
from .facts import GraphFacts

_SQUASHING = {"Softmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid"}
# What comes out of these is a score if their first input is.
_REARRANGING = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice", "Split", "Dropout"),
    *("Cast", "CastLike", "Clip", "QuantizeLinear", "DequantizeLinear", "ReduceMean", "ReduceMax", "ReduceSum"),
    *("GlobalAveragePool", "AveragePool"),
}
# And out of these, as in an ensemble, if every input is a score or a constant.
_COMBINING = {"Add", "Sub", "Sum", "Mean", "Max", "Mul", "Div", "Concat"}
_KEEPING_PLACES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Softmax", "Sigmoid"}
_BOX_OPERATORS = {"NonMaxSuppression", "EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"}
_METADATA_KEYS = {"author", "task", "names", "imgsz"}
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull` to get the model itself",
    b"PK\x03\x04": "it is a zip archive, as PyTorch and Keras checkpoints are; export the model to ONNX first",
    b"\x80": "it is a Python pickle, which is never loaded; export the model to ONNX first",
    b"\x89HDF": "it is a Keras HDF5 file; export the model to ONNX first",
    b"<": "it is a web page; download the file itself, not the page about it",
    b"\xff\xd8\xff": "it is a JPEG; -m takes the model, and photos follow without a flag",
}


def inspect_onnx(path: Path) -> GraphFacts:
    model, files, content_hash = _read(path)
    if model.functions:
        model = inliner.inline_local_functions(model)
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = tuple(_describe(value) for value in graph.input if value.name not in weights)
    scores = _scores(graph, {tensor.name for tensor in inputs})
    return GraphFacts(
        content_hash=content_hash,
        file_sizes=files,
        inputs=inputs,
        outputs=_outputs(model),
        probabilities=tuple(value.name for value in graph.output if value.name in scores),
        rankings=_rankings(graph),
        finds_boxes=any(node.op_type in _BOX_OPERATORS for node in _nodes(graph)),
        precision=_precision(graph),
        metadata={entry.key: entry.value for entry in model.metadata_props if entry.key in _METADATA_KEYS},
    )


def external_files(path: Path) -> dict[str, int]:
    """The files that hold a model's weights, relative to its folder, each with the bytes that it must have."""
    return _external_files(_parse(path)[0], path)


def single_file(path: Path) -> bytes:
    """The model with its external data taken in."""
    serialised: bytes = onnx.load(path, format="protobuf").SerializeToString()
    return serialised


def _read(path: Path) -> tuple[ModelProto, dict[str, int], str]:
    model, data = _parse(path)
    digest = hashlib.sha256(data)
    files = {path.name: len(data)}
    del data
    for name, needed in _external_files(model, path).items():
        try:
            with (path.parent / name).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
                files[name] = file.tell()
        except OSError as error:
            raise ModelError(
                f"model {path} keeps its weights in {name}, which cannot be read: {error.strerror}; "
                "copy that file beside the model"
            ) from None
        if files[name] < needed:
            raise ModelError(
                f"{name}, which holds the weights of model {path}, is cut short: it has {files[name]:,} bytes "
                f"of {needed:,}; copy or download it again"
            )
    return model, files, digest.hexdigest()


def _parse(path: Path) -> tuple[ModelProto, bytes]:
    with explain_os_error(f"cannot read model {path}", ModelError):
        data = path.read_bytes()
    with contextlib.suppress(DecodeError):
        model = ModelProto.FromString(data)
        # Opsets are stored after the graph, so a file cut between the two lacks them.
        if model.graph.output and model.opset_import:
            return model, data
    causes = (cause for start, cause in _LOOKALIKES.items() if data.startswith(start))
    cause = next(causes, "it is cut short, damaged or of another format; copy, download or export it again")
    if data[8:10] == b'{"':
        cause = "it holds safetensors weights; pass the folder that has it and its config.json"
    raise ModelError(f"{path} is not an ONNX model: {cause if data else 'the file is empty'}")


def _external_files(model: ModelProto, path: Path) -> dict[str, int]:
    files: dict[str, int] = {}
    for tensor in _tensors(model.graph):
        if tensor.data_location != TensorProto.EXTERNAL:
            continue
        fields = {entry.key: entry.value for entry in tensor.external_data}
        name, extent = fields.get("location", ""), [fields.get(key) or "0" for key in ("offset", "length")]
        if not name or Path(name).anchor or ".." in Path(name).parts or not all(map(str.isdecimal, extent)):
            raise ModelError(
                f"model {path} looks for its weights at {name!r}, which is not a place inside its folder; "
                "export it again with the weights beside it"
            )
        files[name] = max(files.get(name, 0), sum(map(int, extent)))
    return dict(sorted(files.items()))


def _nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for each in _graphs(graph):
        yield from each.node


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs(inner)


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for each in _graphs(graph):
        yield from each.initializer
        yield from (attribute.t for node in each.node for attribute in node.attribute if attribute.HasField("t"))


def _precision(graph: GraphProto) -> Literal["fp32", "fp16", "int8"]:
    operators = {node.op_type for node in _nodes(graph)}
    if any(sign in operator for operator in operators for sign in ("uantizeLinear", "QLinear", "Integer")):
        return "int8"
    values = Counter[int]()
    for tensor in _tensors(graph):
        values[tensor.data_type] += math.prod(tensor.dims)
    return "fp16" if values[TensorProto.FLOAT16] > values[TensorProto.FLOAT] else "fp32"


def _outputs(model: ModelProto) -> tuple[TensorSpec, ...]:
    declared = tuple(map(_describe, model.graph.output))
    if all(tensor.shape and all(isinstance(size, int) for size in tensor.shape[1:]) for tensor in declared):
        return declared
    # Exporters often leave the number of classes unsaid, though the graph fixes it.
    try:
        return tuple(map(_describe, onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return declared


def _describe(value: ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    try:
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    except KeyError:
        dtype = (value.type.WhichOneof("value") or "unknown").removesuffix("_type")
    shape = tuple(size.dim_value if size.dim_value > 0 else size.dim_param or None for size in tensor.shape.dim)
    return TensorSpec(name=value.name, dtype="string" if dtype == "object" else dtype, shape=shape)


def _scores(graph: GraphProto, inputs: set[str]) -> set[str]:
    """The values that are probabilities, found in one pass since nodes are stored in running order."""
    varying, scores = set(inputs), set[str]()
    made_by: dict[str, str] = {}
    for node in graph.node:
        sources = [name for name in node.input if name in varying]
        if not sources and node.input:
            continue
        if node.op_type not in ("Constant", "Shape"):
            varying.update(node.output)
        first = node.input[0] if node.input else ""
        if (
            node.op_type in _SQUASHING
            or (node.op_type in _REARRANGING and first in scores)
            or (node.op_type in _COMBINING and scores.issuperset(sources))
            or (node.op_type == "Exp" and made_by.get(first) == "LogSoftmax")
            or (node.op_type == "Div" and [made_by.get(name) for name in node.input] == ["Exp", "ReduceSum"])
        ):
            scores.update(node.output)
        made_by.update(dict.fromkeys(node.output, node.op_type))
    return scores


def _rankings(graph: GraphProto) -> tuple[str, ...]:
    searched = {name for node in graph.node if node.op_type == "ArgMax" for name in node.input}
    ranked = set[str]()
    for node in graph.node:
        if (
            node.op_type in ("TopK", "ArgMax")
            or (node.op_type == "ReduceMax" and searched.intersection(node.input))
            or (node.op_type in _KEEPING_PLACES and ranked.intersection(node.input[:1]))
        ):
            ranked.update(node.output)
    return tuple(value.name for value in graph.output if value.name in ranked)
