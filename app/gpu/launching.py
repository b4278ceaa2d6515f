"""Queues work on a CUDA stream without giving up the GIL.

CuPy releases it around every call. Getting it back from a busy thread takes far longer than a launch does.
"""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from ctypes import c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from ..core.host import has_cores_to_spin

_MOST_ARGUMENTS, _MOST_GRAPHS = 3, 256


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    threads: int
    arguments: tuple[int, ...]


class _KernelNode(ctypes.Structure):
    """This is the driver's CUDA_KERNEL_NODE_PARAMS_v1. It has sizes for the grid, a block and shared memory."""

    _fields_ = (("function", c_void_p), ("sizes", c_uint * 7), ("arguments", c_void_p), ("extra", c_void_p))


@functools.cache
def load_driver() -> Any:
    driver = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    # cuLaunchKernel is given no types, since converting to them doubles the cost of a call.
    driver.cuMemcpyAsync.argtypes = [c_uint64, c_uint64, c_size_t, c_void_p]
    driver.cuEventRecord.argtypes = [c_void_p, c_void_p]
    driver.cuStreamWaitEvent.argtypes = [c_void_p, c_void_p, c_uint]
    driver.cuGraphLaunch.argtypes = [c_void_p, c_void_p]
    return driver


class Queue:
    """One thread at a time may use a queue. An `urgent` one runs ahead of the model's long kernels."""

    def __init__(self, cupy: Any, *, urgent: bool = False) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=-1 if urgent else 0)
        self.new_event = functools.partial(cupy.cuda.Event, block=not has_cores_to_spin(), disable_timing=True)
        self._done = self.new_event()
        self._driver, self._handle = load_driver(), c_void_p(self.stream.ptr)
        self._context = c_void_p()
        self._check(self._driver.cuCtxGetCurrent(ctypes.byref(self._context)))
        self._arguments = (c_uint64 * _MOST_ARGUMENTS)()
        start, step = ctypes.addressof(self._arguments), ctypes.sizeof(c_uint64)
        self._pointers = (c_void_p * _MOST_ARGUMENTS)(*range(start, start + _MOST_ARGUMENTS * step, step))
        self._graphs: dict[Hashable, c_void_p] = {}
        weakref.finalize(self, _destroy, self._driver, self._graphs).atexit = False

    def copy(self, target: int, source: int, size: int) -> None:
        self.copy_all([(target, source, size)])

    def copy_all(self, copies: Iterable[tuple[int, int, int]]) -> None:
        copy, stream = self._enter().cuMemcpyAsync, self._handle
        for target, source, size in copies:
            self._check(copy(target, source, size, stream))

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, *arguments: int) -> None:
        """Queue a compiled CuPy kernel whose arguments have 64 bits each."""
        self._arguments[: len(arguments)] = list(arguments)
        launch, function, (columns, rows) = self._enter().cuLaunchKernel, c_void_p(kernel.ptr), grid
        self._check(launch(function, columns, rows, 1, threads, 1, 1, 0, self._handle, self._pointers, None))

    def launch_together(self, list_launches: Callable[..., Iterable[Launch]], *key: Hashable) -> None:
        """Queue `list_launches(*key)` for the price of one launch. A key must always stand for the same launches."""
        driver = self._enter()
        if key not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                _destroy(driver, self._graphs)
            self._graphs[key] = self._build_graph(list_launches(*key))
        self._check(driver.cuGraphLaunch(self._graphs[key], self._handle))

    def replay(self, graph: Any) -> None:
        """Queue a CuPy graph that has been launched before."""
        self._check(self._enter().cuGraphLaunch(graph.graphExec, self._handle))

    def record(self, event: Any) -> None:
        self._check(self._enter().cuEventRecord(event.ptr, self._handle))

    def follow(self, other: "Queue") -> None:
        """Make all further work here wait for what `other` has queued so far."""
        other.record(other._done)
        self._check(self._driver.cuStreamWaitEvent(self._handle, other._done.ptr, 0))

    def wait(self) -> None:
        self.record(self._done)
        self._done.synchronize()

    def _build_graph(self, launches: Iterable[Launch]) -> c_void_p:
        """Build a graph node by node, since capturing one would stop every other thread's use of the GPU."""
        driver, graph, last, runnable = self._driver, c_void_p(), c_void_p(), c_void_p()
        self._check(driver.cuGraphCreate(ctypes.byref(graph), 0))
        try:
            for kernel, grid, threads, arguments in launches:
                self._arguments[: len(arguments)] = list(arguments)
                settings = _KernelNode(kernel.ptr, (*grid, 1, threads, 1, 1, 0), ctypes.addressof(self._pointers))
                before, count, last = ctypes.byref(last) if last else None, c_size_t(bool(last)), c_void_p()
                self._check(
                    driver.cuGraphAddKernelNode(ctypes.byref(last), graph, before, count, ctypes.byref(settings))
                )
            self._check(driver.cuGraphInstantiateWithFlags(ctypes.byref(runnable), graph, c_uint64(0)))
        finally:
            driver.cuGraphDestroy(graph)
        return runnable

    def _enter(self) -> Any:
        self._check(self._driver.cuCtxSetCurrent(self._context))
        return self._driver

    def _check(self, status: int) -> None:
        if status:
            words = ctypes.c_char_p()
            self._driver.cuGetErrorString(status, ctypes.byref(words))
            raise RuntimeError(f"CUDA failed with error {status}: {(words.value or b'').decode()}")


def _destroy(driver: Any, graphs: dict[Hashable, c_void_p]) -> None:
    """Free the graphs. The driver lets any that still runs finish first."""
    while graphs:
        driver.cuGraphExecDestroy(graphs.popitem()[1])
