"""Hugging Face's image classification task, as `InferenceClient(model=URL)` calls it."""

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Response

from ...core.spec import Activation
from ...heads.base import ask_for
from ..uploads import Upload, bad_request, from_base64
from ..v2.replies import rank
from . import openapi
from .bodies import is_json, load_json, parse_query_inputs, parse_top_k
from .middleware import CurrentRequest
from .responses import json_response

router = APIRouter(tags=["Hugging Face"])


class TaskParameters(msgspec.Struct, forbid_unknown_fields=True):
    top_k: Annotated[int, msgspec.Meta(ge=1)] | Literal["all"] | None = None
    min_score: float | None = None
    function_to_apply: Activation | None = None


class LabelScore(msgspec.Struct):
    label: str
    score: float


def parse_task(body: bytes) -> tuple[Upload, TaskParameters]:
    if not is_json(body):
        return Upload(None, body), TaskParameters()
    document = load_json(body)
    if not isinstance(document, dict) or "inputs" not in document:
        raise bad_request('send the image itself, or JSON like {"inputs": "BASE64", "parameters": {"top_k": 3}}')
    try:
        parameters = msgspec.convert(document.get("parameters") or {}, TaskParameters)
    except ValueError as error:
        known = "top_k (at least 1, or all), min_score and function_to_apply (softmax, sigmoid or none)"
        raise bad_request(f"parameters may hold only {known}: {error!s:.200}") from None
    return Upload(None, from_base64(document["inputs"])), parameters


_TASK = openapi.json_object(inputs=openapi.BASE64, parameters=openapi.schema(TaskParameters))


@router.post(
    "/hf/{name}",
    responses=openapi.reply(list[LabelScore]) | openapi.PLAIN_ERRORS,
    openapi_extra=openapi.body({**openapi.RAW_BODY, "application/json": _TASK}),
)
async def image_classification(name: str, request: CurrentRequest) -> Response:
    """One image's labels, highest score first."""
    model = request.find_model(name)
    inputs = model.bind(parse_query_inputs(request.scope["query_string"]))
    upload, parameters = await request.read(model, parse_task)
    spec, function = model.spec, parameters.function_to_apply
    settings = request.service.settings
    top_k = parse_top_k(parameters.top_k or settings.top_k)
    min_score = settings.min_score if parameters.min_score is None else parameters.min_score
    # A model that ends in its own softmax or sigmoid must not get a second one.
    if function == spec.activation or (spec.activation == "none" and spec.gives_probabilities):
        function = None
    [result] = await request.classify([upload], [inputs], ask_for(top_k, function is not None, min_score))
    predictions = rank(spec, result.logits, function, top_k) if function and result.logits else result.predictions
    kept = (prediction for prediction in predictions if min_score is None or prediction.score >= min_score)
    return json_response([LabelScore(prediction.label, prediction.score) for prediction in kept])
