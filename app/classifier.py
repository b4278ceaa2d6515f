"""The stages put together: the Python API."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self
from weakref import WeakSet

import numpy as np

from .backends.ort.providers import check_providers
from .config.loader import load_settings
from .config.settings import Limits, Settings
from .core.inputs import bind_inputs
from .engine.future import Future
from .engine.items import Item, Outcome, to_result
from .engine.local import MANY_IMAGES, LocalEngine
from .errors import ImageError, RequestError
from .formats.header import check_size
from .gpu.driver import ask_for_more_work_queues
from .heads.base import ask_for
from .models.loader import load_model
from .preprocess import Pixels
from .results import Result
from .runtime import Workload
from .sources.files import Source, read_file
from .system.host import available_cpus

# Enough read ahead to keep every stage busy, in batches of the model.
_BATCHES_AHEAD = 8
_BYTES_AHEAD = 256 * 1024 * 1024
_SUBMIT_BYTES = 8 * 1024 * 1024
# Starting processes to read files takes a tenth of a second, and pays only where they have cores of their own.
_FILES_FOR_READERS = 2000
_CPUS_FOR_READERS = 4

ImageLike = str | os.PathLike[str] | bytes | Pixels | Source
_Pending = tuple[str | None, int, Future]
"""An image's name, size and outcome."""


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
        ask_for_more_work_queues()  # it may grow into a large job
        self._open(load_settings(config, model=model, **options), "few")

    @classmethod
    def from_settings(cls, settings: Settings, workload: Workload = "many") -> Self:
        classifier = cls.__new__(cls)
        classifier._open(settings, workload)
        return classifier

    def _open(self, settings: Settings, workload: Workload) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._reading: WeakSet[Generator[Any, None, None]] = WeakSet()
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
        heads = ask_for(top_k or settings.top_k, settings.logits if logits is None else logits)
        options = (heads, bound, keep_picture)
        # Not for a generator, which may write each file only as it yields the path, or write the same one again.
        if isinstance(images, list | tuple):
            images = self.read_ahead(images, sum(isinstance(image, str | os.PathLike) for image in images))
        return self._stream(iter(images), options)

    def read_ahead(self, images: Iterable[ImageLike], count: int) -> Iterable[ImageLike]:
        """`images`, read by other processes where that is quicker. Their files must exist already, and stay."""
        if not self._reading_ahead_pays(count):
            return images
        from .sources.prefetch import read_ahead

        loaded = read_ahead(images, self._settings.limits)
        self._reading.add(loaded)
        return loaded

    def _reading_ahead_pays(self, count: int) -> bool:
        large = count >= _FILES_FOR_READERS and available_cpus() >= _CPUS_FOR_READERS
        return large and sys.platform == "linux" and self.engine.status().tuned

    def _stream(self, images: Iterator[ImageLike], options: tuple[Any, ...]) -> Iterator[tuple[str | None, Outcome]]:
        batch_size = self.engine.status().max_batch_size
        step = max(1, batch_size // 2)
        window = max(_BATCHES_AHEAD * batch_size, 2 * MANY_IMAGES)
        deep_enough = min(window * 3 // 4, 12 * step)
        pending: deque[_Pending] = deque()
        pending_bytes, exhausted = 0, False
        try:
            while pending or not exhausted:
                has_room = not exhausted and len(pending) + step <= window and pending_bytes < _BYTES_AHEAD
                # Feeding comes first, unless the queue is deep enough that an answer should not wait for it.
                if has_room and (len(pending) < deep_enough or pending[0][2].outcome is None):
                    submitted, size = self._submit(itertools.islice(images, step), options)
                    exhausted = not submitted
                    pending += submitted
                    pending_bytes += size
                else:
                    name, size, future = pending[0]
                    outcome = future.result()
                    pending.popleft()
                    pending_bytes -= size
                    yield name, outcome
        finally:
            for _, _, future in pending:
                future.cancel()

    def _submit(self, images: Iterator[ImageLike], options: tuple[Any, ...]) -> tuple[list[_Pending], int]:
        """Also returns their total size."""
        loaded: list[tuple[str | None, int, Future | None]] = []
        items, total = [], 0
        heads, inputs, keep_picture = options
        for image in images:
            name, content, header = image if type(image) is Source else _load(image, self._settings.limits)
            if isinstance(content, ImageError):
                loaded.append((name, 0, Future.of(content)))
                continue
            size = content.nbytes if isinstance(content, np.ndarray) else len(content)
            loaded.append((name, size, None))
            items.append(Item(content, heads, inputs, header, keep_picture))
            total += size
            if total >= _SUBMIT_BYTES:
                break
        futures = iter(self.engine.submit(items))
        return [(name, size, failed or next(futures)) for name, size, failed in loaded], total

    def close(self) -> None:
        """Answer what is queued, and stop the threads."""
        self.engine.close()
        for loaded in list(self._reading):
            with suppress(ValueError):  # another thread is in it, and will find the engine closed
                loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()


def _load(image: ImageLike, limits: Limits) -> tuple[str | None, bytes | Pixels | ImageError, None]:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image), read_file(image, limits.max_bytes), None
    if isinstance(image, bytes | bytearray | memoryview):
        return None, bytes(image), None
    if not isinstance(image, np.ndarray):
        raise TypeError(f"an image is a path, bytes or an RGB array, not {type(image).__name__}")
    try:
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            wanted = "an array must be height x width x 3, uint8 and RGB"
            raise ImageError("unsupported_format", f"{wanted}; this one is {image.dtype} {list(image.shape)}")
        check_size(image.shape[1], image.shape[0], limits.max_pixels)
    except ImageError as error:
        return None, error, None
    # A copy, since callers such as video readers fill the same array again while we still work on it.
    return None, np.array(image, order="C"), None
