"""What a program prints once its GPU is lost, with a stand-in for CuPy that reports as Cython's destructors do."""

import subprocess
import sys

CUPY = """
import sys

class CUDARuntimeError(Exception):
    pass

def synchronize():
    raise CUDARuntimeError("cudaErrorIllegalAddress")

class Memory:
    def __init__(self, error):
        self.error = error

    def __del__(self):
        try:
            raise self.error
        except Exception:
            sys.excepthook(*sys.exc_info())
            raise
"""


def errors_printed(folder, code):
    (folder / "cupy.py").write_text(f"exec(compile({CUPY!r}, 'cupy/cuda/memory.pyx', 'exec'))")
    script = f"""
import pathlib
from onnx_classify.gpu.device import import_cupy
cupy = import_cupy(pathlib.Path.cwd())
{code}
"""
    return subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True).stderr


def test_buffers_that_can_no_longer_be_freed_print_nothing(tmp_path):
    assert errors_printed(tmp_path, "cupy.Memory(cupy.CUDARuntimeError('cudaErrorIllegalAddress'))") == ""


def test_another_error_in_a_destructor_and_a_fault_that_ends_the_program_are_still_printed(tmp_path):
    printed = errors_printed(tmp_path, "cupy.Memory(ValueError('no fault of the GPU')); cupy.synchronize()")
    assert printed.count("ValueError: no fault of the GPU") == 2
    assert printed.endswith("CUDARuntimeError: cudaErrorIllegalAddress\n")
