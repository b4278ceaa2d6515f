"""What `classify doctor` finds: the installation, and a real inference on each rung."""

import importlib.metadata
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..config.settings import ModelSettings, Settings
from ..errors import ClassifyError, ConfigError, ModelError, NoProviderError
from ..gpu import libraries
from ..gpu.driver import driver
from ..system.host import available_cpus
from ..version import VERSION

Findings = dict[str, Any]

_RUNTIME_PREFIX = "onnxruntime"
_NOT_RUNTIMES = ("onnxruntime-ep-", "onnxruntime-extensions", "onnxruntime-genai", "onnxruntime-tools")
_OPENCV_PREFIX = "opencv-"
_PRODUCTS = {
    "CUDA": "cudart",
    "cuBLASLt": "cublasLt",
    "cuBLAS": "cublas",
    "cuRAND": "curand",
    "cuDNN": "cudnn",
    "TensorRT": "nvinfer",
    "TensorRT's plugins": "nvinfer_plugin",
    "TensorRT's ONNX parser": "nvonnxparser",
    "nvJPEG": "nvjpeg",
}


def diagnose(settings: Settings) -> Findings:
    packages = {(found.name or "").lower().replace("_", "-"): found for found in importlib.metadata.distributions()}
    host = driver()
    findings: Findings = {
        "version": VERSION,
        "python": f"{platform.python_version()} ({sys.executable})",
        "platform": platform.platform(),
        "cpus": available_cpus(),
        "runtime": None,
        "driver": host.cuda_version and {"version": host.version, "cuda": "{}.{}".format(*host.cuda_version)},
        "gpus": [gpu._asdict() for gpu in host.gpus],
        "libraries": {},
        "loaded": [],
        "providers": {},
        "in_use": None,
        "problems": _package_problems(packages),
    }
    try:
        import cv2
        import onnxruntime

        findings["opencv"] = cv2.__version__
        findings["runtime"] = {
            "version": onnxruntime.__version__,
            "path": str(Path(onnxruntime.__file__).parent),
            "cuda": libraries.runtime_cuda_major(),
            "providers": onnxruntime.get_available_providers(),
        }
    except (ImportError, AttributeError, OSError) as error:
        findings["problems"].append(f"a library does not load ({error}); uninstall it, and install onnx-classify again")
        findings["problems"] += _stray_runtime()
        return findings
    for product, stem in _PRODUCTS.items():
        try:
            path = libraries.find(stem)
            findings["libraries"][product] = {"path": str(path), "version": _version(path, packages)}
        except ClassifyError:
            findings["libraries"][product] = None
    with tempfile.TemporaryDirectory() as scratch:
        _try_the_ladder(findings, settings, Path(scratch))
    findings["problems"] += _stray_runtime(findings["loaded"])
    return findings


def _try_the_ladder(findings: Findings, settings: Settings, scratch: Path) -> None:
    from ..backends.check_process import libraries_checked
    from ..backends.registry import check_providers
    from ..classifier import Classifier

    given = settings.models[0]
    check_providers(given)
    shared = {key: getattr(given, key) for key in ("providers", "provider_options", "session", "decoder")}
    tiny = ModelSettings(model=str(_write_tiny_model(scratch)), recipe={"filter": "bilinear"}, **shared)
    trial = settings.model_copy(update={"cache_dir": scratch})
    failed: dict[str, str] = {}
    for rung in given.providers:
        try:
            Classifier.from_settings(trial.with_model(tiny, providers=(rung,)), "serve").close()
        except NoProviderError as error:
            failed |= error.passed_over
        except (ConfigError, ModelError) as error:
            failed[rung] = error.message
        findings["providers"][rung] = {"works": rung not in failed, "reason": failed.get(rung)}
    findings["loaded"] = sorted({*libraries.loaded_libraries(), *libraries_checked})
    if len(failed) == len(findings["providers"]):
        return
    named = "model" in given.model_fields_set
    try:
        with Classifier.from_settings(settings if named else trial.with_model(tiny), leave_out=failed) as classifier:
            status = classifier.engine.status()
    except ClassifyError as error:
        # The rest of the findings matter most when the model does not load.
        findings["problems"].append(error.message)
        return
    findings["in_use"] = {
        "model": classifier.spec.name if named else None,
        **{key: getattr(status, key) for key in ("provider", "precision", "tuned", "decoder", "notes")},
    }


def _write_tiny_model(folder: Path) -> Path:
    """It has a convolution, because a missing cuDNN shows only at the first one."""
    import numpy as np
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    weights = np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["input", "weights"], ["features"]),
            helper.make_node("GlobalAveragePool", ["features"], ["logits"]),
        ],
        "doctor",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, [2, 3, 64, 64])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [2, 8, 1, 1])],
        [numpy_helper.from_array(weights, "weights")],
    )
    path = folder / "test-model.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def _package_problems(packages: dict[str, importlib.metadata.Distribution]) -> list[str]:
    problems = []
    for prefix, remedy in ((_RUNTIME_PREFIX, "the one that you want"), (_OPENCV_PREFIX, "opencv-python-headless")):
        names = sorted(name for name in packages if name.startswith(prefix) and not name.startswith(_NOT_RUNTIMES))
        if len(names) > 1:
            problems.append(
                f"{' and '.join(names)} overwrite each other; "
                f"run `pip uninstall {' '.join(names)}`, then install only {remedy}"
            )
    return problems


def _stray_runtime(loaded: list[str] | None = None) -> list[str]:
    """Windows ships an old onnxruntime.dll, and finds it before a program's own."""
    stray = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "onnxruntime.dll")
    if sys.platform != "win32" or not stray.exists() or (loaded is not None and stray not in map(Path, loaded)):
        return []
    return [
        f"Windows loads its own old {stray}; copy the onnxruntime.dll of the onnxruntime package next to python.exe"
    ]


def _version(path: Path, packages: dict[str, importlib.metadata.Distribution]) -> str:
    """From the wheel that owns the file, or else from the name of the file behind the link."""
    for name, package in packages.items():
        owned = (package.locate_file(file) for file in package.files or () if file.name == path.name)
        if name.startswith(("nvidia", "tensorrt")) and path in owned:
            return package.version
    return path.resolve().name.partition(".so.")[2] or path.stem.rpartition("_")[2]
