"""What an install would bring on each platform. These need a package index, but install nothing."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.version import Version

from .support import ROOT

pytestmark = pytest.mark.slow

LINUX, ARM, WINDOWS = "x86_64-manylinux_2_28", "aarch64-manylinux_2_34", "x86_64-pc-windows-msvc"
MAC, INTEL_MAC = "aarch64-apple-darwin", "x86_64-apple-darwin"
FIRST_FOR_CUDA_13 = Version("1.27")
PINNED = ["--constraint", "constraints.txt"]
# uv picks these packages' versions, but does not read what they require: through a mirror that can mean downloading
# gigabytes, and TensorRT's source package would go to NVIDIA's own index.
LARGE = ["nvidia-cublas", "nvidia-cuda-nvrtc", "nvidia-cufft", "nvidia-curand"]
NOT_OPENED = [
    *LARGE,
    *(f"{name}-cu12" for name in LARGE),
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "tensorrt-cu13-libs",
]


@pytest.fixture
def resolve(tmp_path):
    (tmp_path / "uv.toml").write_text("".join(f'[[dependency-metadata]]\nname = "{name}"\n' for name in NOT_OPENED))

    def resolve(platform, *options, macos="13.0", may_compile=True):
        command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--format", "pylock.toml"]
        command += ["--python", sys.executable, "--no-python-downloads"]
        command += ["--config-file", tmp_path / "uv.toml", "--python-platform", platform, *options]
        env = {**os.environ, "MACOSX_DEPLOYMENT_TARGET": macos}
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        if done.returncode:
            raise LookupError(done.stderr)
        # A lock lists only the wheels that fit the platform. A second look at the index might find other versions.
        packages = tomllib.loads(done.stdout)["packages"]
        assert may_compile or not [package["name"] for package in packages if "wheels" not in package]
        return {package["name"]: Version(package["version"]) for package in packages}

    return resolve


def runtime(packages):
    [name] = [name for name in packages if name.startswith("onnxruntime")]
    return name, packages[name]


@pytest.mark.parametrize("pins", [[], PINNED], ids=["newest", "pinned"])
@pytest.mark.parametrize(
    ("platform", "macos", "name", "at_least"),
    [
        (LINUX, "", "onnxruntime-gpu", "1.32"),
        (ARM, "", "onnxruntime-gpu", "1.32"),
        (WINDOWS, "", "onnxruntime-gpu", "1.32"),
        (MAC, "14.0", "onnxruntime", "1.32"),
        (MAC, "13.0", "onnxruntime", "1.23.2"),
        (INTEL_MAC, "13.0", "onnxruntime", "1.23.2"),
    ],
)
def test_a_plain_install_gets_one_runtime_and_compiles_nothing(resolve, platform, macos, name, at_least, pins):
    packages = resolve(platform, *pins, macos=macos, may_compile=False)
    assert runtime(packages)[0] == name
    assert runtime(packages)[1] >= Version(at_least)
    assert not [package for package in packages if package.startswith(("nvidia", "cupy", "tensorrt"))]


@pytest.mark.parametrize("pins", [[], PINNED], ids=["newest", "pinned"])
@pytest.mark.parametrize("platform", [LINUX, ARM, WINDOWS])
def test_the_cuda_extra_gets_cuda_13_throughout(resolve, platform, pins):
    packages = resolve(platform, "--extra", "cuda", "--only-binary", ":all:", *pins)
    assert runtime(packages)[0] == "onnxruntime-gpu"
    assert runtime(packages)[1] >= FIRST_FOR_CUDA_13
    assert packages["nvidia-cuda-runtime"].major == 13
    assert not [package for package in packages if package.endswith(("cu12", "cuda12x"))]


@pytest.mark.parametrize("pins", [[], PINNED], ids=["newest", "pinned"])
@pytest.mark.parametrize("platform", [LINUX, WINDOWS])
def test_the_cuda12_extra_gets_the_last_versions_for_pascal_and_volta(resolve, platform, pins):
    packages = resolve(platform, "--extra", "cuda12", "--only-binary", ":all:", *pins)
    assert runtime(packages)[0] == "onnxruntime-gpu"
    assert runtime(packages)[1].release[:2] == (1, 26)
    assert "sympy" in packages
    assert packages["nvidia-cudnn-cu12"].release[:2] == (9, 10)
    assert all(package.endswith(("cu12", "cuda12x")) for package in packages if package.startswith(("nvidia", "cupy")))


@pytest.mark.parametrize("platform", [LINUX, WINDOWS])
def test_the_tensorrt_extra_gets_the_series_that_the_runtime_links(resolve, platform):
    packages = resolve(platform, "--extra", "tensorrt", *PINNED)
    assert runtime(packages)[1] >= FIRST_FOR_CUDA_13
    assert Version("10.14.1") <= packages["tensorrt-cu13-libs"] < Version("11")


def test_on_arm_the_tensorrt_extra_is_the_cuda_extra(resolve):
    assert resolve(ARM, "--extra", "tensorrt", *PINNED) == resolve(ARM, "--extra", "cuda", *PINNED)


def test_the_two_cuda_extras_cannot_be_mixed(resolve):
    with pytest.raises(LookupError, match="onnxruntime-gpu"):
        resolve(LINUX, "--extra", "cuda", "--extra", "cuda12")
