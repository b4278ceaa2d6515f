"""The Open Inference Protocol v2 over REST, with Triton's binary tensors, classification and model configuration."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel

from ...heads.base import ask_for
from ...version import VERSION
from ..service import Model
from . import openapi
from .middleware import CurrentCall
from .request import raise_first_fault
from .responses import encode_json, json_response
from .tensors import DATATYPES, one_image_shape, output_shape, pack_numbers, pack_strings, parse_inference, rank

router = APIRouter(prefix="/v2", tags=["Triton and KServe"], responses=openapi.PLAIN_ERRORS)
health = APIRouter(prefix="/v2/health", tags=["Triton and KServe"])

_MODEL = "/models/{name}"
_VERSION = "/models/{name}/versions/{version}"
_PLATFORM = "onnxruntime_onnx"


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class Tensor(TensorMetadata):
    data: list[Any] = []
    parameters: dict[str, Any] = {}


class InferResponse(BaseModel):
    model_name: str
    model_version: str
    id: str = ""
    outputs: list[Tensor]


@health.get("/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@health.get("/ready", responses=openapi.PLAIN_ERRORS)
async def server_ready(call: CurrentCall) -> dict[str, bool]:
    call.service.require_ready()
    return {"ready": True}


@router.get("")
async def server_metadata() -> ServerMetadata:
    extensions = ["binary_tensor_data", "classification", "model_configuration"]
    return ServerMetadata(name="onnx-classify", version=VERSION, extensions=extensions)


@router.get(_VERSION, include_in_schema=False)
@router.get(_MODEL)
async def model_metadata(name: str, call: CurrentCall) -> ModelMetadata:
    """Here and below, `/versions/N` may follow the name."""
    return _describe(call.service.find_model(name))


@router.get(_VERSION + "/ready", include_in_schema=False)
@router.get(_MODEL + "/ready")
async def model_ready(name: str, call: CurrentCall) -> dict[str, str | bool]:
    call.service.find_model(name)
    call.service.require_ready()
    return {"name": name, "ready": True}


@router.get(_VERSION + "/config", include_in_schema=False)
@router.get(_MODEL + "/config")
async def model_config(name: str, call: CurrentCall) -> dict[str, Any]:
    def configured(tensor: TensorMetadata) -> dict[str, Any]:
        data_type = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        return {"name": tensor.name, "data_type": f"TYPE_{data_type}", "dims": tensor.shape[1:]}

    metadata = _describe(call.service.find_model(name))
    return {
        "name": name,
        "platform": _PLATFORM,
        "max_batch_size": call.service.settings.limits.max_images,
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
    response_model=InferResponse,
    openapi_extra=openapi.body({"application/json": {"schema": {"type": "object"}, "example": _EXAMPLE}}),
)
async def infer(name: str, call: CurrentCall) -> Response:
    """Image files as a BYTES input named `image`: binary, or base64 in JSON."""
    model = call.service.find_model(name)
    spec, max_images = model.spec, call.service.settings.limits.max_images
    header_length = call.headers.get(b"inference-header-content-length")
    request = await call.read(model, lambda body: parse_inference(body, header_length, spec, max_images))
    inputs = [model.bind(values) for values in request.values]
    results = await call.classify(model, request.uploads, inputs, ask_for(1, logits=True))
    # A tensor has no place for one image's error.
    raise_first_fault(results)
    rows = [result.logits or [] for result in results]
    data: list[Any]
    if request.classification:
        ranked = [rank(spec, row, "none", request.classification) for row in rows]
        data = [f"{p.score:f}:{p.index}:{p.label}" for predictions in ranked for p in predictions]
        datatype, shape = "BYTES", [len(ranked[0])]
    else:
        data = [value for row in rows for value in row]
        datatype, shape = DATATYPES[spec.output.dtype], output_shape(spec, len(rows[0]))
    output: dict[str, Any] = {"name": spec.output.name, "datatype": datatype, "shape": [len(rows), *shape]}
    reply: dict[str, Any] = {"model_name": name, "model_version": "1", "outputs": [output]}
    if request.id is not None:
        reply["id"] = request.id
    if not request.binary:
        output["data"] = data
        return json_response(reply)
    raw = pack_strings(data) if request.classification else pack_numbers(rows, spec.output.dtype)
    output["parameters"] = {"binary_data_size": len(raw)}
    header = encode_json(reply)
    headers = {"inference-header-content-length": str(len(header))}
    return Response(header + raw, headers=headers, media_type="application/octet-stream")


def _describe(model: Model) -> ModelMetadata:
    spec = model.spec

    def batched(name: str, datatype: str, shape: list[int]) -> TensorMetadata:
        return TensorMetadata(name=name, datatype=datatype, shape=[-1, *shape])

    classes = next((status.classes for status in model.replicas.values()), -1)
    further = [batched(t.name, DATATYPES[t.dtype], one_image_shape(spec, t)) for t in spec.further_inputs]
    return ModelMetadata(
        name=model.name,
        versions=["1"],
        platform=_PLATFORM,
        inputs=[batched("image", "BYTES", [1]), *further],
        outputs=[batched(spec.output.name, DATATYPES[spec.output.dtype], output_shape(spec, classes))],
    )
