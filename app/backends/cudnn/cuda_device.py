"""A network's device on an NVIDIA GPU: CuPy for memory, kernels and graphs, and cuDNN for convolutions."""

import contextlib
from functools import partial
from typing import Any

import numpy as np

from ...gpu.launching import Queue
from ...gpu.libraries import load
from .library import Cudnn
from .network import Launch, Operands
from .program import Convolution

# cuda_fp16.h has these too, but the compiler would have to find the toolkit's headers.
HALF_PRECISION = """
__device__ inline float to_float(unsigned short x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
__device__ inline unsigned short to_half(float x) {
    unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
"""
_WORKSPACE_BYTES = 32 << 20
_THREADS = 256


class CudaDevice:
    def __init__(self, cupy: Any, queue: Queue, memory_limit: int | None) -> None:
        self._cupy, self._queue, self._stream = cupy, queue, queue.stream
        self._cudnn = Cudnn(load("cudnn"), queue.stream.ptr)
        # A pool of its own gives the memory back when the model is closed.
        self._pool = cupy.cuda.MemoryPool()
        self._pool.set_limit(memory_limit or 0)
        self._memory: list[Any] = []
        self._workspace = self.allocate(_WORKSPACE_BYTES)

    def allocate(self, size: int) -> int:
        self._memory.append(self._pool.malloc(size))
        return int(self._memory[-1].ptr)

    def upload(self, data: bytes) -> int:
        address = self.allocate(len(data))
        self._queue.copy(address, np.frombuffer(data, np.uint8).ctypes.data, len(data))
        self._queue.wait()
        return address

    def compile(self, source: str) -> None:
        self._module = self._cupy.RawModule(code=HALF_PRECISION + source, options=("--use_fast_math",))
        self._module.compile()

    def run_kernel(self, name: str, count: int, addresses: list[int], numbers: tuple[int, ...]) -> None:
        values = (np.uint32(count), *map(np.uint64, addresses), *map(np.int32, numbers))
        self._module.get_function(name)((-(-count // _THREADS),), (_THREADS,), values, stream=self._stream)

    def convolution(self, step: Convolution, batch_size: int, operands: Operands) -> Launch:
        return self._cudnn.convolution(step, batch_size, operands, self._workspace, _WORKSPACE_BYTES)

    def record(self, launches: list[Launch]) -> Launch:
        # An ordinary run first: it loads the kernels, and a failure there spoils no capture.
        for launch in launches:
            launch()
        self._stream.begin_capture()
        try:
            for launch in launches:
                launch()
        finally:
            graph = self._stream.end_capture()
        graph.launch(self._stream)
        return partial(self._queue.replay, graph)

    def close(self) -> None:
        self._cudnn.close()
        self._memory.clear()
        with contextlib.suppress(self._cupy.cuda.runtime.CUDARuntimeError):  # after a fault nothing can be freed
            self._pool.free_all_blocks()
