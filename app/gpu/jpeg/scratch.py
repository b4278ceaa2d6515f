"""Shares out the GPU memory in which files are decoded."""

from typing import Any

from ...core.budget import MemoryBudget, Reservation
from ..staging import aligned


class Scratch:
    """Each thread has a part to itself, and borrows the whole for a photo that its part cannot hold."""

    def __init__(self, cupy: Any, bytes_a_thread: int, *, threads: int) -> None:
        size = aligned(bytes_a_thread)
        self._memory = cupy.cuda.Memory(size * threads)
        self.whole = range(self._memory.ptr, self._memory.ptr + size * threads)
        self.parts = [range(start, start + size) for start in self.whole[::size]]
        self._turns = MemoryBudget(threads)

    def using(self, *, whole: bool) -> Reservation:
        """Wait until no other thread's kernels work in this thread's part, or in any part."""
        return self._turns.reserve(len(self.parts) if whole else 1)
