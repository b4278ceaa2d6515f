"""What `classify doctor` finds: the installation, and a real inference on each rung."""

import tempfile
from pathlib import Path

from msgspec import to_builtins

from ..config.settings import ModelSettings, Settings
from ..errors import ClassifyError, ConfigError, ModelError, NoProviderError, install_command
from ..gpu.libraries import loaded_libraries
from .installation import Findings, describe_installation, stray_runtime

_SHOWN = ("provider", "precision", "tuned", "decoder", "notes", "passed_over", "gains")


def diagnose(settings: Settings) -> Findings:
    findings: Findings = {**describe_installation(), "loaded": [], "providers": {}, "in_use": None, "advice": []}
    if findings["runtime"]:
        with tempfile.TemporaryDirectory() as scratch:
            _try_the_ladder(findings, settings, Path(scratch))
        findings["problems"] += stray_runtime(findings["loaded"])
        findings["advice"] = _advice_on_openvino(findings, settings.models[0])
    return findings


def _advice_on_openvino(findings: Findings, model: ModelSettings) -> list[str]:
    """Suggest the extra where the CPU runs an fp32 model, and could do so in bf16."""
    from ..backends.cpu import openvino_library

    in_use = findings["in_use"] or {}
    if (in_use.get("provider"), in_use.get("precision")) != ("cpu", "fp32") or model.precision not in (None, "bf16"):
        return []
    if not openvino_library.processor_lists_bf16():
        return []
    if openvino_library.is_installed():
        return [f"bf16 is not used: {reason}"] if (reason := openvino_library.why_no_bf16()) else []
    return [
        f"this processor has bf16, in which most models run at least twice as fast; run {install_command('openvino')}"
    ]


def _try_the_ladder(findings: Findings, settings: Settings, scratch: Path) -> None:
    from ..backends.rungs import check_providers
    from ..backends.verification.check_process import libraries_checked
    from ..classifier import Classifier

    given = settings.models[0]
    check_providers(given)
    shared = {key: getattr(given, key) for key in ("providers", "provider_options", "session", "decoder")}
    tiny = ModelSettings(model=str(_write_tiny_model(scratch)), recipe={"filter": "bilinear"}, **shared)
    trial = settings.model_copy(update={"cache_dir": scratch})
    failed: dict[str, str] = {}

    def describe(classifier: Classifier, name: str | None) -> Findings:
        with classifier:
            status = classifier.engine.status()
        return {"model": name, **{key: to_builtins(getattr(status, key)) for key in _SHOWN}}

    for rung in given.providers:
        try:
            working = describe(Classifier.from_settings(trial.with_model(tiny, providers=(rung,)), retries=True), None)
            findings["in_use"] = findings["in_use"] or working
        except NoProviderError as error:
            failed |= error.passed_over
        except (ConfigError, ModelError) as error:
            failed[rung] = error.message
        findings["providers"][rung] = {"works": rung not in failed, "reason": failed.get(rung)}
    findings["loaded"] = sorted({*loaded_libraries(), *libraries_checked})
    if findings["in_use"] and "model" in given.model_fields_set:
        try:
            classifier = Classifier.from_settings(settings, leave_out=failed)
            findings["in_use"] = describe(classifier, classifier.spec.name)
        except ClassifyError as error:
            # The rest of the findings matter most when the model does not load.
            findings["in_use"] = None
            findings["problems"].append(error.message)


def _write_tiny_model(folder: Path) -> Path:
    """Write a model with a convolution, because a missing cuDNN shows only at the first one."""
    import numpy as np
    from onnx import TensorProto

    from ..models.convert.builder import Graph

    graph, weights = Graph(), np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(np.float32)
    graph.add_output(graph.node("GlobalAveragePool", graph.node("Conv", "input", weights)), "logits", [2, 8, 1, 1])
    graph.write(path := folder / "test-model.onnx", TensorProto.FLOAT, [2, 3, 64, 64])
    return path
