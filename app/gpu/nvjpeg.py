"""The GPU's JPEG hardware, through nvJPEG's batch call."""

from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np

from ..errors import ProviderError
from .libraries import load, nvjpeg_library

_HARDWARE_BACKEND = 3
_INTERLEAVED_RGB = 5
# Interpolate the colour planes, as libjpeg does.
_FLAGS = 1 << 5
_NO_SUCH_UNIT = 7
_THE_IMAGES_FAULT = frozenset({2, 3, 4, 9, 10})
_SCALES = {1: 0, 2: 1, 4: 2, 8: 3}


class HardwareDecoder:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._library = load(nvjpeg_library())
        self._handle, self._state = c_void_p(), c_void_p()
        self._batch_size = 0
        self._parameters: dict[int, c_void_p] = {}
        status = self._library.nvjpegCreateEx(_HARDWARE_BACKEND, None, None, c_uint(_FLAGS), byref(self._handle))
        if status == _NO_SUCH_UNIT:
            raise ProviderError("this GPU has no JPEG hardware (the A30, A100 and H100 do)")
        if status:
            raise ProviderError(
                f"nvJPEG cannot start the JPEG hardware (status {status}); "
                "in a container, add `video` to NVIDIA_DRIVER_CAPABILITIES"
            )
        self._call("nvjpegJpegStateCreate", self._handle, byref(self._state))
        for reduction, scale in _SCALES.items():
            self._parameters[reduction] = parameters = c_void_p()
            self._call("nvjpegDecodeParamsCreate", self._handle, byref(parameters))
            self._call("nvjpegDecodeParamsSetOutputFormat", parameters, _INTERLEAVED_RGB)
            self._call("nvjpegDecodeParamsSetScaleFactor", parameters, scale)

    def decode(
        self, jpegs: list[bytes], reductions: list[int], addresses: list[int], pitches: list[int], stream: int
    ) -> bool:
        """Queue the decoding to RGB at `addresses`. False if it refuses one of them, which it does not name."""
        count = len(jpegs)
        if count != self._batch_size:
            self._call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, _INTERLEAVED_RGB)
            self._batch_size = count
        images = np.zeros((count, 8), np.uint64)  # nvjpegImage_t: four planes, then their pitches
        images[:, 0], images[:, 4] = addresses, pitches
        status = self._library.nvjpegDecodeBatchedEx(
            self._handle,
            self._state,
            (c_char_p * count)(*jpegs),
            (c_size_t * count)(*map(len, jpegs)),
            c_void_p(images.ctypes.data),
            (c_void_p * count)(*map(self._parameters.__getitem__, reductions)),
            c_void_p(stream),
        )
        if status:
            self._batch_size = 0  # a failed batch must be initialised again
            if status not in _THE_IMAGES_FAULT:
                raise ProviderError(f"nvjpegDecodeBatchedEx failed with status {status}")
        return not status

    def close(self) -> None:
        for parameters in self._parameters.values():
            self._library.nvjpegDecodeParamsDestroy(parameters)
        self._library.nvjpegJpegStateDestroy(self._state)
        self._library.nvjpegDestroy(self._handle)

    def _call(self, name: str, *arguments: Any) -> None:

        if status := getattr(self._library, name)(*arguments):
            raise ProviderError(f"{name} failed with status {status}")
