"""The GPU's JPEG hardware, through nvJPEG's batch call. nvImageCodec wraps the same call, more slowly."""

from collections.abc import Sequence
from ctypes import byref, c_void_p
from typing import Any

import numpy as np

from ..errors import ProviderError
from .libraries import load

_HARDWARE_BACKEND = 3
_INTERLEAVED_RGB = 5
# Interpolating the colour planes (flag 32) gives libjpeg's very pixels, but at a third of the speed.
_FLAGS = 0
_NO_SUCH_UNIT = 7
_THE_IMAGES_FAULT = frozenset({2, 3, 4, 9, 10})


class NvJpeg:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._library = load("nvjpeg")
        self._handle, self._state = c_void_p(), c_void_p()
        self._batch_size = 0
        status = self._library.nvjpegCreateEx(_HARDWARE_BACKEND, None, None, _FLAGS, byref(self._handle))
        if status == _NO_SUCH_UNIT:
            raise ProviderError("this GPU has no JPEG hardware")
        if status:
            raise ProviderError(
                f"nvJPEG cannot start the JPEG hardware (status {status}); "
                "in a container, add `video` to NVIDIA_DRIVER_CAPABILITIES"
            )
        self._call("nvjpegJpegStateCreate", self._handle, byref(self._state))

    def decode(
        self, sources: Sequence[int], sizes: Sequence[int], targets: Sequence[int], pitches: Sequence[int], stream: int
    ) -> bool:
        """Queues the decoding of JPEGs on the host to RGB on the GPU. False if it refuses one, without saying which."""
        count = len(sources)
        if count != self._batch_size:
            self._call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, _INTERLEAVED_RGB)
            self._batch_size = count
        images = np.zeros((count, 8), np.uint64)  # nvjpegImage_t: four planes, then their pitches
        images[:, 0], images[:, 4] = targets, pitches
        arrays = (np.array(sources, np.uint64), np.array(sizes, np.uint64), images)
        pointers = [c_void_p(array.ctypes.data) for array in arrays]
        status = self._library.nvjpegDecodeBatched(self._handle, self._state, *pointers, c_void_p(stream))
        if status:
            self._batch_size = 0  # a failed batch must be initialised again
            if status not in _THE_IMAGES_FAULT:
                raise ProviderError(f"nvjpegDecodeBatched failed with status {status}")
        return not status

    def close(self) -> None:
        self._library.nvjpegJpegStateDestroy(self._state)
        self._library.nvjpegDestroy(self._handle)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise ProviderError(f"{name} failed with status {status}")
