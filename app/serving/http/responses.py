"""The one place where an error becomes a response, in the words of the protocol that was called."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from ...core.text import valid_text
from ...errors import ClassifyError

STATUSES = {
    "bad_request": 400,
    "unauthorized": 401,
    "unknown_model": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "timeout": 408,
    "too_large": 413,
    "unsupported_format": 415,
    "corrupt_image": 422,
    "abandoned": 499,
    "inference_failed": 500,
    "internal_error": 500,
    "overloaded": 503,
    "unavailable": 503,
}
_HEADERS = {
    "unauthorized": {"www-authenticate": "Bearer"},
    "timeout": {"connection": "close"},
    "overloaded": {"retry-after": "1"},
    "unavailable": {"retry-after": "5"},
}
_TORCHSERVE_TYPES = {
    401: "InvalidKeyException",
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}

# Specs and recipes are pydantic models.
encode_json = msgspec.json.Encoder(enc_hook=lambda model: model.model_dump(mode="json")).encode


class Fault(msgspec.Struct):
    code: str
    message: str


class Error(msgspec.Struct):
    error: Fault


class PlainError(msgspec.Struct):
    error: str


class TorchServeError(msgspec.Struct):
    code: int
    type: str
    message: str


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


def error_response(path: str, error: ClassifyError) -> Response:
    status = STATUSES.get(error.code, 500)
    # JSON can name half a surrogate pair, which UTF-8 cannot carry back.
    message = valid_text(error.message)
    content: object = Error(Fault(error.code, message))
    if path.startswith(("/v2", "/hf/")):
        content = PlainError(message)
    elif path.startswith(("/predictions/", "/ping")):
        content = TorchServeError(status, _TORCHSERVE_TYPES.get(status, "BadRequestException"), message)
    return json_response(content, status, _HEADERS.get(error.code))
