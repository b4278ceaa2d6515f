"""The shapes on the OpenAPI page. Routes write their JSON directly, and tests hold it to these."""

from typing import Any

from pydantic import BaseModel, Field

from ...core.recipe import Recipe
from ...core.spec import Activation, TensorSpec


class Prediction(BaseModel):
    index: int
    label: str
    score: float


class Fault(BaseModel):
    code: str = Field(examples=["unsupported_format"])
    message: str


class Classified(BaseModel):
    source: str | None = Field(description="The upload's file name.")
    model: str
    provider: str = Field(description="Where this image really ran.", examples=["cuda"])
    predictions: list[Prediction] = Field(description="Highest score first.")
    logits: list[float] = Field(default_factory=list, description="Only with `logits=true`.")


class Refused(BaseModel):
    source: str | None
    error: Fault


class Results(BaseModel):
    results: list[Classified | Refused] = Field(description="One for each image, in the order sent.")


class Error(BaseModel):
    error: Fault


class PlainError(BaseModel):
    error: str


class Health(BaseModel):
    status: str = Field(examples=["ready"])


class Replica(BaseModel):
    provider: str | None = Field(None, description="Null while no engine is up.")
    precision: str | None = None
    decoder: str | None = Field(None, description="`cpu`, or `hardware+cpu`.")
    tuned: bool = Field(False, description="Whether it runs on the tuned CUDA path.")
    passed_over: dict[str, str] = Field({}, description="Why each higher rung is not in use.")
    notes: list[str] = Field([], description="Whatever else keeps the model from its fastest path.")
    classes: int | None = None
    max_batch_size: int | None = None


class ModelInfo(Replica):
    name: str
    default: bool
    content_hash: str
    inputs: list[TensorSpec] = Field(description="The image's first.")
    outputs: list[TensorSpec] = Field(description="The one that is read.")
    recipe: Recipe
    activation: Activation
    replicas: list[Replica] = Field(description="One for each engine that is up. The fields above are the first's.")


class Models(BaseModel):
    models: list[ModelInfo]


FILE = {"type": "string", "format": "binary"}
BASE64 = {"type": "string", "description": "Base64, or a data URI."}
RAW_BODY = {"application/octet-stream": {"schema": FILE}}
_ERRORS = {
    400: "`bad_request`: no image, bad base64 or a bad parameter",
    401: "`unauthorized`",
    404: "`unknown_model`",
    408: "`timeout`: the upload stalled",
    413: "`too_large`",
    415: "`unsupported_format`",
    422: "`corrupt_image`",
    500: "`inference_failed`",
    503: "`overloaded` or `unavailable`, with `Retry-After`",
}
PLAIN_ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"model": PlainError, "description": "An error, with the status that /predict would give."}
}


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": _ERRORS[status]} for status in statuses or _ERRORS}


def body(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}


def json_object(**properties: Any) -> dict[str, Any]:
    return {"schema": {"type": "object", "properties": properties}}


def _parameter(name: str, description: str, **schema: Any) -> dict[str, Any]:
    return {"name": name, "in": "query", "description": description, "schema": schema}


PREDICT_REQUEST = {
    "parameters": [
        _parameter("top_k", "Labels for each image.", type="integer", minimum=1),
        _parameter("logits", "Add the model's raw output.", type="boolean"),
        _parameter("model", "A name from `/models`; by default the first.", type="string"),
        _parameter("inputs", 'Further model inputs, as `{"input.NAME": VALUE}`.', type="object", example={}),
    ],
    **body(
        {
            "multipart/form-data": json_object(file={"type": "array", "items": FILE}),
            "application/json": json_object(image=BASE64, images={"type": "array", "items": BASE64}),
            **RAW_BODY,
        }
    ),
}
