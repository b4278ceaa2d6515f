"""The one place where an error becomes a response, in the words of the protocol that was called."""

from collections.abc import Mapping
from typing import Any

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
    400: "BadRequestException",
    401: "InvalidKeyException",
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}

encode_json = msgspec.json.Encoder().encode


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


def error_response(path: str, error: ClassifyError) -> Response:
    status = STATUSES.get(error.code, 500)
    # JSON can name half a surrogate pair, which UTF-8 cannot carry back.
    message = valid_text(error.message)
    content: dict[str, Any] = {"error": {"code": error.code, "message": message}}
    if path.startswith(("/v2", "/hf/")):
        content = {"error": message}
    elif path.startswith(("/predictions/", "/ping")):
        content = {"code": status, "type": _TORCHSERVE_TYPES.get(status, "BadRequestException"), "message": message}
    return json_response(content, status, _HEADERS.get(error.code))
