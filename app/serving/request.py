"""One request of any protocol, from its admission to its labelled results, its metrics, its log line and its trace."""

import asyncio
import itertools
import logging
import re
import secrets
import threading
from collections.abc import Sequence
from time import perf_counter

from ..config.settings import MIB
from ..core.spec import InputValue
from ..engine.future import Future
from ..engine.items import Answer, Item, to_result
from ..errors import ClassifyError, RequestError
from ..heads.registry import HeadOptions
from ..images.formats.jpeg import SIGNATURE, plain_header
from ..images.formats.sniff import may_have_frames
from ..results import Result
from .service import MODEL_VERSION, Model, Service
from .tracing import Span
from .uploads import Upload

logger = logging.getLogger(__name__)

PARSE_ON_THE_LOOP_BYTES = MIB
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

_SHORT_HEADER_BYTES = 16 * 1024
_REQUEST_ID = re.compile(rb"[\w.:/=+-]{1,128}")
_SERVER_TIMING = b"upload;dur=%.2f, queue;dur=%.2f, decode;dur=%.2f, inference;dur=%.2f, total;dur=%.2f"
_ID_PREFIX = secrets.token_hex(6).encode()
_ABANDONED = ClassifyError("abandoned", "the client left before the image's turn came")
_ids = itertools.count(1)


class NoGoodImageError(ClassifyError):
    """This is the first image's error, for a request that has nothing else to show."""

    def __init__(self, code: str, message: str, results: Sequence[Result]) -> None:
        super().__init__(code, message)
        self.results = results


class ServiceRequest:
    """A protocol calls `find_model`, `admit` and `classify`, and in the end `release` and `record`."""

    model: Model | None = None
    upload_seconds: float | None = None
    """This is None until the whole body has come."""
    error: str | None = None
    _admitted = False
    _images = _held_bytes = 0
    _submitted = 0.0
    _futures: Sequence[Future] = ()
    _engine_seconds: tuple[float, float, float] | None = None
    """The slowest image spent these times in the queue, in decoding and in inference."""

    def __init__(self, service: Service, method: str, path: str, headers: dict[bytes, bytes]) -> None:
        self.service, self.method, self.path, self.headers = service, method, path, headers
        self.started = perf_counter()
        self.loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        given = headers.get(b"x-request-id")
        self.id = given if given and _REQUEST_ID.fullmatch(given) else b"%s-%x" % (_ID_PREFIX, next(_ids))

    def find_model(self, name: str | None, version: str = "") -> Model:
        model = self.service.find_model(name)
        if version and version != MODEL_VERSION:
            advice = "serve another version as a model with a name of its own"
            message = f"model {model.spec.name} has no version {version!r:.40}, only {MODEL_VERSION}; {advice}"
            raise RequestError("unknown_model", message)
        self.model = model
        return model

    def admit(self, declared_bytes: int = 0) -> None:
        """Let the request in before its body is read, or refuse it."""
        service, model, limits = self.service, self.model, self.service.settings.limits
        assert model
        if declared_bytes > limits.max_bytes:
            raise _too_large(limits.max_bytes)
        service.require_ready()
        service.queue.check_images(model.index, 1, model.queue_limit)
        service.queue.check_bytes(declared_bytes, 0, limits.max_queued_bytes)
        service.open_requests += 1
        model.open_requests += 1
        self._admitted = True

    def add_bytes(self, more: int, body_size: int) -> None:
        """Count bytes as they arrive, or a few silent clients could claim the whole queue by declaring them."""
        limits, queue = self.service.settings.limits, self.service.queue
        if body_size > limits.max_bytes:
            raise _too_large(limits.max_bytes)
        queue.check_bytes(more, self._held_bytes, limits.max_queued_bytes)
        queue.add_bytes(more)
        self._held_bytes += more

    async def classify(
        self, uploads: Sequence[Upload], inputs: Sequence[tuple[InputValue, ...]], heads: HeadOptions
    ) -> list[Result]:
        """Return a result for each upload, with its own `inputs`. If none is good, raise the first one's error."""
        assert self.model
        service, spec = self.service, self.model.spec
        self._images, self._submitted = len(uploads), perf_counter()
        items = [
            Item(content, heads, values, header)
            for (_, content, header), values in zip(uploads, inputs, strict=True)
            if not isinstance(content, RequestError)
        ]
        if len(items) == 1 and not items[0].header:
            _read_header(items[0], service.settings.limits.max_pixels)
        futures = iter(await self._run(self.model, items) if items else ())
        results = []
        for source, content, header in uploads:
            if isinstance(content, RequestError):
                result = Result(source, error=content)
            elif isinstance(outcome := (future := next(futures)).outcome, Answer):
                seconds = (outcome.queue_seconds, outcome.decode_seconds, outcome.inference_seconds)
                if self._engine_seconds is None or sum(seconds) > sum(self._engine_seconds):
                    self._engine_seconds = seconds
                if not (header or content[: len(SIGNATURE)] == SIGNATURE) and may_have_frames(data := bytes(content)):
                    outcome.values |= await asyncio.to_thread(_frames, data, service.settings.limits.max_pixels)
                result = to_result(source, spec, outcome)
                if result.unknown:
                    service.seen.tally["predictions", spec.name, "(unknown)"] += 1
                elif result.predictions:
                    service.seen.tops[spec.name].append(result.predictions[0])
            else:
                assert outcome
                result = Result(source, error=_ABANDONED if future.cancelled() else service.redacted(outcome))
            results.append(result)
            service.seen.tally["images", spec.name, result.error.code if result.error else "ok"] += 1
        if self._engine_seconds is None:
            raise_first_error(results)
        return results

    def abandon(self) -> None:
        """Drop the images that have not been started, because the client has left."""
        for future in self._futures:
            future.cancel()

    def explain(self, error: Exception) -> ClassifyError:
        """Return what to tell the client, and log whatever is the server's fault."""
        if not isinstance(error, ClassifyError):
            logger.error("request %s failed", self.id.decode(), exc_info=error)
            advice = f"the server hit a bug; its log has the details under request {self.id.decode()}"
            error = ClassifyError("internal_error", advice)
        elif error.code == "inference_failed":
            logger.warning("request %s: %s", self.id.decode(), error.message)
        self.error = error.code
        # These two kinds quote the client's own words, which stay as they are.
        return error if isinstance(error, RequestError | NoGoodImageError) else self.service.redacted(error)

    def reply_headers(self) -> list[tuple[bytes, bytes]]:
        """Return the reply's headers, and count the stages' times in the metrics. Call it once."""
        total, model, seconds = perf_counter() - self.started, self.model, self._engine_seconds
        if model and seconds:
            stages = (self.upload_seconds or 0.0, *seconds, total)
            self.service.seen.stages[model.spec.name] += stages
            timing = _SERVER_TIMING % tuple([stage * 1000 for stage in stages])
        else:
            timing = b"total;dur=%.2f" % (total * 1000)
        headers = [(b"x-request-id", self.id), (b"server-timing", timing)]
        if model:
            headers.append((b"x-model-hash", model.spec.content_hash.encode()))
        return headers

    def span(self, route: str | None, status: int) -> Span:
        """Describe the request by its protocol's conventions in OpenTelemetry."""
        raise NotImplementedError

    def release(self) -> None:
        """Give back the request's place in the queue, if it has one."""
        if self._admitted and self.model:
            self._admitted = False
            self.service.open_requests -= 1
            self.model.open_requests -= 1
            self.service.queue.add_bytes(-self._held_bytes)

    def record(self, route: str | None, status: int, *, quiet: bool = False) -> None:
        """Count the request and, unless it is `quiet`, log and trace it.

        `route` is the pattern that matched, if any, and never the path, so that clients cannot add series.
        """
        service, name = self.service, self.model.spec.name if self.model else None
        service.seen.tally["requests", route or "other", str(status), name or ""] += 1
        if quiet or not (service.tracer or service.logs_requests):
            return
        fields = {
            "request_id": self.id.decode(),
            "method": self.method,
            "path": self.path,
            "status": status,
            "seconds": round(perf_counter() - self.started, 6),
            "model": name,
            "model_hash": self.model.spec.content_hash if self.model else None,
            "images": self._images,
            "error": self.error,
        }
        if service.tracer:
            times = (self.started, self._submitted, self._engine_seconds)
            fields["trace_id"] = service.tracer.record(self.span(route, status), self.headers, fields, *times)
        if service.logs_requests:
            logger.info("request", extra={"fields": fields})

    async def _run(self, model: Model, items: list[Item]) -> list[Future]:
        self.service.queue.check_images(model.index, len(items), model.queue_limit)
        self._futures = futures = model.engine.submit(items)
        self.service.queue.add_images(model.index, len(items))
        try:
            # The last is usually done last, so most requests wake once.
            for future in reversed(futures):
                if future.outcome is None:
                    self._waiter: asyncio.Future[None] = self.loop.create_future()
                    future.when_done(self._wake)
                    await self._waiter
        except asyncio.CancelledError:
            self.abandon()
            raise
        finally:
            self.service.queue.add_images(model.index, -len(items))
            self._futures = ()
        return futures

    def _wake(self, future: Future) -> None:
        # An engine may answer on any thread. On the loop's own thread, waking at once saves a turn of the loop.
        if threading.get_ident() != self._thread:
            self.loop.call_soon_threadsafe(self._wake, future)
        elif not self._waiter.done():
            self._waiter.set_result(None)


def _read_header(item: Item, max_pixels: int) -> None:
    """Read a JPEG's header here, since there are several HTTP processes and the engine has one GIL."""
    if type(item.image) is bytes and len(item.image) <= PARSE_ON_THE_LOOP_BYTES:
        item.header = plain_header(item.image, max_pixels)
        return
    view = memoryview(item.image)
    item.header = plain_header(view, max_pixels, _SHORT_HEADER_BYTES) or plain_header(view, max_pixels)
    if not item.header:
        item.image = bytes(item.image)


def raise_first_error(results: Sequence[Result]) -> None:
    for index, result in enumerate(results):
        if result.error:
            name = result.source or (f"image {index + 1} of {len(results)}" if len(results) > 1 else None)
            message = f"{name}: {result.error.message}" if name else result.error.message
            raise NoGoodImageError(result.error.code, message, results)


def _frames(image: bytes, max_pixels: int) -> dict[str, int]:
    from ..images.formats.pillow import count_frames  # Most HTTP processes never need Pillow.

    return {"frames": count} if (count := count_frames(image, max_pixels)) > 1 else {}


def _too_large(limit: int) -> RequestError:
    advice = "send smaller or fewer images, or raise max_bytes in the server's config"
    return RequestError("too_large", f"the request is over the limit of {limit / MIB:.3g} MiB; {advice}")
