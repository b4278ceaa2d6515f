"""A stream that queues work without giving up the GIL.

CuPy releases it around every call. Getting it back from a busy thread takes far longer than a launch does, and a batch
of JPEGs needs a dozen launches.
"""

import ctypes
import functools
import sys
from ctypes import c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from ..errors import ProviderError
from .device import Queue


@functools.cache
def load_driver() -> Any:
    driver = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    driver.cuMemcpyAsync.argtypes = [c_uint64, c_uint64, c_size_t, c_void_p]
    driver.cuEventRecord.argtypes = [c_void_p, c_void_p]
    return driver


class DirectQueue(Queue):
    """Ahead of the model, whose kernels would otherwise hold these short ones back. For one thread at a time."""

    def __init__(self, cupy: Any) -> None:
        super().__init__(cupy, urgent=True)
        self._driver = load_driver()
        self._context = c_void_p()
        _check(self._driver.cuCtxGetCurrent(ctypes.byref(self._context)))
        self._arguments = (c_uint64 * 2)()
        start = ctypes.addressof(self._arguments)
        self._pointers = (c_void_p * 2)(start, start + ctypes.sizeof(c_uint64))

    def copy(self, target: int, source: int, size: int) -> None:
        _check(self._driver.cuCtxSetCurrent(self._context))
        _check(self._driver.cuMemcpyAsync(target, source, size, self.stream.ptr))

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, first: int, second: int) -> None:
        """For a compiled CuPy kernel with two arguments of 64 bits."""
        self._arguments[:] = [first, second]
        _check(self._driver.cuCtxSetCurrent(self._context))
        shape = (*grid, 1, threads, 1, 1)
        _check(self._driver.cuLaunchKernel(kernel.ptr, *shape, 0, self.stream.ptr, self._pointers, None))

    def wait(self) -> None:
        _check(self._driver.cuEventRecord(self._done.ptr, self.stream.ptr))
        self._done.synchronize()


def _check(status: int) -> None:
    if status:
        raise ProviderError(f"CUDA failed with error {status}")
