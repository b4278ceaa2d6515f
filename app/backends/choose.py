"""Which plan works on a back end: the fastest that passes its check, remembered until anything changes."""

import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..errors import ConfigError, NotBuiltError, ProviderError
from ..system.cache import cache_key, file_identity, read_note, write_note
from . import builds
from .base import Backend
from .check_process import Report, check_in_child
from .plan import Plan

logger = logging.getLogger(__name__)

_VERDICT_VERSION = 4


class Verdict(BaseModel):
    changes: dict[str, Any] = {}
    """How the plan that passed differs from the one that was wanted."""
    notes: list[str] = []
    expected: dict[str, list[list[float]]] = {}
    libraries: dict[str, tuple[str, int, int] | None] = {}
    """The identity of each file that the check loaded."""
    interrupted: bool = False


def choose_plan(backend: Backend, plan: Plan, *, may_build: bool, may_tune: bool = True) -> tuple[Plan, Verdict]:
    precision = plan.settings.precision
    wants_half = plan.spec.precision == "fp32" and (precision == "fp16" if precision else plan.spec.converted)
    may_tune &= backend.traits.takes_device_pictures
    obstacle = backend.why_not_tuned(plan) if may_tune else None
    wanted = plan.but(half=wants_half, tuned=may_tune and not obstacle)
    note = plan.cache_dir / "proofs" / f"{_key(backend, wanted)}.json"
    verdict = _recall(note, backend, wanted)
    if verdict is None:
        if backend.traits.builds_slowly and not may_build:
            raise NotBuiltError(
                "its engine for this model is not built yet, and that takes minutes; `classify pull` builds it"
            )
        verdict = _search(backend, wanted)
        if not verdict.interrupted:
            write_note(note, verdict.model_dump())
    if obstacle:
        verdict.notes.append(f"it runs on {plan.rung} without the tuned path: {obstacle}")
    return _placed(backend, wanted.but(**verdict.changes)), verdict


def _key(backend: Backend, plan: Plan) -> str:
    """Everything that decides whether a plan works, and what is built for it."""
    return cache_key(
        _VERDICT_VERSION,
        plan.spec.model_dump(include={"content_hash", "recipe", "image_input", "output", "activation"}),
        plan.settings.model_dump(include={"inputs", "provider_options", "session"}),
        [file_identity(library) for library in plan.settings.session.custom_op_libraries],
        (plan.rung, plan.half, plan.tuned, backend.forms(plan), backend.traits.builds_slowly and plan.max_batch_size),
        backend.fingerprint(plan),
    )


def _placed(backend: Backend, plan: Plan) -> Plan:
    return (
        plan.but(build_dir=plan.cache_dir / plan.rung / _key(backend, plan)) if backend.traits.builds_slowly else plan
    )


def _recall(note: Path, backend: Backend, wanted: Plan) -> Verdict | None:
    try:
        verdict = Verdict.model_validate(read_note(note))
    except ValidationError:
        return None
    if any(file_identity(Path(path)) != identity for path, identity in verdict.libraries.items()):
        return None
    folder = _placed(backend, wanted.but(**verdict.changes)).build_dir
    return verdict if folder is None or builds.is_whole(folder) else None


def _search(backend: Backend, plan: Plan) -> Verdict:
    """Give up one speed-up after another: the faster forms of the graph, then fp16 or the tuned path."""
    verdict = Verdict()
    while True:
        failed_forms: list[str] = []
        for form in backend.forms(plan):
            report = _attempt(backend, plan.but(form=form))
            verdict.interrupted |= report.outcome == "interrupted"
            if report.outcome == "bad_config":
                raise ConfigError(report.reason)
            if report.outcome == "passed":
                verdict.notes += failed_forms
                verdict.changes = {"half": plan.half, "tuned": plan.tuned, "form": form}
                verdict.expected = report.expected
                verdict.libraries = {path: file_identity(Path(path)) for path in report.libraries}
                return verdict
            failed_forms.append(f"a faster form of its graph ({form}) is not used, since it failed: {report.reason}")
        if plan.half and (report.outcome == "wrong_answers" or not plan.tuned):
            verdict.notes.append(f"it stays in fp32, since fp16 failed: {report.reason}")
            plan = plan.but(half=False)
        elif plan.tuned:
            verdict.notes.append(f"it runs on {plan.rung} without the tuned path, which failed: {report.reason}")
            plan = plan.but(tuned=False)
        else:
            raise ProviderError(backend.with_remedy(report.reason))


def _attempt(backend: Backend, plan: Plan) -> Report:
    plan = _placed(backend, plan)
    if plan.build_dir:
        return builds.build(plan, plan.build_dir)
    logger.info("checking %s on %s, which is needed only once", plan.spec.name, plan.rung)
    return check_in_child(plan)
