"""Finding NVIDIA's libraries without loading them, and then loading exactly those."""

import ctypes
import functools
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ..errors import ProviderError, install_command

_WINDOWS = sys.platform == "win32"
_WHEEL_FOLDERS = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "tensorrt_libs")
_OURS = re.compile(r"onnxruntime|cuda|cublas|curand|cudnn|nvinfer|nvonnxparser|nvrtc|nvjpeg|openvino", re.IGNORECASE)


class Library(NamedTuple):
    product: str
    stem: str
    major: int
    extra: str

    @property
    def file_name(self) -> str:
        return self.named(str(self.major))

    def named(self, version: str) -> str:
        if not _WINDOWS:
            return f"lib{self.stem}.so.{version}"
        return f"{self.stem}_{version}.dll" if self.extra == "tensorrt" else f"{self.stem}64_{version}.dll"


def runtime_cuda_major() -> int | None:
    """The CUDA that the installed ONNX Runtime was built for, if it says."""
    try:
        version = importlib.import_module("onnxruntime.capi.build_and_package_info").cuda_version
        return int(version.split(".")[0])
    except (ImportError, AttributeError, ValueError):
        return None


def required_libraries(rung: str) -> list[Library]:
    """In the order of loading. Empty for a build whose needs we do not know, such as Jetson's."""
    cuda = runtime_cuda_major()
    if cuda is None or cuda < 12:
        return []
    libraries = [
        Library("CUDA", "cudart", cuda, "cuda"),
        Library("cuBLASLt", "cublasLt", cuda, "cuda"),
        Library("cuBLAS", "cublas", cuda, "cuda"),
        Library("cuRAND", "curand", 10, "cuda"),
        Library("cuDNN", "cudnn", 9, "cuda"),
    ]
    if rung == "tensorrt":
        libraries += [
            Library("TensorRT", "nvinfer", 10, "tensorrt"),
            Library("TensorRT's plugins", "nvinfer_plugin", 10, "tensorrt"),
            Library("TensorRT's ONNX parser", "nvonnxparser", 10, "tensorrt"),
        ]
    return libraries


def nvjpeg_library() -> Library:
    return Library("nvJPEG", "nvjpeg", runtime_cuda_major() or 13, "cuda")


def locate(library: Library) -> Path | None:
    return next(iter(_matches(library.file_name)), None)


def explain_missing(library: Library) -> str:
    remedy = f"run {install_command(library.extra)}"
    if runtime_cuda_major() == 12:
        remedy = f"install {library.product} {library.major} for CUDA 12, or run `pip install -U onnxruntime-gpu`"
    if others := _matches(library.named("*")):
        return (
            f"{library.file_name} ({library.product} {library.major}) is needed, but only {others[0]} is here; {remedy}"
        )
    return f"{library.file_name} ({library.product} {library.major}) is missing; {remedy}"


@functools.cache
def load(library: Library) -> ctypes.CDLL:
    path = locate(library)
    if path is None:
        raise ProviderError(explain_missing(library))
    if _WINDOWS and str(path.parent) not in os.environ["PATH"]:
        # cuDNN and TensorRT open their other parts by name.
        os.environ["PATH"] = f"{path.parent}{os.pathsep}{os.environ['PATH']}"
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ProviderError(f"cannot load {path}: {error}; run {install_command(library.extra)}") from None


def load_for(rung: str) -> None:
    """Once loaded, they satisfy the provider's own references, which know nothing of wheels' folders."""
    for library in required_libraries(rung):
        load(library)
    # cuDNN compiles fused kernels with it, and finds it only if it is loaded.
    compiler = Library("NVRTC", "nvrtc", runtime_cuda_major() or 13, "cuda")
    if locate(compiler):
        load(compiler)


def loaded_libraries() -> list[str]:
    """The paths of the runtime's and NVIDIA's libraries in this process."""
    if sys.platform == "win32":
        names = ["onnxruntime.dll", "onnxruntime_providers_cuda.dll", "nvcuda.dll"]
        paths = [_windows_module_path(name) for name in names + [x.file_name for x in required_libraries("tensorrt")]]
    else:
        maps = Path("/proc/self/maps")
        paths = re.findall(r"/.*\.so[.\d]*$", maps.read_text(errors="replace"), re.MULTILINE) if maps.exists() else []
    return sorted(
        {path for path in paths if _OURS.search(Path(path).name) and (".cpython" not in path or "onnxruntime" in path)}
    )


def _windows_module_path(name: str) -> str:
    path = ctypes.create_unicode_buffer(1024)
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.GetModuleHandleW.restype = ctypes.c_void_p
        if handle := kernel.GetModuleHandleW(name):
            kernel.GetModuleFileNameW(ctypes.c_void_p(handle), path, len(path))
    return path.value


@functools.cache
def _matches(pattern: str) -> list[Path]:
    """Wheels come first, since the extras pin the right versions; then wherever the system's loader would look."""
    for folders in (_wheel_folders, _system_folders):
        found = [path for folder in folders() for path in sorted(folder.glob(pattern)) if path.exists()]
        if found:
            return found
    return []


@functools.cache
def _wheel_folders() -> list[Path]:
    return [folder for entry in sys.path if entry for pattern in _WHEEL_FOLDERS for folder in Path(entry).glob(pattern)]


@functools.cache
def _system_folders() -> list[Path]:
    folders = os.environ.get("PATH" if _WINDOWS else "LD_LIBRARY_PATH", "").split(os.pathsep)
    folders.append(os.path.join(sys.prefix, "lib"))  # conda
    if os.path.exists("/sbin/ldconfig"):
        listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, errors="replace").stdout
        folders += re.findall(r"=> (/.*)/[^/\n]+$", listing, re.MULTILINE)
    return [Path(folder) for folder in dict.fromkeys(folders) if folder]
