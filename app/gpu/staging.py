"""Many buffers to the GPU in one copy."""

import itertools
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .device import Queue, pinned_array

_ALIGNMENT = 256
# From here on a buffer is worth a handover of the GIL, since `pwritev` copies more slowly.
_LARGE_BYTES = 512 * 1024
_PADDING = memoryview(bytes(_ALIGNMENT))


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Staging:
    """Pinned memory with a twin on the GPU.

    Copying the buffers in one by one would either hold the GIL or fight for it after each. Where the memory can be
    an anonymous file, one `pwritev` gathers them all without it.
    """

    def __init__(self, cupy: Any, size: int) -> None:
        self.size = size
        self.device = cupy.cuda.Memory(size)
        self._file: int | None = None
        if hasattr(os, "memfd_create"):
            self._file = os.memfd_create("classify-staging")
            os.ftruncate(self._file, size)
            self.host = np.frombuffer(mmap.mmap(self._file, size), np.uint8)
            try:
                cupy.cuda.runtime.hostRegister(self.host.ctypes.data, size, 0)
                weakref.finalize(self, _release, cupy, self.host, self._file).atexit = False
            except cupy.cuda.runtime.CUDARuntimeError:
                os.close(self._file)
                self._file = None
        if self._file is None:
            self.host = pinned_array(cupy, (size,), np.uint8)
        self.host_address: int = self.host.ctypes.data

    def upload(self, buffers: Sequence[bytes | memoryview], queue: Queue) -> list[int]:
        """Queues the copy, and returns each buffer's offset. Their `aligned` lengths must fit."""
        offsets = list(itertools.accumulate((aligned(len(buffer)) for buffer in buffers), initial=0))
        if offsets[-1] >= _LARGE_BYTES * len(buffers) or not self._gather(buffers, offsets[-1]):
            for buffer, offset in zip(buffers, offsets, strict=False):
                self.host[offset : offset + len(buffer)] = np.frombuffer(buffer, np.uint8)
        self.send(offsets.pop(), queue)
        return offsets

    def send(self, size: int, queue: Queue) -> None:
        """Queues the copy of the first `size` bytes."""
        queue.copy(self.device.ptr, self.host_address, size)

    def _gather(self, buffers: Sequence[bytes | memoryview], size: int) -> bool:
        pieces = [piece for buffer in buffers for piece in (buffer, _PADDING[: -len(buffer) % _ALIGNMENT])]
        return self._file is not None and os.pwritev(self._file, pieces, 0) == size


def _release(cupy: Any, host: Any, file: int) -> None:
    os.close(file)
    try:  # noqa: SIM105
        cupy.cuda.runtime.hostUnregister(host.ctypes.data)
    except cupy.cuda.runtime.CUDARuntimeError:
        pass  # the GPU was lost, and the registration with it
