"""A host whose GPU installation is broken, made of stand-in libraries that the real loader finds."""

import json
import shutil
import subprocess
import sys

import onnxruntime
import pytest

from onnx_classify.gpu import driver
from onnx_classify.gpu.libraries import file_name, installation

from ..support import SAMPLE, as_flags, run_classify

pytestmark = pytest.mark.skipif(
    sys.platform != "linux"
    or not shutil.which("cc")
    or "CUDAExecutionProvider" not in onnxruntime.get_available_providers()
    or any(name.startswith(("nvidia_cudnn", "nvidia_cublas")) for name in installation())
    or bool(driver.driver().gpus),
    reason="needs Linux, a C compiler and onnxruntime-gpu, with neither a GPU nor NVIDIA's wheels",
)

CUDA = ["cudart", "cublasLt", "cublas", "curand", "cudnn"]
TENSORRT = ["nvinfer", "nvinfer_plugin", "nvonnxparser"]
DRIVER = """
#include <string.h>
int cuDriverGetVersion(int *v) { *v = VERSION; return 0; }
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *n) { *n = 1; return 0; }
int cuDeviceGet(int *d, int n) { *d = n; return 0; }
int cuDeviceGetName(char *name, int n, int d) { strcpy(name, "Stand-in"); return 0; }
int cuDeviceGetAttribute(int *v, int a, int d) { *v = a == 75 ? MAJOR : 0; return 0; }
int cuDeviceTotalMem_v2(size_t *n, int d) { *n = 1 << 30; return 0; }
"""
ABORTS = """
#include <stdio.h>
#include <stdlib.h>
__attribute__((constructor)) static void die(void) {
    puts("a banner");
    fputs("cuDNN is mismatched\\n", stderr);
    abort();
}
"""


@pytest.fixture
def host(tmp_path, colour_model):
    class Host:
        def install(self, name, source=""):
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name], input=source.encode(), check=True
            )

        def install_driver(self, version=13000, major=8):
            self.install("libcuda.so.1", DRIVER.replace("VERSION", str(version)).replace("MAJOR", str(major)))

        def install_rung(self, rung, tensorrt=101401):
            self.install_driver()
            for stem in CUDA + TENSORRT * (rung == "tensorrt"):
                self.install(file_name(stem), f"int getInferLibVersion() {{ return {tensorrt}; }}")

        def run(self, *arguments, **env):
            return run_classify(
                *arguments, env={"LD_LIBRARY_PATH": str(tmp_path), "CLASSIFY_CACHE_DIR": str(tmp_path / "cache"), **env}
            )

        def classify(self, *arguments, **env):
            return self.run(*as_flags(colour_model), "--recipe", "basic", "--json", SAMPLE, *arguments, **env)

        def reason(self, rung):
            return json.loads(self.run("doctor", "--json", "--providers", rung).stdout)["providers"][rung]["reason"]

    return Host()


def test_a_host_without_a_gpu_gets_no_noise(host):
    run = host.classify()
    assert (run.returncode, json.loads(run.stdout)["provider"], run.stderr) == (0, "cpu", "")


def test_a_gpu_that_was_hidden_on_purpose_gets_no_noise(host):
    host.install_driver()
    assert host.classify(CUDA_VISIBLE_DEVICES="").stderr == ""


def test_an_unused_gpu_gets_one_warning_with_the_remedy(host):
    host.install_driver()
    run = host.classify()
    [warning] = run.stderr.splitlines()
    assert json.loads(run.stdout)["provider"] == "cpu"
    assert warning.startswith("warning: the GPU is not used")
    assert "pip install '.[cuda]'" in warning


def test_cuda_alone_never_lands_on_the_cpu(host):
    host.install_driver()
    run = host.classify("--providers", "cuda")
    assert (run.returncode, run.stdout) == (2, "")


def test_a_library_that_aborts_takes_only_the_child_down(host):
    host.install_rung("cuda")
    host.install("libcudnn.so.9", ABORTS)
    run = host.classify()
    assert json.loads(run.stdout)["provider"] == "cpu"
    assert "crashed the process (SIGABRT)" in run.stderr
    assert "cuDNN is mismatched" in run.stderr


def test_a_provider_that_cannot_start_is_not_mistaken_for_a_cpu_session(host):
    host.install_rung("cuda")
    assert "libonnxruntime_providers_cuda.so" in host.reason("cuda")


def test_doctor_explains_an_old_driver(host):
    host.install_driver(12040)
    assert "install driver 580 or later" in host.reason("cuda")
    assert "pip install '.[cuda12]'" in host.classify().stderr


def test_a_card_that_cuda_13_dropped_gets_the_command_that_makes_it_work(host):
    host.install_rung("cuda")
    host.install_driver(major=7)
    [warning] = host.classify().stderr.splitlines()
    for text in (warning, host.reason("cuda")):
        assert "CUDA 13 no longer supports the Stand-in (compute capability 7.0)" in text
        assert "pip install '.[cuda12]'" in text


def test_a_driver_that_is_mounted_off_the_library_path_is_pointed_out(host, tmp_path, monkeypatch):
    host.install_driver()
    monkeypatch.setattr(driver, "_MOUNTED_DRIVER", tmp_path)
    found = driver.driver.__wrapped__()
    assert (found.gpu_unreachable, f"export LD_LIBRARY_PATH={tmp_path}:" in found.problem) == (True, True)


def test_doctor_explains_a_tensorrt_that_is_too_old(host):
    host.install_rung("tensorrt", tensorrt=101303)
    assert "TensorRT 10.13.3 is too old, since 10.14.1 is needed; run `pip install" in host.reason("tensorrt")


def test_doctor_explains_the_wrong_tensorrt(host):
    host.install_rung("cuda")
    host.install("libnvinfer.so.11")
    reason = host.reason("tensorrt")
    assert "libnvinfer.so.10 is needed, but only" in reason
    assert "libnvinfer.so.11" in reason


def test_a_few_photos_never_wait_for_a_tensorrt_build_but_pull_starts_it(host, colour_model, tmp_path):
    host.install_rung("tensorrt")
    assert "not built yet" in host.classify("--providers", "tensorrt").stderr
    pull = host.run("pull", *as_flags(colour_model), "--providers", "tensorrt,cpu")
    assert (pull.returncode, pull.stdout) == (0, f"{colour_model['model']}\n")
    assert "building the tensorrt engine" in pull.stderr
    assert [path for path in (tmp_path / "cache" / "tensorrt").iterdir() if path.is_dir()] == []
    later = host.classify()
    assert (json.loads(later.stdout)["provider"], "building" in later.stderr) == ("cpu", False)
