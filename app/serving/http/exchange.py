"""An HTTP request of any route, which reads its body and notices a client that leaves."""

import asyncio
import io
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import TypeVar

from starlette.types import Receive, Scope

from ...core.spec import InputValue
from ...errors import ClassifyError, RequestError
from ...heads.registry import HeadOptions
from ...images.formats.jpeg import SIGNATURE
from ...results import Result
from ..request import PARSE_ON_THE_LOOP_BYTES, ServiceRequest
from ..service import Service
from ..tracing import Span, http_span
from ..uploads import Upload, bad_request
from .bodies import parse_images
from .shortcuts import SCOPE_KEY, Shortcuts

Parsed = TypeVar("Parsed")

# An upload that brings less than this within the timeout is stalled, so a byte now and then does not keep it open.
_PROGRESS_BYTES = 1024
_RENEW_SECONDS = 0.05
_MOST_CHUNKS = 64
_MOST_JOINED_BYTES = 8 * 1024 * 1024
# Watching for a disconnect costs a task, which only requests that wait are worth.
_WATCH_AFTER_SECONDS = 0.25
LINGER_SECONDS = 3
_INFLATE_STEP_BYTES = 1024 * 1024


def route_path(scope: Scope) -> str:
    """Return the path without the prefix under which the app is mounted."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


class HttpRequest(ServiceRequest):
    _watcher: asyncio.Task[None] | None = None

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        super().__init__(service, scope["method"], route_path(scope), dict(scope["headers"]))
        self.scope = scope
        self.shortcuts: Shortcuts | None = scope.pop(SCOPE_KEY, None)
        self._receive = receive

    async def read(self, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Admit the request if there is room, and parse its body."""
        self.admit(int(self.headers.get(b"content-length", 0)))
        if self.shortcuts and (body := self.shortcuts.take_whole_body()) is not None:
            self.add_bytes(len(body), len(body))
        else:
            body = await self._receive_body()
        self.upload_seconds = perf_counter() - self.started
        if (encoding := self.headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            body = await _inflate(self, body, encoding.decode("latin-1"))
        if not body:
            advice = "send an image, as in curl -F file=@photo.jpg"
            if b"upgrade" in self.headers:
                advice = "plain uvicorn drops it when the client offers an upgrade, so start uvicorn with --http h11"
            raise bad_request(f"the request has no body; {advice}")
        is_quick = len(body) <= PARSE_ON_THE_LOOP_BYTES or (
            body.startswith(SIGNATURE) and b"multipart" not in self.headers.get(b"content-type", b"").lower()
        )
        return parse(body) if is_quick else await asyncio.to_thread(parse, body)

    def parse_images(self, body: bytes) -> list[Upload]:
        if self.shortcuts and (upload := self.shortcuts.take_file_of(body)):
            return [upload]
        return parse_images(body, self.headers.get(b"content-type", b""), self.service.settings.limits.max_images)

    async def classify(
        self, uploads: Sequence[Upload], inputs: Sequence[tuple[InputValue, ...]], heads: HeadOptions
    ) -> list[Result]:
        """Classify the images that `read` gave, and drop them if the client leaves."""
        if self.shortcuts and self.shortcuts.can_reply():
            self.shortcuts.on_disconnect = self.abandon
            try:
                return await super().classify(uploads, inputs, heads)
            finally:
                self.shortcuts.on_disconnect = None
        timer = self.loop.call_later(_WATCH_AFTER_SECONDS, self._watch)
        try:
            return await super().classify(uploads, inputs, heads)
        finally:
            timer.cancel()
            if self._watcher:
                self._watcher.cancel()
                # The task's traceback leads back here, and that cycle would keep the images until the next collection.
                self._watcher = None

    def span(self, route: str | None, status: int) -> Span:
        return http_span(self.scope, route, status)

    @property
    def closes_with_body_unread(self) -> bool:
        """Tell whether the connection closes early. After `Expect` it must, since the body may never come."""
        closes = b"close" in self.headers.get(b"connection", b"").lower() or self.scope["http_version"] == "1.0"
        return self.upload_seconds is None and (closes or b"expect" in self.headers)

    async def discard_body(self) -> None:
        """Read the rest of the body, since closing with data unread resets the connection and loses the reply."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while (await self._receive()).get("more_body"):
                    pass

    async def _receive_body(self) -> bytes:
        seconds = self.service.settings.server.upload_timeout_seconds
        # A photo's chunks are joined once. More would stay in the heap, so those go into one block that grows.
        block, chunks = io.BytesIO(), []
        large = int(self.headers.get(b"content-length", 0)) > _MOST_JOINED_BYTES
        size = size_at_deadline = 0
        renewed = self.started
        try:
            async with asyncio.timeout(seconds) as timeout:
                while True:
                    message = await self._receive()
                    if message["type"] != "http.request":
                        raise ClassifyError("abandoned", "the client left during the upload")
                    chunk: bytes = message.get("body", b"")
                    size += len(chunk)
                    self.add_bytes(len(chunk), size)
                    chunks.append(chunk)
                    if large or block.tell() or len(chunks) > _MOST_CHUNKS:
                        block.writelines(chunks)
                        chunks.clear()
                    if not message.get("more_body"):
                        return b"".join(chunks) or block.getvalue()
                    if size >= size_at_deadline + _PROGRESS_BYTES and perf_counter() > renewed + _RENEW_SECONDS:
                        size_at_deadline, renewed = size, perf_counter()
                        timeout.reschedule(self.loop.time() + seconds)
        except TimeoutError:
            raise RequestError(
                "timeout", f"the upload stalled for {seconds:g} s after {size} bytes; send it again"
            ) from None

    def _watch(self) -> None:
        async def abandon_on_disconnect() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self.abandon()

        self._watcher = asyncio.create_task(abandon_on_disconnect())


async def _inflate(request: ServiceRequest, body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise bad_request(f"the Content-Encoding {encoding!r:.40} is not supported; use gzip, deflate or none")
    inflater = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
    inflated = io.BytesIO()
    try:
        for start in range(0, len(body), _INFLATE_STEP_BYTES):
            rest = body[start : start + _INFLATE_STEP_BYTES]
            while not inflater.eof and (chunk := inflater.decompress(rest, _INFLATE_STEP_BYTES)):
                request.add_bytes(len(chunk), inflated.tell() + len(chunk))
                inflated.write(chunk)
                rest = inflater.unconsumed_tail
                await asyncio.sleep(0)
    except zlib.error as error:
        raise bad_request(f"the Content-Encoding says {encoding}, but the body is not ({error})") from None
    if not inflater.eof or inflater.unused_data:
        raise bad_request(f"the {encoding} body is cut short or has data after its end; compress it again")
    return inflated.getvalue()
