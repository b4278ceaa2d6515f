"""The one place where an error becomes a response, in the words of the protocol that was called."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from ...core.user_text import valid_text
from ...errors import ClassifyError, RequestError
from ...results import Result
from ..request import STATUSES, NoGoodImageError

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


class HeadersTooLargeError(RequestError):
    def __init__(self, limit: int) -> None:
        advice = "send fewer or shorter ones, or raise max_header_bytes in the server's config"
        super().__init__("too_large", f"the URL and headers are over the limit of {limit / 1024:.3g} KiB; {advice}")


class Fault(msgspec.Struct):
    code: str
    message: str


class Error(msgspec.Struct):
    """`results` is there if images were read, and holds the error of each."""

    error: Fault
    results: list[Result] = []


class PlainError(msgspec.Struct):
    error: str


class TorchServeError(msgspec.Struct):
    code: int
    type: str
    message: str


class _JsonResponse(Response):
    """Starlette works out the headers of any response in general, which takes longer than encoding the results."""

    def __init__(self, content: object, status: int) -> None:
        self.body, self.status_code, self.background = encode_json(content), status, None
        self.raw_headers = [(b"content-length", b"%d" % len(self.body)), (b"content-type", b"application/json")]


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    response = _JsonResponse(content, status)
    if headers:
        response.headers.update(headers)
    return response


def error_response(path: str, error: ClassifyError) -> Response:
    status = 431 if isinstance(error, HeadersTooLargeError) else STATUSES.get(error.code, 500)
    # JSON can name half a surrogate pair, which UTF-8 cannot carry back.
    message = valid_text(error.message)
    results = {"results": [each.to_dict() for each in error.results]} if isinstance(error, NoGoodImageError) else {}
    content: object = {"error": Fault(error.code, message), **results}
    if path.startswith(("/v2", "/hf/")):
        content = PlainError(message)
    elif path.startswith(("/predictions/", "/ping")):
        content = TorchServeError(status, _TORCHSERVE_TYPES.get(status, "BadRequestException"), message)
    return json_response(content, status, _HEADERS.get(error.code))
