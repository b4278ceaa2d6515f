"""A network's device on an NVIDIA GPU: CuPy for memory, kernels and graphs, and cuDNN and cuBLAS for the products."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

from ...core.host import available_cpus
from ...gpu.launching import Queue
from ...gpu.libraries import load
from .calls import ADDRESSES, KERNELS, Call
from .cublas import Cublas
from .cudnn import Cudnn
from .network import Launch, Operands
from .nvidia_library import NvidiaLibrary, Workspace
from .program import Array, Convolution, Linear

COMPILER_OPTIONS = ("--use_fast_math", "--std=c++17")
_ARGUMENTS = np.dtype([("at", np.uint64, ADDRESSES)])


class CudaDevice:
    def __init__(
        self, cupy: Any, queue: Queue, memory_limit: int | None, *, half: bool, tf32: bool, graphs: bool
    ) -> None:
        self._cupy, self._queue, self._stream, self._graphs = cupy, queue, queue.stream, graphs
        # A pool of its own gives the memory back when the model is closed.
        self._pool = cupy.cuda.MemoryPool()
        self._pool.set_limit(memory_limit or 0)
        self._memory: dict[int, Any] = {}
        self._workspace = Workspace(self.allocate)
        self._libraries: list[NvidiaLibrary] = []

        def open_library(kind: type[Cudnn | Cublas], stem: str) -> Any:
            self._libraries.append(kind(load(stem), queue.stream.ptr, self._workspace, half=half, tf32=tf32))
            return self._libraries[-1]

        # A transformer never starts cuDNN, which takes time and memory.
        self._library = cache(open_library)

    def allocate(self, size: int) -> int:
        memory = self._pool.malloc(size)
        self._memory[memory.ptr] = memory
        return int(memory.ptr)

    def free(self, address: int) -> None:
        del self._memory[address]
        self._give_back()

    def write(self, address: int, values: Array) -> None:
        values = np.ascontiguousarray(values)
        self._queue.copy(address, values.ctypes.data, values.nbytes)
        self._queue.wait()

    def compile(self, sources: Sequence[str]) -> None:
        device, intrinsics = self._cupy.cuda.Device(), (KERNELS / "intrinsics.cu").read_text()

        def compiled(source: str) -> Any:
            device.use()
            module = self._cupy.RawModule(code=intrinsics + source, options=COMPILER_OPTIONS)
            module.compile()
            return module

        with ThreadPoolExecutor(available_cpus()) as pool:
            self._modules = list(pool.map(compiled, sources))

    def kernel(self, source: int, call: Call, batch_size: int, addresses: list[int]) -> Launch:
        arguments = np.zeros(1, _ARGUMENTS)
        arguments["at"][0, : len(addresses)] = addresses
        function = self._modules[source].get_function(call.kernel)
        return partial(function, (call.blocks, batch_size), (call.threads,), (arguments,), stream=self._stream)

    def linear(self, step: Linear, batch_size: int, operands: Operands) -> Launch:
        cublas: Cublas = self._library(Cublas, "cublasLt")
        return cublas.linear(step, batch_size, operands)

    def convolution(self, step: Convolution, batch_size: int, operands: Operands) -> Launch:
        cudnn: Cudnn = self._library(Cudnn, "cudnn")
        return cudnn.convolution(step, batch_size, operands)

    def record(self, launches: list[Launch]) -> Launch:
        def launch_all() -> None:
            for launch in launches:
                launch()

        self._workspace.provide()
        # An ordinary run first: it loads the kernels, and a failure there spoils no capture.
        launch_all()
        if not self._graphs:
            return launch_all
        self._stream.begin_capture()
        try:
            launch_all()
        finally:
            graph = self._stream.end_capture()
        graph.launch(self._stream)
        return partial(self._queue.replay, graph)

    def close(self) -> None:
        for library in self._libraries:
            library.close()
        self._memory.clear()
        self._give_back()

    def _give_back(self) -> None:
        with contextlib.suppress(self._cupy.cuda.runtime.CUDARuntimeError):  # After a fault nothing can be freed.
            self._pool.free_all_blocks()
