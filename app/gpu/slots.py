"""Resizing takes far less time than decoding, so many decoders take turns with a few buffers on the GPU."""

import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from .device import sharing_the_gpu
from .resizing import Fitting

Slot = TypeVar("Slot")


class Slots(Generic[Slot]):
    """Each slot is made at its first use, which never comes while an accelerator takes every image."""

    def __init__(self, make: Callable[[Fitting, int], Slot], fitting: Fitting, size: int, count: int) -> None:
        self._make, self._fitting, self._size = make, fitting, size
        self._free: queue.LifoQueue[Slot | None] = queue.LifoQueue()
        for _ in range(count):
            self._free.put(None)

    @contextmanager
    def borrowed(self) -> Iterator[Slot]:
        slot = self._free.get()
        try:
            with sharing_the_gpu():
                self._fitting.use_device()
                yield (slot := slot or self._make(self._fitting, self._size))
        finally:
            self._free.put(slot)
