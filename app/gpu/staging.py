"""Copies files to the GPU: straight from shared memory if they lie there, and otherwise through a pinned buffer."""

import itertools
import mmap
import operator
import os
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ctypes import addressof, c_char
from typing import Any, TypeVar

import numpy as np

from ..core.host import SharedFiles
from .device import pinned_array
from .launching import Queue

Value = TypeVar("Value")

ALIGNMENT = 256
# NumPy copies faster than `pwritev`, which for buffers of this size pays for giving up the GIL after each.
_LARGE_BYTES = 512 * 1024
_SMALL_BYTES = 32 * 1024
# A longer stretch is left to the GPU's copy engine, which keeps no cores from the model.
_MOST_GATHERED_BYTES = 1 << 20
_MOST_COPIES, _GATHERING_BLOCKS = 256, 16
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY = 91
_PADDING = memoryview(bytes(ALIGNMENT))

_pinned: weakref.WeakKeyDictionary[SharedFiles, bool] = weakref.WeakKeyDictionary()
_pinning = threading.Lock()


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class Staging:
    """A pinned buffer is paired with one of the same size on the GPU.

    Copying the buffers in one by one would either hold the GIL or fight for it after each. Where the memory can be
    an anonymous file, one `pwritev` gathers them all without it.
    """

    def __init__(self, cupy: Any, size: int, gather: Any) -> None:
        """`gather` is the kernel of that name."""
        self.size, self._cupy, runtime = size, cupy, cupy.cuda.runtime
        reads_host = runtime.deviceGetAttribute(_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY, runtime.getDevice())
        self._kernel = gather if reads_host else None
        self._copies = pinned_array(cupy, (3 * _MOST_COPIES,), np.int64)
        self._copies_address: int = self._copies.ctypes.data
        self.device = cupy.cuda.Memory(size)
        self._file: int | None = None
        if hasattr(os, "memfd_create"):
            file = os.memfd_create("classify-staging")
            weakref.finalize(self, os.close, file)
            os.ftruncate(file, size)
            if pin(cupy, memory := mmap.mmap(file, size)):
                self._file, self.host = file, np.frombuffer(memory, np.uint8)
        if self._file is None:
            self.host = pinned_array(cupy, (size,), np.uint8)
        self.host_address: int = self.host.ctypes.data

    def upload(self, buffers: Sequence[bytes | memoryview], queue: Queue) -> list[int]:
        """Queue the copies, and return each buffer's address on the GPU, where they lie `aligned`."""
        targets = _places(buffers, self.device.ptr)
        runs = self._runs(buffers)
        gathered = iter(self._gather([buffer for run, is_pinned in runs if not is_pinned for buffer in buffers[run]]))
        copies = []
        for run, is_pinned in runs:
            sources = _addresses(buffers[run]) if is_pinned else itertools.islice(gathered, run.stop - run.start)
            # Neighbours that lie as they will on the GPU go in one copy.
            for shift, row in _stretches(map(operator.sub, sources, targets[run]), run.start):
                target, last = targets[row.start], row.stop - 1
                copies.append((target, target + shift, targets[last] + len(buffers[last]) - target))
        self._send(copies, queue)
        return targets[:-1]

    def _send(self, copies: list[tuple[int, int, int]], queue: Queue) -> None:
        short = [copy for copy in copies if copy[2] <= _MOST_GATHERED_BYTES]
        if self._kernel and 1 < len(short) <= _MOST_COPIES:
            self._copies[: 3 * len(short)] = array("q", itertools.chain.from_iterable(short))
            queue.launch(self._kernel, (min(len(short), _GATHERING_BLOCKS), 1), 1024, self._copies_address, len(short))
            copies = [copy for copy in copies if copy[2] > _MOST_GATHERED_BYTES]
        if copies:
            queue.copy_all(copies)

    def _runs(self, buffers: Sequence[bytes | memoryview]) -> list[tuple[slice, bool]]:
        """Split the buffers wherever their shared memory changes, and tell of each part whether it is pinned."""
        owners = [getattr(each.obj, "shared_files", None) if type(each) is memoryview else None for each in buffers]
        runs = []
        with _pinning:
            for memory, run in _stretches(owners):
                if memory is not None and memory not in _pinned:
                    _pinned[memory] = pin(self._cupy, memory)
                runs.append((run, memory is not None and _pinned[memory]))
        return runs

    def _gather(self, buffers: Sequence[bytes | memoryview]) -> list[int]:
        *offsets, size = _places(buffers, 0)
        if size <= _SMALL_BYTES:
            for buffer, offset in zip(buffers, offsets, strict=True):
                self.host.data[offset : offset + len(buffer)] = buffer
        elif size >= _LARGE_BYTES * len(buffers) or not self._write(buffers, size):
            for buffer, offset in zip(buffers, offsets, strict=True):
                self.host[offset : offset + len(buffer)] = np.frombuffer(buffer, np.uint8)
        return [self.host_address + offset for offset in offsets]

    def _write(self, buffers: Sequence[bytes | memoryview], size: int) -> bool:
        pieces = [piece for buffer in buffers for piece in (buffer, _PADDING[: -len(buffer) % ALIGNMENT])]
        return self._file is not None and os.pwritev(self._file, pieces, 0) == size


def _places(buffers: Sequence[bytes | memoryview], start: int) -> list[int]:
    """Return where each buffer begins when they lie `aligned` from `start` on, and then where they end."""
    return list(itertools.accumulate([size + -size % ALIGNMENT for size in map(len, buffers)], initial=start))


def _stretches(values: Iterable[Value], start: int = 0) -> Iterator[tuple[Value, slice]]:
    """Yield each stretch of equal values, with its positions counted from `start`."""
    for value, equal in itertools.groupby(values):
        yield value, slice(start, start := start + len(list(equal)))


def _addresses(buffers: Iterable[Any]) -> Iterator[int]:
    return map(addressof, map(c_char.from_buffer, buffers))


def pin(cupy: Any, memory: mmap.mmap) -> bool:
    """Pin the memory for as long as it lives, and return whether the driver allowed that."""
    runtime, [address] = cupy.cuda.runtime, _addresses([memory])

    def unpin() -> None:
        with suppress(runtime.CUDARuntimeError):  # The GPU was lost, and the registration with it.
            runtime.hostUnregister(address)

    try:
        runtime.hostRegister(address, len(memory), 0)
    except runtime.CUDARuntimeError:
        return False
    weakref.finalize(memory, unpin).atexit = False
    return True
