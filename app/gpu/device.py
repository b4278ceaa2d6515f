"""The GPU's runner and decoders share these ways to compile kernels, hold memory and take turns."""

import functools
import os
import sys
import tempfile
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import DTypeLike, NDArray

from ..core.budget import MemoryBudget
from ..errors import ProviderError
from .libraries import remedy_for

# While one thread captures a CUDA graph, the others' CUDA calls fail.
_SEATS = 1 << 20
_turns = MemoryBudget(_SEATS)
_one_seat = _turns.reserve(1)


def sharing_the_gpu() -> AbstractContextManager[None]:
    return _one_seat


def alone_on_the_gpu() -> AbstractContextManager[None]:
    return _turns.reserve(_SEATS)


@functools.cache
def import_cupy(cache_dir: Path) -> Any:
    kernels = cache_dir / "kernels"
    writable = os.access(kernels if kernels.exists() else cache_dir, os.W_OK)
    os.environ.setdefault("CUPY_CACHE_DIR", str(kernels if writable else tempfile.gettempdir()))
    os.environ.setdefault("CUPY_CACHE_IN_MEMORY", "0" if writable else "1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuPy warns of a missing CUDA toolkit, which the wheels replace.
        try:
            import cupy
        except ModuleNotFoundError:
            raise ProviderError(f"CuPy is missing; {remedy_for('cupy')}") from None
    ignore_failed_frees()
    return cupy


def ignore_failed_frees() -> None:
    """Silence CuPy's report of each buffer that it can no longer free after a CUDA fault."""
    print_uncaught, print_unraisable = sys.excepthook, sys.unraisablehook

    def is_failed_free(error: BaseException | None, trace: TracebackType | None) -> bool:
        # An error that reached the program's own code has that code at the top of its traceback.
        inside_cupy = trace is None or trace.tb_frame.f_code.co_filename.endswith(".pyx")
        return inside_cupy and type(error).__name__ in ("CUDARuntimeError", "CUDADriverError")

    def uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not is_failed_free(error, trace):
            print_uncaught(kind, error, trace)

    sys.excepthook = uncaught
    sys.unraisablehook = lambda e: None if is_failed_free(e.exc_value, e.exc_traceback) else print_unraisable(e)


def kernel_source(file: str, constants: dict[str, Any]) -> str:
    definitions = "".join(f"#define {key} {value}\n" for key, value in constants.items())
    return definitions + (Path(__file__).parent / f"{file}.cu").read_text()


def compile_kernel(cupy: Any, file: str, name: str, constants: dict[str, Any]) -> Any:
    return compile_source(cupy, kernel_source(file, constants), name)


def compile_source(cupy: Any, source: str, name: str) -> Any:
    # Fused multiply-adds would round differently from Pillow and OpenCV.
    kernel = cupy.RawKernel(source, name, options=("--fmad=false",))
    kernel.compile()
    return kernel


def pinned_array(cupy: Any, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an array in host memory that the GPU copies quickly, and that kernels can read in place."""
    count = int(np.prod(shape))
    memory = cupy.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


class DevicePicture(Struct, eq=False, gc=False):
    """A resized and cropped picture on the GPU keeps its block of memory alive."""

    block: Any
    address: int
    shape: tuple[int, int, int]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.uint8]:
        pixels = np.empty(self.shape, np.uint8)
        with sharing_the_gpu():
            (self.block + (self.address - self.block.ptr)).copy_to_host(pixels.ctypes.data, pixels.nbytes)
        return pixels
