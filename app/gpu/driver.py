"""Asks NVIDIA's driver about this host. Nothing here makes a CUDA context."""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

_NO_DEVICE = 100
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76
# Google Kubernetes Engine puts the driver here.
_MOUNTED_DRIVER = Path("/usr/local/nvidia/lib64")


class Gpu(NamedTuple):
    name: str
    compute_capability: str
    memory_bytes: int


class Driver(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    cuda_version: tuple[int, int] | None = None
    """This is the newest CUDA that the driver can run."""
    version: str | None = None
    problem: str | None = None
    """This says why `gpus` is empty."""
    gpu_unreachable: bool = False
    """The machine has a GPU that cannot be used, although the user has not hidden it."""


@functools.cache
def driver() -> Driver:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Driver(problem="CUDA_VISIBLE_DEVICES hides every GPU")
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        if (_MOUNTED_DRIVER / "libcuda.so.1").exists():
            # Loading it by its path would not do: it opens its other parts by name.
            command = f"export LD_LIBRARY_PATH={_MOUNTED_DRIVER}:$LD_LIBRARY_PATH"
            return Driver(
                problem=f"the NVIDIA driver is not on the library path; run `{command}`", gpu_unreachable=True
            )
        if _gpu_on_the_bus():
            problem = "an NVIDIA GPU is here, but not its driver; install it, or start the container with --gpus all"
            return Driver(problem=problem, gpu_unreachable=True)
        return Driver(problem="this host has no NVIDIA GPU")
    number = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(number))
    found = Driver(cuda_version=(number.value // 1000, number.value % 1000 // 10), version=_kernel_module_version())
    if status := cuda.cuInit(0):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        remedy = "check CUDA_VISIBLE_DEVICES" if status == _NO_DEVICE else "reinstall the driver and reboot"
        problem = f"the NVIDIA driver finds no usable GPU ({(name.value or b'').decode() or status}); {remedy}"
        return found._replace(problem=problem, gpu_unreachable=_gpu_on_the_bus())
    cuda.cuDeviceGetCount(ctypes.byref(number))
    gpus = tuple(_describe(cuda, ordinal) for ordinal in range(number.value))
    return found._replace(gpus=gpus, problem=None if gpus else "this host has no NVIDIA GPU")


def _describe(cuda: ctypes.CDLL, ordinal: int) -> Gpu:
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_MINOR, device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    return Gpu(name.value.decode(), f"{major.value}.{minor.value}", memory.value)


def _kernel_module_version() -> str | None:
    found = re.search(r"\s(\d{3,}\.[\d.]+)\s", _read(Path("/proc/driver/nvidia/version")))
    return found[1] if found else None


def _gpu_on_the_bus() -> bool:
    return any(
        _read(device / "vendor").startswith("0x10de") and _read(device / "class").startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
