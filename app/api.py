"""The FastAPI app, run in each HTTP process of `classify serve`, or alone by `uvicorn onnx_classify.api:app`."""

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from .errors import ClassifyError
from .heads.base import ask_for
from .serving.embedded import embedded_service
from .serving.http import huggingface, openapi, torchserve, triton, web
from .serving.http.bodies import Query, parse_images, parse_query
from .serving.http.middleware import CurrentCall, Gateway, OpenService
from .serving.http.request import Call
from .serving.http.responses import error_response, json_response
from .serving.service import Model
from .version import VERSION

_NO_QUERY = Query()

router = APIRouter()
health = APIRouter(tags=["Health"])


@router.put("/predict", include_in_schema=False)
@router.post(
    "/predict",
    tags=["Classify"],
    response_model=openapi.Results,
    responses=openapi.errors(),
    openapi_extra=openapi.PREDICT_REQUEST,
)
async def predict(call: CurrentCall) -> Response:
    """Classify one or more images, by POST or PUT. With at least one good image the status is 200."""
    settings = call.service.settings
    query = parse_query(text) if (text := call.scope["query_string"]) else _NO_QUERY
    model = call.service.find_model(query.model)
    inputs = model.bind(query.inputs)
    content_type = call.headers.get(b"content-type", b"")
    uploads = await call.read(model, lambda body: parse_images(body, content_type, settings.limits.max_images))
    logits = settings.logits if query.logits is None else query.logits
    results = await call.classify(
        model, uploads, [inputs] * len(uploads), ask_for(query.top_k or settings.top_k, logits)
    )
    return json_response({"results": [result.to_dict() for result in results]})


@router.get("/models", tags=["Classify"], responses=openapi.errors(401, 503))
async def models(call: CurrentCall) -> openapi.Models:
    """Each model, where it runs, and why it does not run on a higher rung."""
    if not call.service.models:
        call.service.require_ready()
    return openapi.Models(models=[_describe(model) for model in call.service.models])


@router.get("/metrics", tags=["Health"], response_class=Response, responses=openapi.errors(401))
async def metrics(call: CurrentCall) -> Response:
    """Prometheus text, summed over all processes."""
    return Response(await call.service.metrics(), media_type="text/plain; version=0.0.4")


@health.head("/health/live", include_in_schema=False)
@health.get("/health/live")
async def live() -> openapi.Health:
    """200 whenever the server answers at all."""
    return openapi.Health(status="live")


@health.head("/health/ready", include_in_schema=False)
@health.get("/health/ready", responses=openapi.errors(503))
async def ready(call: CurrentCall) -> openapi.Health:
    """503 while loading, restarting or draining; never because of load."""
    call.service.require_ready()
    return openapi.Health(status="ready")


def _describe(model: Model) -> openapi.ModelInfo:
    spec = model.spec
    replicas = [openapi.Replica(**msgspec.structs.asdict(status)) for status in model.replicas.values()]
    return openapi.ModelInfo(
        name=spec.name,
        default=model.index == 0,
        content_hash=spec.content_hash,
        inputs=[spec.image_input, *spec.further_inputs],
        outputs=[spec.output],
        recipe=spec.recipe,
        activation=spec.activation,
        replicas=replicas,
        **(replicas[0].model_dump() if replicas else {}),
    )


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    call: Call = request.scope["classify.call"]
    code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "bad_request")
    message = f"there is no {request.method} {call.path!r:.200}; POST images to /predict, and see /docs for the rest"
    response = error_response(call.path, ClassifyError(code, message))
    response.headers.update(error.headers or {})
    return response


async def _leave_to_gateway(request: Request, error: Exception) -> Response:
    raise error


def _create_app() -> FastAPI:
    app = FastAPI(
        title="onnx-classify",
        summary="Label photos with an image classifier. Expect new fields and error codes in later versions.",
        version=VERSION,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        swagger_ui_parameters={"tryItOutEnabled": True},
        exception_handlers={HTTPException: _no_such_route, Exception: _leave_to_gateway},
    )
    # Only so that the OpenAPI page offers to send a key. The gateway checks it.
    key = [Depends(HTTPBearer(auto_error=False, description="Needed if the server has an API key."))]
    for routes in (router, triton.router, huggingface.router, torchserve.router):
        app.include_router(routes, dependencies=key)
    for routes in (health, triton.health, torchserve.health, web.router):
        app.include_router(routes)
    return app


def create_gateway(open_service: OpenService) -> Gateway:
    """The app for `classify serve`, with none of FastAPI's own middleware in front of /predict."""
    return Gateway(_create_app(), open_service, predict)


app = _create_app()
app.add_middleware(Gateway, open_service=embedded_service, predict=predict)
