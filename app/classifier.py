"""The stages put together: the Python API."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np

from .config import Limits, Settings
from .config_loader import load_settings
from .engine import MANY_IMAGES, LocalEngine
from .errors import ImageError, RequestError
from .header import check_size
from .inputs import bind_inputs
from .models.loader import load_model
from .preprocess import Pixels
from .providers import check_providers
from .results import Result
from .runtime import Workload
from .seam import Item, Outcome, to_result

# Enough read ahead to keep every stage busy, in batches of the model.
_BATCHES_AHEAD = 8
_BYTES_AHEAD = 256 * 1024 * 1024
_SUBMIT_BYTES = 8 * 1024 * 1024
_PIPE_READ = 256 * 1024


class Source(NamedTuple):
    """An image that has been read already, or could not be."""

    name: str | None
    content: bytes | ImageError


ImageLike = str | os.PathLike[str] | bytes | Pixels | Source


class Classifier:
    """A model, ready on the best provider that works. Safe to share between threads, whose images it batches.

    `model` and `config` are as `-m` and `--config`; `options` are config keys, such as `providers="cuda"`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._open(load_settings(config, model=model, **options), "few")

    @classmethod
    def from_settings(cls, settings: Settings, workload: Workload = "many") -> Self:
        classifier = cls.__new__(cls)
        classifier._open(settings, workload)
        return classifier

    def _open(self, settings: Settings, workload: Workload) -> None:
        self._settings = settings
        self._pid = os.getpid()
        model = settings.models[0]
        check_providers(model)
        self.spec = load_model(model, settings.cache_dir)
        self.engine = LocalEngine(self.spec, model, settings.limits, settings.cache_dir, workload=workload)

    def classify(
        self,
        image: ImageLike,
        *,
        top_k: int | None = None,
        logits: bool | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Result:
        """One path, encoded image, or height x width x 3 uint8 RGB array. A bad image is a result with `error`."""
        [result] = self.classify_many([image], top_k=top_k, logits=logits, inputs=inputs)
        return result

    def classify_many(
        self,
        images: Iterable[ImageLike],
        *,
        top_k: int | None = None,
        logits: bool | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Iterator[Result]:
        """One result an image, in order. It reads only a little ahead, so `images` may be endless."""
        outcomes = self.outcomes(images, top_k=top_k, logits=logits, inputs=inputs)
        return (to_result(source, self.spec, outcome) for source, outcome in outcomes)

    def outcomes(
        self,
        images: Iterable[ImageLike],
        *,
        top_k: int | None = None,
        logits: bool | None = None,
        inputs: Mapping[str, Any] | None = None,
        keep_picture: bool = False,
    ) -> Iterator[tuple[str | None, Outcome]]:
        settings = self._settings
        if os.getpid() != self._pid:
            raise RuntimeError("a Classifier's threads do not survive a fork; make one in each process")
        if isinstance(images, str | bytes | os.PathLike) or (isinstance(images, np.ndarray) and images.ndim == 3):
            raise TypeError("this takes several images; put the one in a list, or call classify()")
        if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
            raise RequestError("bad_request", f"top_k must be a whole number, at least 1 (got {top_k!r})")
        bound = bind_inputs(self.spec, {**settings.models[0].inputs, **(inputs or {})})
        options = (bound, top_k or settings.top_k, settings.logits if logits is None else logits, keep_picture)
        return self._stream(iter(images), options)

    def _stream(self, images: Iterator[ImageLike], options: tuple[Any, ...]) -> Iterator[tuple[str | None, Outcome]]:
        batch_size = self.engine.status().max_batch_size
        step = max(1, batch_size // 2)
        window = max(_BATCHES_AHEAD * batch_size, 2 * MANY_IMAGES)
        pending: deque[tuple[str | None, int, Future[Outcome] | ImageError]] = deque()
        pending_bytes, exhausted = 0, False
        try:
            while pending or not exhausted:
                first = pending[0][2] if pending else None
                answered = first is not None and (isinstance(first, ImageError) or first.done())
                has_room = len(pending) + step <= window and pending_bytes < _BYTES_AHEAD
                # Feeding comes first, unless the queue is deep enough that an answer should not wait for it.
                if not exhausted and has_room and not (answered and len(pending) >= min(window * 3 // 4, 12 * step)):
                    submitted = self._submit(itertools.islice(images, step), options)
                    exhausted = not submitted
                    pending += submitted
                    pending_bytes += sum(size for _, size, _ in submitted)
                else:
                    name, size, future = pending[0]
                    outcome = future if isinstance(future, ImageError) else future.result()
                    pending.popleft()
                    pending_bytes -= size
                    yield name, outcome
        finally:
            for _, _, future in pending:
                if not isinstance(future, ImageError):
                    future.cancel()

    def _submit(
        self, images: Iterator[ImageLike], options: tuple[Any, ...]
    ) -> list[tuple[str | None, int, Future[Outcome] | ImageError]]:
        loaded, total = [], 0
        for image in images:
            name, content = _load(image, self._settings.limits)
            size = len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)
            loaded.append((name, size, content))
            total += size
            if total >= _SUBMIT_BYTES:
                break
        items = [Item(content, *options) for _, _, content in loaded if not isinstance(content, ImageError)]
        futures = iter(self.engine.submit(items))
        return [
            (name, size, content if isinstance(content, ImageError) else next(futures))
            for name, size, content in loaded
        ]

    def close(self) -> None:
        """Answer what is queued, and stop the threads."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()


def read_file(path: str | os.PathLike[str], limits: Limits) -> bytes | ImageError:
    try:
        # Bare descriptors, since each further system call is another handover of the GIL.
        file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            size = os.fstat(file).st_size
            if size <= limits.max_bytes:
                data = os.read(file, size or _PIPE_READ)
                if size and len(data) == size:
                    return data
                # A pipe has no size, so the limit holds while reading too.
                parts = bytearray(data)
                while len(parts) <= limits.max_bytes and (data := os.read(file, _PIPE_READ)):
                    parts += data
                if len(parts) <= limits.max_bytes:
                    return bytes(parts)
        finally:
            os.close(file)
    except (OSError, ValueError) as error:
        return ImageError("unreadable", f"it cannot be opened: {getattr(error, 'strerror', None) or error}")
    return ImageError(
        "too_large",
        f"the file is over the limit of {limits.max_bytes:,} bytes; save it smaller, or raise limits.max_bytes",
    )


def _load(image: ImageLike, limits: Limits) -> tuple[str | None, bytes | Pixels | ImageError]:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image), read_file(image, limits)
    if isinstance(image, Source):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        return None, bytes(image)
    if not isinstance(image, np.ndarray):
        raise TypeError(f"an image is a path, bytes or an RGB array, not {type(image).__name__}")
    try:
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            wanted = "an array must be height x width x 3, uint8 and RGB"
            raise ImageError("unsupported_format", f"{wanted}; this one is {image.dtype} {list(image.shape)}")
        check_size(image.shape[1], image.shape[0], limits.max_pixels)
    except ImageError as error:
        return None, error
    # A copy, since callers such as video readers fill the same array again while we still work on it.
    return None, np.array(image, order="C")
