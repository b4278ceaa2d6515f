"""Reads an ONNX file with the `onnx` package, which is too slow to import for a model seen before."""

import contextlib
import hashlib
import math
import re
from collections import Counter
from pathlib import Path
from typing import Literal

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, inliner

from ...core.safe_writing import explain_os_error
from ...core.spec import TensorSpec
from ...errors import ModelError
from . import data_flow
from .input_scaling import read_front
from .nodes import all_nodes, all_tensors, external_place, opset_of
from .summary import CARD_KEY, TFLITE_REMEDY, GraphFacts

_BOX_OPERATORS = {"NonMaxSuppression", "EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"}
_METADATA_KEYS = re.compile(rf"author|task|names|imgsz|stride|image\..*|customvision\.preprocess\..*|{CARD_KEY}")
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull` to get the model itself",
    b"PK\x03\x04": "it is a zip archive, as PyTorch and Keras checkpoints are; export the model to ONNX first",
    b"\x80": "it is a Python pickle, which is never loaded; export the model to ONNX first",
    b"\x89HDF": "it is a Keras HDF5 file; export the model to ONNX first",
    b"<": "it is a web page; download the file itself, not the page about it",
    b"\xff\xd8\xff": "it is a JPEG; -m takes the model, and photos follow without a flag",
}


def inspect_onnx(path: Path) -> GraphFacts:
    model, files, digest = _read(path)
    if model.functions:
        model = inliner.inline_local_functions(model)
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    leftovers = data_flow.leftover_inputs(graph) - weights
    not_fed = weights | leftovers
    inputs = tuple(_describe(value) for value in graph.input if value.name not in not_fed)
    scores = data_flow.probabilities(graph, {tensor.name for tensor in inputs})
    sigmoids = data_flow.probabilities(graph, {tensor.name for tensor in inputs}, only_sigmoid=True)
    operators = {node.op_type for node in all_nodes(graph)}
    return GraphFacts(
        content_hash=digest,
        file_sizes=files,
        inputs=inputs,
        outputs=_outputs(model),
        probabilities=tuple(value.name for value in graph.output if value.name in scores),
        independent=tuple(value.name for value in graph.output if value.name in sigmoids),
        rankings=data_flow.rankings(graph),
        finds_boxes=bool(operators & _BOX_OPERATORS),
        precision=_precision(graph, operators),
        metadata={
            key: each.value for each in model.metadata_props if _METADATA_KEYS.fullmatch(key := each.key.lower())
        },
        producer=model.producer_name,
        name=graph.name if isinstance(graph.name, str) else "",
        opset=opset_of(model) or None,
        fronts={each.name: read_front(graph, each.name) for each in inputs},
        quantisation=data_flow.quantisation(graph),
        wrapped={name: data_flow.class_names(node) for name, node in data_flow.wrappers(graph).items()},
        has_leftover_inputs=bool(leftovers),
        in_training_mode=any(data_flow.training_nodes(graph)),
        scales_by_batch=bool(operators & {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}),
    )


def external_files(path: Path) -> dict[str, int]:
    """Return the files that hold a model's weights, relative to its folder, each with the bytes that it must have."""
    return _external_files(_parse(path)[0], path)


def content_hash(path: Path) -> str:
    return _read(path)[2]


def write_with_card(serialised: bytes, card: str, path: Path) -> None:
    """Write a model with `card` in place of any that it has. Protobuf lets the entry follow the model's own bytes."""
    model = ModelProto.FromString(serialised)
    graph = _before_card(model, serialised)
    if len(graph) == len(serialised) and any(entry.key == CARD_KEY for entry in model.metadata_props):
        helper.set_model_props(model, {each.key: each.value for each in model.metadata_props if each.key != CARD_KEY})
        graph = memoryview(model.SerializeToString())
    with path.open("wb") as file:
        file.write(graph)
        file.write(_card_bytes(card))


def _before_card(model: ModelProto, serialised: bytes) -> memoryview:
    """Leave the card out, so that a model's hash is that of its graph and weights, whoever copied it."""
    ending = b"".join(_card_bytes(entry.value) for entry in model.metadata_props if entry.key == CARD_KEY)
    return memoryview(serialised)[: len(serialised) - len(ending) * serialised.endswith(ending)]


def _card_bytes(card: str) -> bytes:
    serialised: bytes = ModelProto(metadata_props=[{"key": CARD_KEY, "value": card}]).SerializeToString()
    return serialised


def _read(path: Path) -> tuple[ModelProto, dict[str, int], str]:
    model, data = _parse(path)
    digest = hashlib.sha256(_before_card(model, data))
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
    elif data[4:8] == b"TFL3":
        cause = f"it is a TensorFlow Lite model; {TFLITE_REMEDY}"
    raise ModelError(f"{path} is not an ONNX model: {cause if data else 'the file is empty'}")


def _external_files(model: ModelProto, path: Path) -> dict[str, int]:
    files: dict[str, int] = {}
    for tensor in all_tensors(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            name, offset, length = external_place(tensor, path)
            files[name] = max(files.get(name, 0), offset + length)
    return dict(sorted(files.items()))


def _precision(graph: GraphProto, operators: set[str]) -> Literal["fp32", "fp16", "int8"]:
    if any(sign in operator for operator in operators for sign in ("uantizeLinear", "QLinear", "Integer")):
        return "int8"
    values = Counter[int]()
    for tensor in all_tensors(graph):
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
