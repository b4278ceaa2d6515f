"""The Open Inference Protocol v2 over REST, with Triton's binary tensors, classification and model configuration."""

from collections.abc import Sequence

from fastapi import APIRouter, Response
from msgspec import Struct

from ...heads.base import ask_for
from ...version import VERSION
from ..service import Model, raise_first_error
from . import openapi, tensors
from .middleware import CurrentRequest
from .responses import encode_json, json_response

router = APIRouter(prefix="/v2", tags=["Triton and KServe"], responses=openapi.PLAIN_ERRORS)
health = APIRouter(prefix="/v2/health", tags=["Triton and KServe"])

_MODEL = "/models/{name}"
_VERSION = "/models/{name}/versions/{version}"
_PLATFORM = "onnxruntime_onnx"


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(Struct):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class Tensor(TensorMetadata, omit_defaults=True):
    data: Sequence[float | str] | None = None
    parameters: dict[str, int] | None = None


class InferResponse(Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[Tensor]
    id: str | None = None


@health.get("/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@health.get("/ready", responses=openapi.PLAIN_ERRORS)
async def server_ready(request: CurrentRequest) -> dict[str, bool]:
    request.service.require_ready()
    return {"ready": True}


@router.get("", responses=openapi.reply(ServerMetadata))
async def server_metadata() -> Response:
    extensions = ["binary_tensor_data", "classification", "model_configuration"]
    return json_response(ServerMetadata("onnx-classify", VERSION, extensions))


@router.get(_VERSION, include_in_schema=False)
@router.get(_MODEL, responses=openapi.reply(ModelMetadata))
async def model_metadata(name: str, request: CurrentRequest) -> Response:
    """Here and below, `/versions/N` may follow the name."""
    return json_response(_describe(request.find_model(name)))


@router.get(_VERSION + "/ready", include_in_schema=False)
@router.get(_MODEL + "/ready")
async def model_ready(name: str, request: CurrentRequest) -> dict[str, str | bool]:
    request.find_model(name)
    request.service.require_ready()
    return {"name": name, "ready": True}


@router.get(_VERSION + "/config", include_in_schema=False)
@router.get(_MODEL + "/config")
async def model_config(name: str, request: CurrentRequest) -> dict[str, object]:
    def configured(tensor: TensorMetadata) -> dict[str, object]:
        data_type = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        return {"name": tensor.name, "data_type": f"TYPE_{data_type}", "dims": tensor.shape[1:]}

    metadata = _describe(request.find_model(name))
    return {
        "name": name,
        "platform": _PLATFORM,
        "max_batch_size": request.service.settings.limits.max_images,
        "input": [{**configured(tensor), "format": "FORMAT_NONE"} for tensor in metadata.inputs],
        "output": [configured(tensor) for tensor in metadata.outputs],
    }


_EXAMPLE = {
    "inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": ["BASE64"]}],
    "outputs": [{"name": "logits", "parameters": {"classification": 5}}],
}


@router.post(_VERSION + "/infer", include_in_schema=False)
@router.post(
    _MODEL + "/infer",
    responses=openapi.reply(InferResponse),
    openapi_extra=openapi.body(
        {"application/json": {"schema": openapi.schema(tensors.InferRequest), "example": _EXAMPLE}}
    ),
)
async def infer(name: str, request: CurrentRequest) -> Response:
    """Image files as a BYTES input named `image`: binary, or base64 in JSON."""
    model = request.find_model(name)
    spec, max_images = model.spec, request.service.settings.limits.max_images
    header_length = request.headers.get(b"inference-header-content-length")
    asked = await request.read(model, lambda body: tensors.parse_inference(body, header_length, spec, max_images))
    inputs = [model.bind(values) for values in asked.values]
    results = await request.classify(asked.uploads, inputs, ask_for(1, logits=True))
    # A tensor has no place for one image's error.
    raise_first_error(results)
    rows = [result.logits or [] for result in results]
    if asked.classification:
        ranked = [tensors.rank(spec, row, "none", asked.classification) for row in rows]
        texts = [f"{p.score:f}:{p.index}:{p.label}" for predictions in ranked for p in predictions]
        output = Tensor(spec.output.name, "BYTES", [len(rows), len(ranked[0])], texts)
    else:
        shape, numbers = tensors.output_shape(spec, len(rows[0])), [value for row in rows for value in row]
        output = Tensor(spec.output.name, tensors.DATATYPES[spec.output.dtype], [len(rows), *shape], numbers)
    reply = InferResponse(name, "1", [output], asked.id)
    if not asked.binary:
        return json_response(reply)
    raw = tensors.pack_strings(texts) if asked.classification else tensors.pack_numbers(rows, spec.output.dtype)
    output.data, output.parameters = None, {"binary_data_size": len(raw)}
    header = encode_json(reply)
    headers = {"inference-header-content-length": str(len(header))}
    return Response(header + raw, headers=headers, media_type="application/octet-stream")


def _describe(model: Model) -> ModelMetadata:
    spec, datatypes = model.spec, tensors.DATATYPES
    inputs = [TensorMetadata("image", "BYTES", [-1, 1])]
    for tensor in spec.further_inputs:
        inputs.append(
            TensorMetadata(tensor.name, datatypes[tensor.dtype], [-1, *tensors.one_image_shape(spec, tensor)])
        )
    shape = tensors.output_shape(spec, model.engine.status().classes or -1)
    output = TensorMetadata(spec.output.name, datatypes[spec.output.dtype], [-1, *shape])
    return ModelMetadata(spec.name, ["1"], _PLATFORM, inputs, [output])
