"""One request's way through the server, whatever its protocol: admission, the body, the engine, the results."""

import asyncio
import io
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

from starlette.types import Receive, Scope

from ...core.spec import InputValue
from ...engine.items import Answer, Item, to_result
from ...errors import ClassifyError, RequestError
from ...formats.jpeg import plain_header
from ...heads.base import Wanted
from ...results import Result
from ..link.client import Ticket
from ..service import Model, Service
from .bodies import Upload

Parsed = TypeVar("Parsed")

# An upload that brings less than this within the timeout is stalled, so a byte now and then does not keep it open.
_PROGRESS_BYTES = 1024
_RENEW_SECONDS = 0.05
# Watching for a disconnect costs a task, which only requests that wait are worth.
_WATCH_AFTER_SECONDS = 0.25
_LINGER_SECONDS = 3
_PARSE_ON_THE_LOOP_BYTES = 1024 * 1024
_INFLATE_STEP_BYTES = 1024 * 1024
_SERVER_TIMING = b"upload;dur=%.2f, queue;dur=%.2f, decode;dur=%.2f, inference;dur=%.2f, total;dur=%.2f"


class Call:
    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service = service
        self.scope = scope
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.started = perf_counter()
        self._body_read = False
        self._receive = receive
        self._accepted = False
        self._held_bytes = 0
        self._upload_seconds = 0.0
        self._engine_seconds: tuple[float, float, float] | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def read(self, model: Model, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Accept the request if there is room, and parse its body."""
        service, limits = self.service, self.service.settings.limits
        declared = int(self.headers.get(b"content-length", 0))
        if declared > limits.max_bytes:
            raise self._too_large()
        service.require_ready()
        service.ledger.check_images(model.index, 1, model.queue_limit)
        service.ledger.check_bytes(declared, 0, limits.max_queued_bytes)
        self._accepted = True
        service.accepted += 1
        body = await self._receive_body()
        self._body_read = True
        self._upload_seconds = perf_counter() - self.started
        if (encoding := self.headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            body = await self._inflate(body, encoding.decode("latin-1"))
        if not body:
            raise RequestError("bad_request", "the request has no body; send an image, as in curl -F file=@photo.jpg")
        return parse(body) if len(body) <= _PARSE_ON_THE_LOOP_BYTES else await asyncio.to_thread(parse, body)

    async def classify(
        self,
        model: Model,
        uploads: Sequence[Upload],
        inputs: Sequence[tuple[InputValue, ...]],
        heads: Wanted,
    ) -> list[Result]:
        """A result for each upload, with its own `inputs`. If none is good, the first fault is raised."""
        service = self.service
        items = [
            Item(upload.content, heads, values)
            for upload, values in zip(uploads, inputs, strict=True)
            if isinstance(upload.content, bytes)
        ]
        if len(items) == 1 and len(items[0].image) <= _PARSE_ON_THE_LOOP_BYTES:
            # There are several of these processes, but the engine has one GIL.
            items[0].header = plain_header(items[0].image, service.settings.limits.max_pixels)
        outcomes = iter(await self._run(model, items) if items else ())
        results = []
        for source, content in uploads:
            outcome = next(outcomes) if isinstance(content, bytes) else content
            if isinstance(outcome, Answer):
                seconds = (outcome.queue_seconds, outcome.decode_seconds, outcome.inference_seconds)
                if self._engine_seconds is None or sum(seconds) > sum(self._engine_seconds):
                    self._engine_seconds = seconds
                results.append(to_result(source, model.spec, outcome))
                service.tally.counts["images", model.name, "ok"] += 1
            else:
                results.append(Result(source, error=outcome))
                service.tally.counts["images", model.name, outcome.code] += 1
        if self._engine_seconds is None:
            raise_first_fault(results)
        return results

    def server_timing(self) -> bytes:
        """The header's value, with the stages of the slowest image. They go into the metrics too."""
        total = perf_counter() - self.started
        if self._engine_seconds is None:
            return b"total;dur=%.2f" % (total * 1000)
        stages = (self._upload_seconds, *self._engine_seconds, total)
        for histogram, seconds in zip(self.service.stages, stages, strict=True):
            histogram.observe(seconds)
        return _SERVER_TIMING % tuple([seconds * 1000 for seconds in stages])

    @property
    def closes_with_body_unread(self) -> bool:
        """After `Expect` we must close: the body may never come, and the next request would be taken for it."""
        closes = b"close" in self.headers.get(b"connection", b"").lower() or self.scope["http_version"] == "1.0"
        return not self._body_read and (closes or b"expect" in self.headers)

    async def discard_body(self) -> None:
        """Closing with data unread resets the connection, and the client would lose the reply."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await self._receive()).get("more_body"):
                    pass

    def release(self) -> None:
        if self._accepted:
            self._accepted = False
            self.service.accepted -= 1
            self.service.ledger.add_bytes(-self._held_bytes)

    async def _receive_body(self) -> bytes:
        patience = self.service.settings.server.upload_timeout_seconds
        # One block that grows goes back to the system when it is freed. Thousands of chunks would stay in the heap.
        body = io.BytesIO()
        size = size_at_deadline = 0
        renewed = self.started
        try:
            async with asyncio.timeout(patience) as timeout:
                while True:
                    message = await self._receive()
                    if message["type"] != "http.request":
                        raise ClassifyError("abandoned", "the client left during the upload")
                    chunk: bytes = message.get("body", b"")
                    size += len(chunk)
                    self._hold(len(chunk), size)
                    if not message.get("more_body") and size == len(chunk):
                        return chunk
                    body.write(chunk)
                    if not message.get("more_body"):
                        return body.getvalue()
                    if size >= size_at_deadline + _PROGRESS_BYTES and perf_counter() > renewed + _RENEW_SECONDS:
                        size_at_deadline, renewed = size, perf_counter()
                        timeout.reschedule(asyncio.get_running_loop().time() + patience)
        except TimeoutError:
            raise RequestError(
                "timeout", f"the upload stalled for {patience:g} s after {size} bytes; send it again"
            ) from None

    async def _inflate(self, body: bytes, encoding: str) -> bytes:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise RequestError("bad_request", f"the Content-Encoding {encoding!r:.40} is not gzip or deflate")
        inflater = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
        inflated = io.BytesIO()
        size = 0
        try:
            for start in range(0, len(body), _INFLATE_STEP_BYTES):
                rest = body[start : start + _INFLATE_STEP_BYTES]
                while not inflater.eof and (chunk := inflater.decompress(rest, _INFLATE_STEP_BYTES)):
                    size += len(chunk)
                    self._hold(len(chunk), size)
                    inflated.write(chunk)
                    rest = inflater.unconsumed_tail
                    await asyncio.sleep(0)
        except zlib.error as error:
            raise RequestError("bad_request", f"the body is not valid {encoding}: {error}") from None
        if not inflater.eof or inflater.unused_data:
            raise RequestError("bad_request", f"the body is not one whole {encoding} stream")
        return inflated.getvalue()

    def _hold(self, more: int, body_size: int) -> None:
        # Counted as they arrive, or a few silent clients could claim the whole queue with their Content-Length.
        limits, ledger = self.service.settings.limits, self.service.ledger
        if body_size > limits.max_bytes:
            raise self._too_large()
        ledger.check_bytes(more, self._held_bytes, limits.max_queued_bytes)
        ledger.add_bytes(more)
        self._held_bytes += more

    def _too_large(self) -> RequestError:
        limit = self.service.settings.limits.max_bytes
        return RequestError("too_large", f"the request is over {limit} bytes; send less, or raise max_bytes")

    async def _run(self, model: Model, items: list[Item]) -> list[Any]:
        ledger, proxy = self.service.ledger, self.service.proxy
        if not proxy.connected:
            self.service.require_ready()
        ledger.check_images(model.index, len(items), model.queue_limit)
        ledger.add_images(model.index, len(items))
        ticket = proxy.submit(model.index, items)
        timer = ticket.done.get_loop().call_later(_WATCH_AFTER_SECONDS, self._watch, ticket)
        try:
            await ticket.done
        finally:
            ledger.add_images(model.index, -len(items))
            timer.cancel()
            if self._watcher:
                self._watcher.cancel()
                # Its traceback leads back here, and that cycle would keep the images until the next collection.
                self._watcher = None
        return [ticket.outcomes[index] for index in range(len(items))]

    def _watch(self, ticket: Ticket) -> None:
        async def abandon_on_disconnect() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self.service.proxy.abandon(ticket)

        self._watcher = asyncio.create_task(abandon_on_disconnect())


def raise_first_fault(results: Sequence[Result]) -> None:
    for index, result in enumerate(results):
        if result.error:
            name = result.source or (f"image {index + 1} of {len(results)}" if len(results) > 1 else None)
            raise ClassifyError(result.error.code, f"{name}: {result.error.message}" if name else result.error.message)
