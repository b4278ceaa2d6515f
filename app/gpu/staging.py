"""Files on their way to the GPU. Those in shared memory go from where they lie, and others through a pinned buffer."""

import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from ..system.host import SharedFiles
from .device import pinned_array
from .launching import Queue

_ALIGNMENT = 256
# From here on a buffer is worth a handover of the GIL, since `pwritev` copies more slowly.
_LARGE_BYTES = 512 * 1024
_SMALL_BYTES = 32 * 1024
_PADDING = memoryview(bytes(_ALIGNMENT))

_pinned: weakref.WeakKeyDictionary[SharedFiles, bool] = weakref.WeakKeyDictionary()
_pinning = threading.Lock()


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Staging:
    """Pinned memory with a twin on the GPU.

    Copying the buffers in one by one would either hold the GIL or fight for it after each. Where the memory can be
    an anonymous file, one `pwritev` gathers them all without it.
    """

    def __init__(self, cupy: Any, size: int) -> None:
        self.size, self._cupy = size, cupy
        self.device = cupy.cuda.Memory(size)
        self._file: int | None = None
        if hasattr(os, "memfd_create"):
            file = os.memfd_create("classify-staging")
            weakref.finalize(self, os.close, file)
            os.ftruncate(file, size)
            if _pin(cupy, memory := mmap.mmap(file, size)):
                self._file, self.host = file, np.frombuffer(memory, np.uint8)
        if self._file is None:
            self.host = pinned_array(cupy, (size,), np.uint8)
        self.host_address: int = self.host.ctypes.data

    def upload(self, buffers: Sequence[bytes | memoryview], queue: Queue) -> tuple[list[int], list[int]]:
        """Queues the copies. Returns each one's address on the host and on the GPU, where they lie `aligned`."""
        targets = list(itertools.accumulate(map(aligned, map(len, buffers)), initial=self.device.ptr))
        owners = self._pinned_owners(buffers)
        gathered = iter(self._gather([buffer for buffer, owner in zip(buffers, owners, strict=True) if not owner]))
        sources = [_address(buffer) if owner else next(gathered) for buffer, owner in zip(buffers, owners, strict=True)]
        # Neighbours that lie as they will on the GPU go in one copy.
        first, count, copies = 0, len(buffers), []
        for end in range(1, count + 1):
            together = end < count and owners[end] is owners[first]
            if not (together and sources[end] - sources[first] == targets[end] - targets[first]):
                size = targets[end - 1] + len(buffers[end - 1]) - targets[first]
                copies.append((targets[first], sources[first], size))
                first = end
        queue.copy_all(copies)
        return sources, targets[:-1]

    def send(self, size: int, queue: Queue) -> None:
        """Queues the copy of the first `size` bytes."""
        queue.copy(self.device.ptr, self.host_address, size)

    def _pinned_owners(self, buffers: Sequence[bytes | memoryview]) -> list[SharedFiles | None]:
        owners = [getattr(each.obj, "shared_files", None) if type(each) is memoryview else None for each in buffers]
        with _pinning:
            for memory in (shared := set(filter(None, owners))):
                if memory not in _pinned:
                    _pinned[memory] = _pin(self._cupy, memory)
            pinned = set(filter(_pinned.get, shared))
        return [owner if owner in pinned else None for owner in owners]

    def _gather(self, buffers: Sequence[bytes | memoryview]) -> list[int]:
        *offsets, size = itertools.accumulate(map(aligned, map(len, buffers)), initial=0)
        if size <= _SMALL_BYTES:
            for buffer, offset in zip(buffers, offsets, strict=True):
                self.host.data[offset : offset + len(buffer)] = buffer
        elif size >= _LARGE_BYTES * len(buffers) or not self._write(buffers, size):
            for buffer, offset in zip(buffers, offsets, strict=True):
                self.host[offset : offset + len(buffer)] = np.frombuffer(buffer, np.uint8)
        return [self.host_address + offset for offset in offsets]

    def _write(self, buffers: Sequence[bytes | memoryview], size: int) -> bool:
        pieces = [piece for buffer in buffers for piece in (buffer, _PADDING[: -len(buffer) % _ALIGNMENT])]
        return self._file is not None and os.pwritev(self._file, pieces, 0) == size


def _address(buffer: Any) -> int:
    return addressof(c_char.from_buffer(buffer))


def _pin(cupy: Any, memory: mmap.mmap) -> bool:
    """For as long as it lives."""
    runtime, address = cupy.cuda.runtime, _address(memory)

    def unpin() -> None:
        with suppress(runtime.CUDARuntimeError):  # the GPU was lost, and the registration with it
            runtime.hostUnregister(address)

    try:
        runtime.hostRegister(address, len(memory), 0)
    except runtime.CUDARuntimeError:
        return False
    weakref.finalize(memory, unpin).atexit = False
    return True
