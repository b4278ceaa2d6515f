"""Takes pixels that the CPU has decoded to the GPU, and resizes them there."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..config.settings import MIB
from .device import DevicePicture, compile_source, kernel_source, pinned_array
from .resizing import Fitter, Fitting, Task
from .slots import Slots
from .staging import aligned

MAX_STAGED = 16
_MOST_SLOTS, _LARGEST_SLOT_BYTES = 8, 8 * MIB
_UNFILTER_THREADS = 512


class Staged(NamedTuple):
    """An image's pixels lie from `start` to `end` in a buffer on the host, and `task` makes its picture."""

    start: int
    end: int
    task: Task
    filtered: tuple[int, int, int] | None = None
    """The bytes are a PNG's rows, still filtered, with this width, height and number of channels."""


def unfilter_source() -> str:
    return kernel_source("unfilter", {"UNFILTER_THREADS": _UNFILTER_THREADS})


class _PixelSlot:
    def __init__(self, fitting: Fitting, size: int) -> None:
        self.fitter = Fitter(fitting, MAX_STAGED)
        self.memory = fitting.cupy.cuda.Memory(size)
        self.filtered = pinned_array(fitting.cupy, (MAX_STAGED, 4), np.int64)


class Uploads:
    def __init__(self, fitting: Fitting, budget: int) -> None:
        self.fitting, self.size = fitting, aligned(min(_LARGEST_SLOT_BYTES, budget // 4 + 1))
        self._compiling = threading.Lock()
        self._compiled: Any = None
        self._slots = Slots(_PixelSlot, fitting, self.size, min(max(1, budget // self.size), _MOST_SLOTS))

    def resize(self, host_address: int, images: Sequence[Staged]) -> list[DevicePicture]:
        """Return the pictures of up to `MAX_STAGED` images, which lie in this order in a buffer on the host."""
        with self._slots.borrowed() as slot:
            stream, address = slot.fitter.queue, slot.memory.ptr
            stream.copy(address, host_address, images[-1].end)
            if pngs := [(address + image.start, *image.filtered) for image in images if image.filtered]:
                slot.filtered[: len(pngs)] = pngs
                stream.launch(self._unfilter(), (len(pngs), 1), _UNFILTER_THREADS, slot.filtered.ctypes.data)
            return slot.fitter.fit([image.task for image in images], [address + image.start for image in images])

    def _unfilter(self) -> Any:
        """Compile the kernel once. A second copy would replace the first, and unload it while it runs."""
        with self._compiling:
            self._compiled = self._compiled or compile_source(self.fitting.cupy, unfilter_source(), "unfilter")
        return self._compiled.kernel
