"""Shared memory that carries images from one HTTP process to one engine.

A socket's buffer holds about two photos, so an engine that read them from a socket would have to win the GIL back
for every other image. This way one read announces any number of them.
"""

import mmap
import os
import weakref

ARENA_BYTES = 32 * 1024 * 1024
# From here on, a copy takes longer than winning the GIL back.
_COPY_WITHOUT_GIL_BYTES = 1024 * 1024


class Arena:
    """A ring that is read in the order written. Positions only grow; their remainder is the place in memory."""

    def __init__(self, memory: mmap.mmap, descriptor: int | None = None) -> None:
        """`descriptor` is the memory's, and becomes the arena's to close."""
        self._memory = memory
        self._descriptor = descriptor
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor)
        self._size = len(memory)
        self._written = 0
        self._freed = 0

    def put(self, data: bytes) -> int | None:
        """Where `data` now lies, or None if there is no room."""
        position = self._written
        empty = position == self._freed
        # Starting over whenever the ring is empty keeps to pages that are in the cache.
        if empty or position % self._size + len(data) > self._size:
            position += -position % self._size
        freed = position if empty else self._freed
        if position + len(data) - freed > self._size:
            return None
        start = position % self._size
        self._memory[start : start + len(data)] = data
        self._written, self._freed = position + len(data), freed
        return position

    def get(self, position: int, size: int) -> bytes:
        start = position % self._size
        if size >= _COPY_WITHOUT_GIL_BYTES and self._descriptor is not None:
            return os.pread(self._descriptor, size, start)
        return self._memory[start : start + size]

    def free(self, up_to: int) -> None:
        self._freed = max(self._freed, up_to)
