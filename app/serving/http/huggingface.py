"""Hugging Face's image classification task, as `InferenceClient(model=URL)` calls it."""

from typing import NamedTuple

from fastapi import APIRouter, Response
from pydantic import BaseModel

from ...core.spec import Activation
from ...heads.base import ask_for
from . import openapi
from .bodies import Upload, bad_request, check_top_k, from_base64, is_json, load_json, parse_query_inputs
from .middleware import CurrentCall
from .responses import json_response
from .tensors import rank

router = APIRouter(tags=["Hugging Face"])

_FUNCTIONS = ("softmax", "sigmoid", "none")
_PARAMETERS = openapi.json_object(top_k={"type": "integer", "minimum": 1}, function_to_apply={"enum": _FUNCTIONS})


class LabelScore(BaseModel):
    label: str
    score: float


class Task(NamedTuple):
    upload: Upload
    top_k: int | None = None
    function: Activation | None = None


def parse_task(body: bytes) -> Task:
    if not is_json(body):
        return Task(Upload(None, body))
    document = load_json(body)
    if not isinstance(document, dict) or "inputs" not in document:
        raise bad_request('send the image itself, or JSON like {"inputs": "BASE64", "parameters": {"top_k": 3}}')
    parameters = document.get("parameters") or {}
    if not isinstance(parameters, dict) or parameters.keys() - {"top_k", "function_to_apply"}:
        raise bad_request("parameters may hold only top_k and function_to_apply")
    top_k, function = parameters.get("top_k"), parameters.get("function_to_apply")
    if function is not None and function not in _FUNCTIONS:
        raise bad_request(f"function_to_apply must be softmax, sigmoid or none, not {function!r:.40}")
    upload = Upload(None, from_base64(document["inputs"]))
    return Task(upload, None if top_k is None else check_top_k(top_k, "top_k"), function)


@router.post(
    "/hf/{name}",
    response_model=list[LabelScore],
    responses=openapi.PLAIN_ERRORS,
    openapi_extra=openapi.body(
        {
            **openapi.RAW_BODY,
            "application/json": openapi.json_object(inputs=openapi.BASE64, parameters=_PARAMETERS["schema"]),
        }
    ),
)
async def image_classification(name: str, call: CurrentCall) -> Response:
    """One image's labels, highest score first."""
    model = call.service.find_model(name)
    inputs = model.bind(parse_query_inputs(call.scope["query_string"]))
    task = await call.read(model, parse_task)
    top_k = task.top_k or call.service.settings.top_k
    [result] = await call.classify(model, [task.upload], [inputs], ask_for(top_k, logits=task.function is not None))
    scored = [(prediction.label, prediction.score) for prediction in result.predictions]
    if task.function and result.logits and task.function != model.spec.activation:
        # A model that ends in its own softmax must not get a second one.
        ready_made = model.spec.activation == "none" and all(0 <= value <= 1 for value in result.logits)
        ranked = rank(model.spec, result.logits, "none" if ready_made else task.function, top_k)
        scored = [(prediction.label, prediction.score) for prediction in ranked]
    return json_response([{"label": label, "score": score} for label, score in scored])
