"""Which plan works on a back end: the fastest that passes its check, remembered until anything changes."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..errors import ConfigError, ProviderError, SetAsideError
from ..system.cache import cache_key, file_identity, read_note, write_note
from . import builds
from .base import Backend
from .check_process import Report, check_in_child
from .plan import Plan

logger = logging.getLogger(__name__)

_VERDICT_VERSION = 5
_LONG_BUILD_SECONDS = 60


class Verdict(BaseModel):
    changes: dict[str, Any] = {}
    """How the plan that passed differs from the one that was wanted."""
    notes: list[str] = []
    warnings: list[str] = []
    """Notes that cost much speed."""
    failure: str | None = None
    """Why no plan passed."""
    expected: dict[str, list[list[float]]] = {}
    libraries: dict[str, tuple[str, int, int] | None] = {}
    """The identity of each file that the check loaded."""
    interrupted: bool = False


def choose_plan(
    backend: Backend, plan: Plan, *, may_build: bool, may_tune: bool = True, retry: bool = False
) -> tuple[Plan, Verdict]:
    """`retry` tries again whatever is remembered as having failed."""
    precision, slow = plan.settings.precision, backend.traits.builds_slowly
    wants_half = plan.spec.precision == "fp32" and (precision == "fp16" if precision else plan.spec.converted)
    may_tune &= backend.traits.takes_device_pictures
    obstacle = backend.why_not_tuned(plan) if may_tune else None
    wanted = plan.but(half=wants_half, tuned=may_tune and not obstacle)
    note = plan.cache_dir / "proofs" / f"{plan_key(backend, wanted)}.json"
    verdict = _recall(note, backend, wanted)
    if verdict is None or (retry and (verdict.failure or verdict.warnings or verdict.notes)):
        if slow and not may_build:
            raise SetAsideError(
                "its engine for this model is not built yet, and that takes minutes; `classify pull` builds it"
            )
        if verdict and (verdict.failure or verdict.warnings):
            shutil.rmtree(_timings(backend, plan), ignore_errors=True)  # in case they were the cause
        start = time.monotonic()
        verdict = _search(backend, wanted)
        # What may pass tomorrow is tried again tomorrow, unless every start would then wait for minutes.
        took_long = slow and time.monotonic() - start > _LONG_BUILD_SECONDS
        if took_long or not (verdict.interrupted or (verdict.failure and not slow)):
            write_note(note, verdict.model_dump())
    if verdict.failure:
        raise ProviderError(verdict.failure + "; `classify pull` tries again" * slow)
    if obstacle:
        verdict.notes.append(f"it runs on {plan.rung} without the tuned path: {obstacle}")
    return _placed(backend, wanted.but(**verdict.changes)), verdict


def plan_key(backend: Backend, plan: Plan) -> str:
    """Everything that decides whether a plan works, and what is built for it."""
    # ONNX Runtime names an engine after the model's file.
    built_for = backend.traits.builds_slowly and (plan.max_batch_size, plan.spec.path.name)
    return cache_key(
        _VERDICT_VERSION,
        plan.spec.model_dump(include={"content_hash", "recipe", "image_input", "extra_outputs"}),
        [head.model_dump(include={"output", "activation"}) for head in plan.spec.heads],
        plan.settings.model_dump(include={"inputs", "provider_options", "session"}, exclude={"session": {"log_level"}}),
        [file_identity(library) for library in plan.settings.session.custom_op_libraries],
        (plan.rung, plan.half, plan.tuned, plan.form, backend.forms(plan), built_for),
        backend.fingerprint(plan),
    )


def _placed(backend: Backend, plan: Plan) -> Plan:
    if not backend.traits.builds_slowly:
        return plan
    return plan.but(build_dir=plan.cache_dir / plan.rung / plan_key(backend, plan))


def _timings(backend: Backend, plan: Plan) -> Path:
    return plan.cache_dir / plan.rung / f"timings-{cache_key(backend.fingerprint(plan))}"


def _recall(note: Path, backend: Backend, wanted: Plan) -> Verdict | None:
    try:
        verdict = Verdict.model_validate(read_note(note))
    except ValidationError:
        return None
    if any(file_identity(Path(path)) != identity for path, identity in verdict.libraries.items()):
        return None
    folder = _placed(backend, wanted.but(**verdict.changes)).build_dir
    return verdict if verdict.failure or folder is None or builds.is_whole(folder) else None


def _search(backend: Backend, plan: Plan) -> Verdict:
    """Give up one speed-up after another: the faster forms of the graph, then fp16 or the tuned path."""
    verdict, may_tune = Verdict(), plan.tuned
    while True:
        failed_forms: list[str] = []
        for form in backend.forms(plan):
            report = _attempt(backend, plan.but(form=form))
            verdict.interrupted |= report.outcome == "interrupted"
            verdict.libraries |= {path: file_identity(Path(path)) for path in report.libraries}
            if report.outcome == "bad_config":
                raise ConfigError(report.reason)
            if report.outcome == "passed":
                verdict.notes += failed_forms
                verdict.changes = {"half": plan.half, "tuned": plan.tuned, "form": form}
                verdict.expected = report.expected
                return verdict
            failed_forms.append(f"its {form} form is not used, since it failed: {report.reason}")
        reason = backend.with_remedy(report.reason)
        if plan.half and (report.outcome == "wrong_answers" or not plan.tuned):
            verdict.notes.append(f"it stays in fp32, since fp16 failed: {reason}")
            # Whatever kept it from the tuned path may have been fp16 too.
            plan, verdict.warnings = plan.but(half=False, tuned=may_tune), []
        elif plan.tuned:
            verdict.warnings.append(
                f"it runs on {plan.rung} without the tuned path, and so more slowly (`classify pull` tries again). "
                f"The cause: {reason}"
            )
            plan = plan.but(tuned=False)
        else:
            verdict.failure = reason
            return verdict


def _attempt(backend: Backend, plan: Plan) -> Report:
    plan = _placed(backend, plan)
    if plan.build_dir:
        return builds.build(plan, plan.build_dir, _timings(backend, plan))
    logger.info("checking %s on %s, which is needed only once", plan.spec.name, plan.rung)
    return check_in_child(plan)
