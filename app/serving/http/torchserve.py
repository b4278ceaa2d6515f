"""TorchServe's inference API, as its image classifier answers it."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel

from ...heads.base import ask_for
from . import openapi
from .bodies import bad_request, parse_images, parse_query_inputs
from .middleware import CurrentCall
from .responses import json_response

router = APIRouter(tags=["TorchServe"])
health = APIRouter(tags=["TorchServe"])


class TorchServeError(BaseModel):
    code: int
    type: str
    message: str


_ERRORS: dict[int | str, dict[str, Any]] = {"default": {"model": TorchServeError, "description": "An error."}}


@health.get("/ping", response_model=openapi.Health, responses={503: {"model": openapi.Health}})
async def ping(call: CurrentCall) -> Response:
    """`Healthy` when `/health/ready` is 200."""
    if call.service.phase == "ready":
        return json_response({"status": "Healthy"})
    return json_response({"status": "Unhealthy"}, 503, {"retry-after": "5"})


@router.api_route("/predictions/{name}/{version}", methods=["PUT", "POST"], include_in_schema=False)
@router.put("/predictions/{name}", include_in_schema=False)
@router.post(
    "/predictions/{name}",
    response_model=dict[str, float],
    responses=_ERRORS,
    openapi_extra=openapi.body({"multipart/form-data": openapi.json_object(data=openapi.FILE), **openapi.RAW_BODY}),
)
async def predictions(name: str, call: CurrentCall) -> Response:
    """One image's top labels and their probabilities, by POST or PUT. A version may follow the name."""
    settings = call.service.settings
    model = call.service.find_model(name)
    inputs = model.bind(parse_query_inputs(call.scope["query_string"]))
    content_type = call.headers.get(b"content-type", b"")
    uploads = await call.read(model, lambda body: parse_images(body, content_type, settings.limits.max_images))
    if len(uploads) > 1:
        raise bad_request("this route takes one image; send several to /predict")
    [result] = await call.classify(model, uploads, [inputs], ask_for(settings.top_k, logits=False))
    scores: dict[str, float] = {}
    for prediction in result.predictions:
        # Two classes may share a label, as ImageNet's cranes do.
        key = f"{prediction.label} ({prediction.index})" if prediction.label in scores else prediction.label
        scores[key] = prediction.score
    return json_response(scores)
