"""Which plan works on a GPU rung: the fastest that passes its trial, remembered until anything changes."""

import importlib.util
import logging
from pathlib import Path

import onnxruntime
from pydantic import BaseModel, ValidationError

from ..errors import ConfigError, NotBuiltError, ProviderError, install_command
from ..gpu.driver import driver
from ..gpu.libraries import explain_missing, locate, required_libraries, runtime_cuda_major
from ..system.cache import cache_key, file_identity, read_note, write_note
from .check_process import Report, run_trial
from .ort import tensorrt
from .ort.session import is_out_of_memory
from .plan import Plan

logger = logging.getLogger(__name__)

_VERDICT_VERSION = 3
_FIRST_DRIVER = {12: 525, 13: 580}


class Verdict(BaseModel):
    half: bool
    tuned: bool
    notes: list[str]
    expected: list[list[float]] | None
    may_rewrite: bool = True

    def applied_to(self, plan: Plan) -> Plan:
        return _with_engine_dir(plan.but(half=self.half, tuned=self.tuned, may_rewrite=self.may_rewrite))


def check_installation(rung: str, device_id: int) -> None:
    """On a host with a GPU, raises the reason why a rung cannot work, where that shows without loading anything."""
    host, cuda = driver(), runtime_cuda_major()
    if not 0 <= device_id < len(host.gpus):
        raise ProviderError(f"device_id is {device_id}, but this host's GPUs are numbered 0 to {len(host.gpus) - 1}")
    if cuda and host.cuda_version and host.cuda_version[0] < cuda:
        raise ProviderError(
            f"ONNX Runtime {onnxruntime.__version__} needs CUDA {cuda}, but the driver stops at CUDA "
            f"{host.cuda_version[0]}; install driver {_FIRST_DRIVER.get(cuda, 'version')} or later, "
            "or move to CUDA 12, again after each install of onnx-classify: `pip uninstall cupy-cuda13x` and "
            "`pip install 'onnxruntime-gpu[cuda,cudnn]<1.27' cupy-cuda12x`"
        )
    # The rung's own libraries first, since its extra also brings the rest.
    for library in sorted(required_libraries(rung), key=lambda library: library.extra != rung):
        if locate(library) is None:
            raise ProviderError(explain_missing(library))


def choose_plan(plain: Plan, *, may_build: bool, may_tune: bool = True) -> tuple[Plan, Verdict]:
    precision = plain.settings.precision
    wants_half = plain.spec.precision == "fp32" and (precision == "fp16" if precision else plain.spec.converted)
    obstacle = _why_not_tuned(plain) if may_tune else None
    wanted = plain.but(half=wants_half, tuned=may_tune and not obstacle)
    note = plain.cache_dir / "proofs" / f"{fingerprint(wanted)}.json"
    verdict = _recall(note, wanted)
    if verdict is None:
        if plain.rung == "tensorrt" and not may_build:
            raise NotBuiltError(
                "its engine for this model is not built yet, and that takes minutes; `classify pull` builds it"
            )
        verdict = _search(wanted)
        # Memory that was short today may be free tomorrow.
        if not any(map(is_out_of_memory, verdict.notes)):
            write_note(note, verdict.model_dump())
    if obstacle:
        verdict.notes.append(f"it runs plainly on {plain.rung}: {obstacle}")
    return verdict.applied_to(plain), verdict


def fingerprint(plan: Plan) -> str:
    """Everything that decides whether a plan works, and what TensorRT builds for it."""
    host = driver()
    files = [locate(library) for library in required_libraries(plan.rung)]
    files += [Path(onnxruntime.__file__), *plan.settings.session.custom_op_libraries]
    if table := plan.options.get("trt_int8_calibration_table_name"):
        files.append(Path(table))
    return cache_key(
        _VERDICT_VERSION,
        plan.spec.model_dump(include={"content_hash", "recipe", "image_input", "output", "activation"}),
        plan.settings.model_dump(include={"inputs", "provider_options", "session"}),
        (plan.rung, plan.half, plan.tuned, plan.max_batch_size if plan.rung == "tensorrt" else None),
        (host.version, host.cuda_version, host.gpus[plan.device_id], onnxruntime.__version__),
        [file and file_identity(file) for file in files],
    )


def _why_not_tuned(plan: Plan) -> str | None:
    if importlib.util.find_spec("cupy") is None:
        return f"the tuned path needs CuPy; run {install_command('cuda')}"
    if plan.spec.recipe.channels == "gray":
        return "the tuned path takes colour input only"
    return None


def _with_engine_dir(plan: Plan) -> Plan:
    return plan.but(engine_dir=plan.cache_dir / "tensorrt" / fingerprint(plan)) if plan.rung == "tensorrt" else plan


def _recall(note: Path, wanted: Plan) -> Verdict | None:
    try:
        verdict = Verdict.model_validate(read_note(note))
    except ValidationError:
        return None
    engine_dir = verdict.applied_to(wanted).engine_dir
    return verdict if engine_dir is None or tensorrt.is_whole(engine_dir) else None


def _search(plan: Plan) -> Verdict:
    notes: list[str] = []
    while True:
        report = _attempt(plan)
        if report.outcome == "passed":
            return Verdict(half=plan.half, tuned=plan.tuned, notes=notes, expected=report.expected)
        if report.outcome == "bad_config":
            raise ConfigError(report.reason)
        if plan.is_rewritten and (unchanged := _attempt(plan.but(may_rewrite=False))).outcome == "passed":
            notes.append(f"its graph is left as it is, since a quicker form failed: {report.reason}")
            return Verdict(half=True, tuned=True, notes=notes, expected=unchanged.expected, may_rewrite=False)
        if plan.half and (report.outcome == "wrong_answers" or not plan.tuned):
            notes.append(f"it stays in fp32, since fp16 failed: {report.reason}")
            plan = plan.but(half=False)
        elif plan.tuned:
            notes.append(f"it runs plainly on {plan.rung}, since the tuned path failed: {report.reason}")
            plan = plan.but(tuned=False)
        else:
            raise ProviderError(tensorrt.with_remedy(report.reason))


def _attempt(plan: Plan) -> Report:
    if plan.rung == "tensorrt":
        return tensorrt.build(_with_engine_dir(plan), run_trial)
    logger.info("checking %s on %s, which is needed only once", plan.spec.name, plan.rung)
    return run_trial(plan)
