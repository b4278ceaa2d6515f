"""Tensors as the Open Inference Protocol writes them. numpy is imported late: most HTTP processes never need it."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ...core.spec import Activation, ModelSpec, TensorSpec
from ...results import Prediction
from ..service import Upload
from .bodies import bad_request, check_count, from_base64

if TYPE_CHECKING:
    from numpy.typing import NDArray

DATATYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
}
_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_LENGTH_BYTES = 4
_SEND_THE_FILE = "send the image file's bytes as a BYTES input named 'image', shaped [N] or [N, 1]"
_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class InputParameters(Struct):
    binary_data_size: _Count | None = None


class RequestInput(Struct):
    name: str
    shape: Annotated[list[_Count], Meta(max_length=16)]
    datatype: str
    parameters: InputParameters | None = None
    data: list[Any] | None = None


class OutputParameters(Struct):
    binary_data: bool | None = None
    classification: _Count = 0
    shared_memory_region: str | None = None


class RequestOutput(Struct):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(Struct):
    binary_data_output: bool = False


class InferRequest(Struct):
    inputs: list[RequestInput]
    id: str | None = None
    outputs: list[RequestOutput] | None = None
    parameters: RequestParameters | None = None


class Inference(NamedTuple):
    id: str | None
    uploads: list[Upload]
    values: list[dict[str, object]]
    """Each image's further inputs."""
    binary: bool
    classification: int


def parse_inference(body: bytes, header_length: bytes | None, spec: ModelSpec, max_images: int) -> Inference:
    if header_length is not None and not (header_length[:12].isdigit() and int(header_length[:12]) <= len(body)):
        raise bad_request("Inference-Header-Content-Length must be the length of the body's JSON part")
    position = len(body) if header_length is None else int(header_length[:12])
    try:
        request = msgspec.json.decode(body[:position], type=InferRequest)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise bad_request(f"the body is not an inference request: {error}") from None
    tensors: dict[str, tuple[RequestInput, bytes | None]] = {}
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if tensor.name in tensors or (size is None) == (tensor.data is None):
            raise bad_request(f"input {tensor.name!r:.80} must come once, with either data or binary_data_size")
        tensors[tensor.name] = (tensor, None if size is None else body[position : position + size])
        position += size or 0
    if position != len(body):
        raise bad_request(f"the request describes {position} bytes, but its body has {len(body)}")
    if "image" not in tensors or tensors["image"][0].datatype != "BYTES":
        raise bad_request(f"this server does the preprocessing, and takes no image tensor: {_SEND_THE_FILE}")
    uploads = _read_images(*tensors.pop("image"), max_images)
    values: list[dict[str, object]] = [{} for _ in uploads]
    for name, (tensor, raw) in tensors.items():
        for image_values, value in zip(values, _split(spec, name, _read_array(tensor, raw), len(uploads)), strict=True):
            image_values[name] = value
    return Inference(request.id, uploads, values, *_read_output_options(request, spec))


def _read_output_options(request: InferRequest, spec: ModelSpec) -> tuple[bool, int]:
    binary = bool(request.parameters and request.parameters.binary_data_output)
    outputs = request.outputs or [RequestOutput(spec.output.name)]
    if [output.name for output in outputs] != [spec.output.name]:
        raise bad_request(f"model {spec.name} has one output, {spec.output.name!r}")
    options = outputs[0].parameters or OutputParameters()
    if options.shared_memory_region is not None:
        raise bad_request("shared memory is not supported; take the output in the response")
    return binary if options.binary_data is None else options.binary_data, options.classification


def _read_images(tensor: RequestInput, raw: bytes | None, max_images: int) -> list[Upload]:
    if not tensor.shape or not tensor.shape[0] or tensor.shape[1:] not in ([], [1]):
        raise bad_request(f"the input 'image' has the shape {tensor.shape}: {_SEND_THE_FILE}")
    count = tensor.shape[0]
    check_count(count, max_images)
    uploads, position = [], 0
    if raw is None:
        for element in (tensor.data or [])[: count + 1]:
            element = element[0] if isinstance(element, list) and len(element) == 1 else element
            uploads.append(Upload(None, from_base64(element.get("b64") if isinstance(element, dict) else element)))
    else:
        while position < len(raw) and len(uploads) < count:
            start = position + _LENGTH_BYTES
            position = start + int.from_bytes(raw[position:start], "little")
            uploads.append(Upload(None, raw[start:position]))
    if len(uploads) != count or position != len(raw or b""):
        raise bad_request(f"the data of input 'image' does not match its shape {tensor.shape}")
    return uploads


def _read_array(tensor: RequestInput, raw: bytes | None) -> "NDArray[Any]":
    import numpy as np

    if tensor.datatype not in _DTYPES:
        raise bad_request(f"input {tensor.name!r:.80} has the datatype {tensor.datatype!r:.40}, not a numeric one")
    try:
        array = np.array(tensor.data) if raw is None else np.frombuffer(raw, _DTYPES[tensor.datatype])
        return array.reshape(tensor.shape)
    except ValueError:
        raise bad_request(f"the data of input {tensor.name!r:.80} does not match its shape {tensor.shape}") from None


def _split(spec: ModelSpec, name: str, array: "NDArray[Any]", count: int) -> list[object]:
    """A row for each image if the first axis is the batch, else the same value for all."""
    declared = next((tensor.shape for tensor in spec.further_inputs if tensor.name == name), ())
    own_axis = array.ndim == len(declared) > 0 and declared[0] not in (1, spec.image_input.shape[0])
    return list(array) if array.shape[:1] == (count,) and not own_axis else [array] * count


def one_image_shape(spec: ModelSpec, tensor: TensorSpec) -> list[int]:
    """`tensor`'s shape without its batch axis, and at least one-dimensional."""
    batched = tensor.shape[:1] in ((1,), spec.image_input.shape[:1])
    return [size if isinstance(size, int) else -1 for size in tensor.shape[batched:]] or [1]


def output_shape(spec: ModelSpec, classes: int) -> list[int]:
    shape = one_image_shape(spec, spec.output)
    return shape if math.prod(shape) == classes and min(shape) > 0 else [classes]


def pack_numbers(values: Sequence[Sequence[float]], dtype: str) -> bytes:
    import numpy as np

    return np.array(values, dtype).tobytes()


def pack_strings(texts: Iterable[str]) -> bytes:
    return b"".join(len(data).to_bytes(_LENGTH_BYTES, "little") + data for data in map(str.encode, texts))


def rank(spec: ModelSpec, outputs: list[float], activation: Activation, top_k: int) -> list[Prediction]:
    """One image's top classes, scored in another way than the model's own."""
    import numpy as np

    from ...heads.top_k import rank as rank_outputs

    [indices], [scores], _ = rank_outputs(activation, np.array([outputs]), top_k)
    named = spec.labels and spec.labels[spec.yes_or_no :]
    return [
        Prediction(index, named[index] if named else str(index), score)
        for index, score in zip(indices, scores, strict=True)
    ]
