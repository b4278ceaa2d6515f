"""What every request passes: CORS, the request id, the key, errors, the count and the log."""

import hmac
import itertools
import logging
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from time import perf_counter
from typing import Annotated, cast

from fastapi import Depends, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import ClassifyError, RequestError
from ..service import Service
from .listening import api_key_of
from .request import HttpRequest
from .responses import error_response

logger = logging.getLogger(__name__)

OpenService = Callable[[], AbstractAsyncContextManager[Service]]

_PAGES = {"/", "/page.css", "/page.js", "/docs", "/openapi.json"}
_HEALTH_ROUTES = {"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/ping"}
_REQUEST_ID = re.compile(rb"[\w.:/=+-]{1,128}")


async def _current_request(request: Request) -> HttpRequest:
    return cast(HttpRequest, request.scope["classify.request"])


CurrentRequest = Annotated[HttpRequest, Depends(_current_request)]


async def _refuse(request: HttpRequest, error: ClassifyError, send: Send) -> None:
    response, linger = error_response(request.path, error), request.closes_with_body_unread
    if linger:
        response.headers["connection"] = "close"
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": linger})
    if linger:
        await request.discard_body()
        await send({"type": "http.response.body"})


class ServiceMiddleware:
    """Opens the service, and calls `predict` itself, since FastAPI's routing would double a request's cost."""

    def __init__(
        self, app: ASGIApp, open_service: OpenService, predict: Callable[[HttpRequest], Awaitable[Response]]
    ) -> None:
        self._app = app
        self._open_service = open_service
        self._predict = predict
        self._entry: ASGIApp | None = None
        self._id_prefix = secrets.token_hex(6).encode()
        self._ids = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._entry is None:
            raise RuntimeError("no model is loaded: turn on the lifespan protocol in your ASGI server")
        else:
            await self._entry(scope, receive, send)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        async with AsyncExitStack() as stack:
            try:
                self._start(await stack.enter_async_context(self._open_service()))
            except Exception as error:
                if not isinstance(error, ClassifyError):
                    logger.exception("start-up failed")
                await send({"type": "lifespan.startup.failed", "message": str(error)})
                return
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    def _start(self, service: Service) -> None:
        server = service.settings.server
        self._service = service
        self._key = api_key_of(server)
        self._log_requests = server.log_format == "json"
        self._entry = self._handle
        if server.cors_origins:
            self._entry = CORSMiddleware(
                self._handle,
                allow_origins=[origin.rstrip("/") for origin in server.cors_origins],
                allow_methods=["GET", "POST", "PUT"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "Server-Timing", "X-Request-ID"],
            )

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(self._service, scope, receive)
        path = request.path
        request_id = request.headers.get(b"x-request-id")
        if not (request_id and _REQUEST_ID.fullmatch(request_id)):
            request_id = b"%s-%x" % (self._id_prefix, next(self._ids))
        status = 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ours = ((b"x-request-id", request_id), (b"server-timing", request.server_timing()))
                message["headers"] = [*message["headers"], *ours]
                request.release()
            await send(message)

        try:
            if self._key and path not in _HEALTH_ROUTES and path not in _PAGES:
                self._check_key(request.headers.get(b"authorization", b""))
            if path == "/predict" and scope["method"] in ("POST", "PUT"):
                await (await self._predict(request))(scope, receive, send_with_headers)
            else:
                scope["classify.request"] = request
                await self._app(scope, receive, send_with_headers)
        except ClassifyError as error:
            if error.code == "inference_failed":
                logger.warning("request %s: %s", request_id.decode(), error.message)
            await _refuse(request, error, send_with_headers)
        except Exception:
            logger.exception("request %s failed", request_id.decode())
            advice = f"the server hit a bug; its log has the details under request {request_id.decode()}"
            await _refuse(request, ClassifyError("internal_error", advice), send_with_headers)
        finally:
            request.release()
            scope.pop("classify.request", None)
        # The route's pattern, not the path, so that clients cannot add series.
        route = path if path == "/predict" else getattr(scope.get("route"), "path", "other")
        self._service.tally["requests", route, str(status)] += 1
        if self._log_requests and path not in _HEALTH_ROUTES:
            fields = {"request_id": request_id.decode(), "method": scope["method"], "path": path, "status": status}
            logger.info("request", extra={"fields": {**fields, "seconds": round(perf_counter() - request.started, 6)}})

    def _check_key(self, authorization: bytes) -> None:
        scheme, _, key = authorization.partition(b" ")
        if not hmac.compare_digest(key.strip(), self._key) or scheme.lower() != b"bearer":
            raise RequestError("unauthorized", "the API key is missing or wrong; send `Authorization: Bearer KEY`")
