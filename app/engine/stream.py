"""Feeds a sequence of images to an engine, a little ahead of the outcomes, which it gives back in order."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from time import monotonic
from typing import cast

from ..config.settings import MIB
from ..errors import ImageError
from ..sources.files import Source
from ..sources.objects import ImageLike, Loader
from .future import Future
from .items import Item, Outcome
from .local import MANY_IMAGES
from .protocol import Engine

# Reading this many batches ahead keeps every stage busy.
_BATCHES_AHEAD = 8
_BYTES_AHEAD = 256 * MIB
_SUBMIT_BYTES = 16 * MIB
_PAUSE_SECONDS = 0.02
_LONGEST_BURST = 32

NamedOutcome = tuple[str | None, Outcome]


class Stream:
    """`like` says what to ask of every image. The thread that iterates also advances `images`, and reads their files.

    So no outcome can be given while a `live` source, such as a camera, makes its next image. After it has paused, we
    wait for each outcome before asking again: for one burst of images, and at most half as long as the pause.
    """

    def __init__(self, engine: Engine, images: Iterable[ImageLike], like: Item, loader: Loader, live: bool) -> None:
        self._engine, self._images, self._like, self._loader, self._live = engine, iter(images), like, loader, live
        batch_size = engine.status().max_batch_size
        self._step = batch_size
        self._window = max(_BATCHES_AHEAD * batch_size, 2 * MANY_IMAGES)
        self._deep_enough = min(self._window * 3 // 4, max(12, 6 * batch_size))
        self._gathered: deque[tuple[str | None, int, Item | ImageError]] = deque()
        self._pending: deque[tuple[str | None, int, Future]] = deque()
        self._pending_bytes = self._burst_left = 0
        self._wait_until = self._due = math.inf
        # The lock is free only while the iterating thread reads images.
        self._lock = threading.Lock()

    def __iter__(self) -> Generator[NamedOutcome, None, None]:
        try:
            if self._live and self._gather(1):  # The pace of the source is not known yet.
                self._submit()
                yield self._take()
                self._due = monotonic() + _PAUSE_SECONDS
            while self._gather(1 if self._burst_left else self._step):
                with self._lock:
                    self._submit()
                    now, count = monotonic(), len(self._pending)
                    self._burst_left = max(0, self._burst_left - 1) if now < self._wait_until else 0
                    yield from self._give(overdue=now > self._due)
                    if self._live and (now > self._due or len(self._pending) < count):
                        self._due = monotonic() + _PAUSE_SECONDS
            with self._lock:
                self._submit()  # This raises if the images ended only because the classifier was closed.
                while self._pending:
                    yield self._take()
        finally:
            with self._lock:
                self._loader.close()
                self._gathered.clear()
                while self._pending:
                    self._pending.pop()[2].cancel()

    def finished(self) -> Iterator[NamedOutcome]:
        """Give the next outcomes to another thread, if the iterating one is held up reading an image."""
        if self._lock.acquire(blocking=False):
            try:
                self._submit()
                while self._pending and self._pending[0][2].outcome is not None:
                    yield self._take()
            finally:
                self._lock.release()

    def _gather(self, count: int) -> bool:
        """Read up to `count` images. Return False if none was left."""
        like, total, found, before = self._like, 0, False, monotonic()
        for image in itertools.islice(self._images, count):
            found = True
            source = image if type(image) is Source else self._loader.load(image)
            if isinstance(content := source.content, ImageError):
                self._gathered.append((source.name, 0, content))
            else:
                total += (size := len(content) if isinstance(content, bytes) else content.nbytes)
                item = Item(content, like.heads, like.inputs, source.header, like.keep_picture, like.recipe)
                self._gathered.append((source.name, size, item))
            if self._live:
                if (pause := (now := monotonic()) - before) > _PAUSE_SECONDS:
                    self._burst_left, self._wait_until = _LONGEST_BURST, now + pause / 2
                before = now
            if total >= _SUBMIT_BYTES or before > self._due:
                break
        return found

    def _submit(self) -> None:
        taken = [self._gathered.popleft() for _ in range(len(self._gathered))]
        futures = iter(self._engine.submit([item for _, _, item in taken if type(item) is Item]))
        self._pending += [
            (name, size, next(futures) if type(item) is Item else Future.of(cast(ImageError, item)))
            for name, size, item in taken
        ]
        self._pending_bytes += sum([size for _, size, _ in taken])

    def _give(self, overdue: bool) -> Iterator[NamedOutcome]:
        """Yield outcomes if there is no room to read on, the queue is deep enough, or a live source is slow."""
        pending, most, least = self._pending, self._window - self._step, 0 if overdue else self._deep_enough
        while pending:
            if len(pending) <= most and self._pending_bytes < _BYTES_AHEAD:
                future = pending[0][2]
                if self._burst_left:
                    if not future.wait(self._wait_until - monotonic()):
                        return
                elif future.outcome is None or len(pending) < least:
                    return
            yield self._take()

    def _take(self) -> NamedOutcome:
        name, size, future = self._pending[0]
        outcome = future.outcome or future.result()
        self._pending.popleft()
        self._pending_bytes -= size
        return name, outcome
