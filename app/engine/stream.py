"""Feeds a sequence of images to an engine, a little ahead of the outcomes, which it gives back in order."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from time import monotonic

import numpy as np

from ..config.settings import MIB
from ..errors import ImageError
from ..sources.objects import ImageLike, Loader
from .future import Future
from .interface import Engine
from .items import Item, Outcome
from .local import MANY_IMAGES

# Enough read ahead to keep every stage busy, in batches of the model.
_BATCHES_AHEAD = 8
_BYTES_AHEAD = 256 * MIB
_SUBMIT_BYTES = 8 * MIB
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
        self._step = max(1, batch_size // 2)
        self._window = max(_BATCHES_AHEAD * batch_size, 2 * MANY_IMAGES)
        self._deep_enough = min(self._window * 3 // 4, 12 * self._step)
        self._gathered: deque[tuple[str | None, int, Item | ImageError]] = deque()
        self._pending: deque[tuple[str | None, int, Future]] = deque()
        self._pending_bytes = self._burst_left = 0
        self._wait_until = self._due = math.inf
        # Free only while the iterating thread reads images.
        self._lock = threading.Lock()

    def __iter__(self) -> Generator[NamedOutcome, None, None]:
        try:
            if self._live and self._gather(1):  # its pace is not known yet
                self._submit()
                yield self._take()
                self._due = monotonic() + _PAUSE_SECONDS
            while self._gather(1 if self._burst_left else self._step):
                with self._lock:
                    self._submit()
                    now, count = monotonic(), len(self._pending)
                    self._burst_left = max(0, self._burst_left - 1) if now < self._wait_until else 0
                    while self._pending and self._should_give(overdue=now > self._due):
                        yield self._take()
                    if self._live and (now > self._due or len(self._pending) < count):
                        self._due = monotonic() + _PAUSE_SECONDS
            with self._lock:
                self._submit()  # raises if the images ended only because the classifier was closed
                while self._pending:
                    yield self._take()
        finally:
            with self._lock:
                self._loader.close()
                self._gathered.clear()
                while self._pending:
                    self._pending.pop()[2].cancel()

    def finished(self) -> Iterator[NamedOutcome]:
        """For another thread: takes over the next outcomes, if the iterating one is held up reading an image."""
        if self._lock.acquire(blocking=False):
            try:
                self._submit()
                while self._pending and self._pending[0][2].outcome is not None:
                    yield self._take()
            finally:
                self._lock.release()

    def _gather(self, count: int) -> bool:
        """Read up to `count` images. False if none was left."""
        like, total, found, before = self._like, 0, False, monotonic()
        for image in itertools.islice(self._images, count):
            found = True
            name, content, header = self._loader.load(image)
            if isinstance(content, ImageError):
                self._gathered.append((name, 0, content))
            else:
                total += (size := content.nbytes if isinstance(content, np.ndarray) else len(content))
                item = Item(content, like.heads, like.inputs, header, like.keep_picture, like.recipe)
                self._gathered.append((name, size, item))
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
        for name, size, item in taken:
            self._pending.append((name, size, Future.of(item) if isinstance(item, ImageError) else next(futures)))
            self._pending_bytes += size

    def _should_give(self, overdue: bool) -> bool:
        """Reading comes first, unless there is no room, the queue is deep enough, or a live source is slow."""
        count, future = len(self._pending), self._pending[0][2]
        if count + self._step > self._window or self._pending_bytes >= _BYTES_AHEAD:
            return True
        if self._burst_left:
            done = threading.Event()
            future.when_done(lambda _: done.set())
            return done.wait(self._wait_until - monotonic())
        return future.outcome is not None and (overdue or count >= self._deep_enough)

    def _take(self) -> NamedOutcome:
        outcome = self._pending[0][2].result()
        name, size, _ = self._pending.popleft()
        self._pending_bytes -= size
        return name, outcome
