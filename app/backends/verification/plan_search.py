"""Finding the fastest plan that passes its check on a back end, and remembering it until anything changes."""

import logging
import shutil
import tempfile
import time
from pathlib import Path

from pydantic import ValidationError

from ...core.cache import cache_key, file_identity, is_whole, read_note, write_note
from ...core.failures import is_out_of_memory
from ...errors import ConfigError, ProviderError, SetAsideError
from ..backend import Backend
from ..plan import AS_SAVED, FUSED, Plan, Verdict
from . import slow_builds
from .check_process import Report, check_in_child, is_held_to_reference, read_expected

logger = logging.getLogger(__name__)

_VERDICT_VERSION = 6
_LONG_BUILD_SECONDS = 60
# From this batch size on, a faster form is worth more than a larger batch.
_GOOD_BATCH_SIZE = 32


def choose_plan(
    backend: Backend, plan: Plan, *, may_build: bool, may_tune: bool = True, retry: bool = False
) -> tuple[Plan, Verdict]:
    """Return the best plan that passes. `retry` tries again whatever is remembered as having failed."""
    slow = backend.traits.builds_slowly
    wanted = plan.but(half=plan.may_be_half, tuned=may_tune and backend.traits.takes_device_pictures)
    best = wanted.but(form=backend.forms(wanted)[0]) if backend.traits.is_reference else wanted
    note = plan.cache_dir / "proofs" / f"{plan_key(backend, best)}.json"
    verdict = _recall(note, backend, wanted)
    if verdict is None or (retry and (verdict.failure or verdict.warnings or verdict.notes or verdict.batch_limit)):
        if slow and not may_build:
            raise SetAsideError(
                "its engine for this model is not built yet, and that takes minutes; `classify pull` builds it"
            )
        if verdict and (verdict.failure or verdict.warnings):
            shutil.rmtree(_timings(backend, plan), ignore_errors=True)  # Stale timings may have been the cause.
        start = time.monotonic()
        verdict = _search(backend, wanted)
        # What may pass tomorrow is tried again tomorrow, unless every start would then wait for minutes.
        took_long = slow and time.monotonic() - start > _LONG_BUILD_SECONDS and not verdict.memory_shortage
        if took_long or not (verdict.interrupted or (verdict.failure and not slow)):
            write_note(note, verdict.model_dump())
    if verdict.failure:
        raise ProviderError(verdict.failure + "; `classify pull` tries again" * slow)
    return _placed(backend, wanted.but(**verdict.changes)), verdict


def plan_key(backend: Backend, plan: Plan) -> str:
    """Return a key for everything that decides whether a plan works, and what is built for it."""
    # ONNX Runtime names an engine after the model's file.
    built_for = backend.traits.builds_slowly and plan.spec.path.name
    return cache_key(
        _VERDICT_VERSION,
        plan.spec.model_dump(include={"content_hash", "recipe", "image_input", "extra_outputs"}),
        [head.model_dump(include={"output", "activation"}) for head in plan.spec.heads],
        plan.settings.model_dump(include={"inputs", "provider_options", "session"}, exclude={"session": {"log_level"}}),
        [file_identity(library) for library in plan.settings.session.custom_op_libraries],
        (plan.rung, plan.half, plan.tuned, plan.form, backend.forms(plan), plan.max_batch_size, built_for),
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
    return verdict if verdict.failure or folder is None or is_whole(folder) else None


def _search(backend: Backend, wanted: Plan) -> Verdict:
    """Give up as little as possible. fp16 goes before the tuned path, which GPU decoding and large batches need."""
    verdict = Verdict()
    reasons: dict[tuple[bool, bool], str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        expected = Path(scratch, "expected.npz")
        for tuned in dict.fromkeys((wanted.tuned, False)):
            for half in dict.fromkeys((wanted.half, False)):
                plan, report = _best_form(backend, wanted.but(half=half, tuned=tuned), expected, verdict)
                if report.outcome == "passed":
                    _explain(verdict, plan, reasons)
                    if is_held_to_reference(plan):
                        # A warm-up reads no optional output, and a feature map would make the note slow to load.
                        outputs = read_expected(expected)
                        names = outputs.keys() - set(plan.spec.optional_outputs)
                        verdict.expected = {name: outputs[name].astype(float).tolist() for name in names}
                    return verdict
                reasons[half, tuned] = backend.with_remedy(report.reason)
    verdict.failure = reasons[False, False]
    return verdict


def _best_form(backend: Backend, plan: Plan, expected: Path, verdict: Verdict) -> tuple[Plan, Report]:
    """Return the first form that passes with good batches, else the one with the largest, else the last to fail."""
    reports: dict[str, Report] = {}
    for form in backend.forms(plan):
        reports[form] = report = _attempt(backend, plan.but(form=form), expected)
        verdict.interrupted |= report.outcome == "interrupted"
        if report.outcome == "interrupted" and is_out_of_memory(report.reason):
            verdict.memory_shortage = report.reason
        verdict.libraries |= {path: file_identity(Path(path)) for path in report.libraries}
        if report.outcome == "bad_config":
            raise ConfigError(report.reason)
        if report.outcome == "passed" and (report.largest_batch or _GOOD_BATCH_SIZE) >= _GOOD_BATCH_SIZE:
            break
    sizes = {
        form: each.largest_batch or plan.max_batch_size for form, each in reports.items() if each.outcome == "passed"
    }
    if not sizes:
        return plan, report
    best = max(sizes, key=sizes.__getitem__)
    for form in list(reports)[: list(reports).index(best)]:
        when = f" on batches of more than {sizes[form]}" if form in sizes else ""
        verdict.notes.append(f"its {form} form is not used, since it failed{when}: {reports[form].reason}")
        if form == FUSED:
            verdict.lost["fused"] = f"it failed{when}: {reports[form].reason}"
    if size := reports[best].largest_batch:
        verdict.batch_limit = size, reports[best].reason
    return plan.but(form=best), reports[best]


def _explain(verdict: Verdict, plan: Plan, reasons: dict[tuple[bool, bool], str]) -> None:
    """Note the plan that passed. `reasons` says why each earlier pair of `half` and `tuned` failed."""
    verdict.changes = {"half": plan.half, "tuned": plan.tuned, "form": plan.form}
    if reason := reasons.get((True, plan.tuned)):
        verdict.lost["fp16"] = f"it failed: {reason}"
        verdict.notes.append(f"it stays in fp32, since {plan.half_precision} failed: {reason}")
    if reason := reasons.get((plan.half, True)):
        verdict.lost["tuned"] = f"the tuned path failed: {reason}"
        verdict.warnings.append(
            f"it runs on {plan.rung} without the tuned path, and so more slowly (`classify pull` tries again). "
            f"The cause: {reason}"
        )


def _attempt(backend: Backend, plan: Plan, expected: Path) -> Report:
    if backend.traits.is_reference and plan.form == AS_SAVED:
        return Report(outcome="passed")  # The reference is proved in the process that runs it.
    plan = _placed(backend, plan)
    if plan.build_dir:
        return slow_builds.build(plan, plan.build_dir, _timings(backend, plan), expected)
    logger.info("checking %s on %s, which is needed only once", plan.spec.name, plan.rung)
    return check_in_child(plan, expected)
