import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from onnx_classify.core.recipe import Recipe
from onnx_classify.gpu.device import kernel_source
from onnx_classify.gpu.jpeg.kernels import Kernels, ProgressiveKernels, source
from onnx_classify.gpu.pixel_uploads import unfilter_source
from onnx_classify.gpu.ranking import MOST_CLASSES, rank_source
from onnx_classify.gpu.resizing import FILTER_REACH, fit_source

from ..emulation import SANITIZE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("capability", ["75", "86", "89", "90", "120"])
def test_the_kernels_compile_for_each_generation_of_gpu(capability):
    try:
        nvrtc = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except DynamicLibNotFoundError:
        pytest.skip("needs NVRTC: pip install nvidia-cuda-nvrtc")
    options = (ctypes.c_char_p * 2)(f"--gpu-architecture=sm_{capability}".encode(), b"--std=c++17")
    recipes = [Recipe(size=224, filter=name) for name in FILTER_REACH]
    recipes += [Recipe(size=28, filter=name, channels="gray") for name in ("bilinear", "cv2_area")]
    decoding = [source(Kernels), source(ProgressiveKernels), unfilter_source(), kernel_source("planes", {})]
    decoding += [rank_source(1, "none"), rank_source(1000, "sigmoid"), rank_source(MOST_CLASSES, "softmax")]
    for code in (*decoding, *map(fit_source, recipes)):
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None) == 0
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        assert (status, log.value.decode()) == (0, "")
        assert size.value > 0


@pytest.mark.timeout(1200)
def test_no_file_makes_the_kernels_leave_their_memory_or_overflow():
    """The decoder's tests, with thousands of mutations, under AddressSanitizer and UndefinedBehaviorSanitizer."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ on Linux")
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {SANITIZE: "1", "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    files = [
        *map(Path(__file__).with_name, ("test_decoder.py", "test_progressive.py")),
        *(Path(__file__).parents[1] / name for name in ("test_fitting.py", "test_ranking.py")),
    ]
    tests = [*files, "-m", "not gpu", "-k", "not shared", "--timeout=1000"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", *tests], env=os.environ | settings, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
