"""A bound on the memory of work that runs side by side."""

import threading
from collections import deque

from msgspec import Struct

from .allocator import tune_allocator

_LARGE_BYTES = 32 << 20


class MemoryBudget:
    """Threads are let in by order of arrival, so a stream of small images cannot starve a large one."""

    def __init__(self, total_bytes: int) -> None:
        self._total = self._free = total_bytes
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[object] = deque()

    def reserve(self, size_bytes: int) -> "Reservation":
        """Return a context that waits for room and holds it. More than the whole budget waits to run alone."""
        if size_bytes > _LARGE_BYTES:
            tune_allocator()
        return Reservation(self, min(size_bytes, self._total))

    def take(self, share: int) -> None:
        with self._lock:
            if self._waiting or share > self._free:
                self._wait_in_line(share)
            self._free -= share

    def give_back(self, share: int) -> None:
        with self._lock:
            self._free += share
            if self._waiting:
                self._changed.notify_all()

    def _wait_in_line(self, share: int) -> None:
        ticket = object()
        self._waiting.append(ticket)
        try:
            self._changed.wait_for(lambda: self._waiting[0] is ticket and share <= self._free)
        finally:
            self._waiting.remove(ticket)
            self._changed.notify_all()


class Reservation(Struct, frozen=True):
    """A GPU's batch makes several of these, so `contextmanager` would be too slow."""

    budget: MemoryBudget
    share: int

    def hold(self) -> None:
        self.budget.take(self.share)

    def release(self, *_: object) -> None:
        self.budget.give_back(self.share)

    __enter__, __exit__ = hold, release
