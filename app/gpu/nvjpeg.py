"""The GPU's JPEG hardware, through nvJPEG's batch call.

When a JPEG's data runs out early, the hardware stops, reports success, and the rest of the picture is whatever an
earlier image left in nvJPEG's buffers. So we allocate those buffers ourselves and wipe them between batches: nothing
leaks, and a picture that ends in the colour of wiped memory was not decoded to its end.
"""

from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np

from ..errors import ProviderError
from .device import Queue
from .libraries import load, nvjpeg_library

_HARDWARE_BACKEND = 3
_INTERLEAVED_RGB = 5
# Pipelining would use a buffer twice between wipes.
_NO_PIPELINE = 1
# As libjpeg does.
_INTERPOLATE_COLOUR = 1 << 5
_FLAGS = _NO_PIPELINE | _INTERPOLATE_COLOUR
_NO_SUCH_UNIT = 7
_THE_IMAGES_FAULT = frozenset({2, 3, 4, 9, 10})
# Growing a buffer stalls the whole GPU, so they grow in large steps.
_PADDING_BYTES = 8 * 1024 * 1024

_Allocate = CFUNCTYPE(c_int, POINTER(c_void_p), c_size_t)
_Free = CFUNCTYPE(c_int, c_void_p)


class _Allocator(Structure):
    _fields_ = (("allocate", _Allocate), ("free", _Free))


class HardwareDecoder:
    """For one thread at a time."""

    def __init__(self, cupy: Any, queue: Queue) -> None:
        self._library = load(nvjpeg_library())
        self._cupy, self._queue = cupy, queue
        self._handle, self._state = c_void_p(), c_void_p()
        self._batch_size = 0
        self._buffers: dict[int, Any] = {}
        self._allocator = _Allocator(_Allocate(self._allocate), _Free(self._free))
        status = self._library.nvjpegCreateEx(
            _HARDWARE_BACKEND, byref(self._allocator), None, c_uint(_FLAGS), byref(self._handle)
        )
        if status == _NO_SUCH_UNIT:
            raise ProviderError("this GPU has no JPEG hardware (the A30, A100 and H100 do)")
        if status:
            raise ProviderError(
                f"nvJPEG cannot start the JPEG hardware (status {status}); "
                "in a container, add `video` to NVIDIA_DRIVER_CAPABILITIES"
            )
        self._call("nvjpegSetDeviceMemoryPadding", c_size_t(_PADDING_BYTES), self._handle)
        self._call("nvjpegSetPinnedMemoryPadding", c_size_t(_PADDING_BYTES), self._handle)
        self._call("nvjpegJpegStateCreate", self._handle, byref(self._state))

    def decode(self, jpegs: list[bytes], addresses: list[int], pitches: list[int]) -> bool:
        """Queue the decoding to RGB at `addresses`. False if it refuses one of them, which it does not name."""
        count = len(jpegs)
        if count != self._batch_size:
            self._call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, _INTERLEAVED_RGB)
            self._batch_size = count
        images = np.zeros((count, 8), np.uint64)  # nvjpegImage_t: four planes, then their pitches
        images[:, 0], images[:, 4] = addresses, pitches
        status = self._library.nvjpegDecodeBatched(
            self._handle,
            self._state,
            (c_char_p * count)(*jpegs),
            (c_size_t * count)(*map(len, jpegs)),
            c_void_p(images.ctypes.data),
            c_void_p(self._queue.stream.ptr),
        )
        if status:
            self._batch_size = 0  # a failed batch must be initialised again
            if status not in _THE_IMAGES_FAULT:
                raise ProviderError(f"nvjpegDecodeBatched failed with status {status}")
        return not status

    def wipe(self) -> None:
        """Queue this after each batch. The queue must be waited for before the next."""
        for buffer in self._buffers.values():
            self._queue.zero(buffer.ptr, buffer.size)

    def close(self) -> None:
        self._library.nvjpegJpegStateDestroy(self._state)
        self._library.nvjpegDestroy(self._handle)

    def _allocate(self, address: Any, size: int) -> int:
        try:
            buffer = self._cupy.cuda.Memory(size)
            if size:
                self._queue.zero(buffer.ptr, size)
                self._queue.wait()
                self._buffers[buffer.ptr] = buffer
        except Exception:
            return 1  # an exception cannot cross nvJPEG, which reports the failure itself
        address[0] = buffer.ptr
        return 0

    def _free(self, address: int) -> int:
        self._buffers.pop(address, None)
        return 0

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise ProviderError(f"{name} failed with status {status}")
