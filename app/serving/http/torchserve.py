"""TorchServe's inference API, as its image classifier answers it."""

from fastapi import APIRouter, Response

from ...heads.base import ask_for
from ..uploads import bad_request
from . import openapi
from .bodies import parse_query_inputs
from .middleware import CurrentRequest
from .responses import TorchServeError, json_response

router = APIRouter(tags=["TorchServe"])
health = APIRouter(tags=["TorchServe"])


@health.get("/ping", responses=openapi.reply(dict[str, str]) | openapi.reply(dict[str, str], "Not ready.", 503))
async def ping(request: CurrentRequest) -> Response:
    """`Healthy` when `/health/ready` is 200."""
    if request.service.phase == "ready":
        return json_response({"status": "Healthy"})
    return json_response({"status": "Unhealthy"}, 503, {"retry-after": "5"})


@router.api_route("/predictions/{name}/{version}", methods=["PUT", "POST"], include_in_schema=False)
@router.put("/predictions/{name}", include_in_schema=False)
@router.post(
    "/predictions/{name}",
    responses=openapi.reply(dict[str, float]) | openapi.reply(TorchServeError, "An error.", "default"),
    openapi_extra=openapi.body({"multipart/form-data": openapi.json_object(data=openapi.FILE), **openapi.RAW_BODY}),
)
async def predictions(name: str, request: CurrentRequest) -> Response:
    """One image's top labels and their probabilities, by POST or PUT. A version may follow the name."""
    model = request.find_model(name)
    inputs = model.bind(parse_query_inputs(request.scope["query_string"]))
    uploads = await request.read(model, request.parse_images)
    if len(uploads) > 1:
        raise bad_request("this route takes one image; send several to /predict")
    settings = request.service.settings
    [result] = await request.classify(
        uploads, [inputs], ask_for(settings.top_k, logits=False, min_score=settings.min_score)
    )
    scores: dict[str, float] = {}
    for prediction in result.predictions:
        # Two classes may share a label, as ImageNet's cranes do.
        key = f"{prediction.label} ({prediction.index})" if prediction.label in scores else prediction.label
        scores[key] = prediction.score
    return json_response(scores)
