"""The app under any ASGI server, or mounted in another app: it loads its own models."""

import logging

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import ClassifyError
from ..embedded import EmbeddedService
from .middleware import Predict, ServiceMiddleware
from .request import route_path
from .responses import error_response
from .web import PAGES

logger = logging.getLogger(__name__)

_NEED_NO_MODEL = {*PAGES, "/health/live", "/v2/health/live"}


class EmbeddedMiddleware:
    """Loads the models at start-up. A mounted app hears of no start-up, so there the first request does."""

    def __init__(self, app: ASGIApp, embedded: EmbeddedService, predict: Predict) -> None:
        self._app, self._embedded, self._predict = app, embedded, predict
        self._entry: ServiceMiddleware | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif scope["type"] == "http":
            await (await self._open(route_path(scope)))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _open(self, path: str) -> ASGIApp:
        try:
            service = self._embedded.start() if path in _NEED_NO_MODEL else await self._embedded.open()
        except ClassifyError as error:
            # The key has not been checked yet, so the cause is for the log alone.
            logger.error("the model cannot be loaded: %s", error.message)
            return error_response(
                path, ClassifyError("unavailable", "the model cannot be loaded; see the server's log")
            )
        if self._entry is None or self._entry.service is not service:
            self._entry = ServiceMiddleware(self._app, service, self._predict)
        return self._entry

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The app's own handlers run inside ours: after the models have loaded, and before they close."""
        try:
            await self._embedded.open()
        except Exception as error:
            if not isinstance(error, ClassifyError):
                logger.exception("start-up failed")
            await receive()
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        self._embedded.reload_on_sighup()

        async def close_before_the_end(message: Message) -> None:
            if message["type"] != "lifespan.startup.complete":
                await self._embedded.close()
            await send(message)

        await self._app(scope, receive, close_before_the_end)
