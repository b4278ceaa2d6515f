"""The provider ladder: the highest rung that passes a real inference runs the model, until it fails."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from .backends.base import Backend, Batch, Runner
from .backends.check import Check
from .backends.plan import Plan
from .backends.registry import backend_for, check_providers, gpu_backends
from .config.settings import ModelSettings
from .core.failures import describe, is_out_of_memory
from .core.inputs import trial_inputs
from .core.spec import ModelSpec
from .errors import (
    ConfigError,
    ImageError,
    ModelError,
    NoProviderError,
    NotInstalledError,
    ProviderError,
    SetAsideError,
)
from .heads.base import Outputs
from .system.cache import cache_key, file_identity, read_note, write_note

if TYPE_CHECKING:
    from .backends.choose import Verdict

logger = logging.getLogger(__name__)

Workload = Literal["few", "many", "serve"]
"""`few` warms up nothing that it may not use, and only `serve` waits for a slow build."""

_MEMORY_RETRIES = 3


@dataclass(frozen=True)
class Options:
    """How one process wants a model run, beyond what the user's settings say."""

    workload: Workload = "many"
    leave_out: Mapping[str, str] = field(default_factory=dict)
    """Rungs not to try, each with the reason."""
    device_id: int | None = None
    varies_recipe: bool = False
    """Batches may bring their own recipe, which the tuned path cannot follow."""
    retries: bool = False
    """Wait for a slow build, and try again whatever is remembered as having failed or lost."""


class RetryError(Exception):
    """The batch failed through no known fault of its images. Run them again, at most `at_most` at a time."""

    def __init__(self, at_most: int) -> None:
        self.at_most = at_most


class Launched(NamedTuple):
    batch: Batch
    outcome: Callable[[], Outputs] | Exception
    failures_before: int


class Runtime:
    """Use it from one thread: CUDA graphs belong to the thread that captured them."""

    runner: Runner
    """The last in use, even once no rung is left."""

    def __init__(self, spec: ModelSpec, settings: ModelSettings, cache_dir: Path, options: Options) -> None:
        check_providers(settings)
        trial_inputs(spec, settings.inputs)  # a wrong one is no fault of any rung
        self._plan = Plan(spec=spec, settings=settings, cache_dir=cache_dir, rung="")
        self._options = options
        self._files = _identify_files(spec)
        self._untried = list(dict.fromkeys(settings.providers))
        self._missed: dict[str, type[ProviderError]] = {}
        self._batch_note: list[str] = []
        self._warnings: list[str] = []
        self._failures = self._memory_retries = 0
        self._announced = False
        self.workload = options.workload
        self.passed_over: dict[str, str] = {}
        self.step_downs = self.classes = 0
        self.seconds_per_image = 0.0
        self.busy_since: float | None = None
        """When the inference under way began, by `time.monotonic`. Loading a lower rung is no inference."""
        self._descend()
        self._announce()

    @property
    def notes(self) -> list[str]:
        return self._warnings + self.runner.notes + self._batch_note

    def launch(self, batch: Batch) -> Launched:
        """Whatever fails here is dealt with by `wait`."""
        self.busy_since = self.busy_since or time.monotonic()
        try:
            return Launched(batch, self.runner.launch(batch), self._failures)
        except Exception as error:
            return Launched(batch, error, self._failures)

    def wait(self, launched: Launched) -> Outputs:
        """Raises RetryError, ImageError for a lone picture that is at fault, or ProviderError with no rung left."""
        batch, outcome, failures_before = launched
        if failures_before != self._failures:  # it queued behind a batch that failed
            raise RetryError(len(batch.pictures))
        self.busy_since = self.busy_since or time.monotonic()
        try:
            if isinstance(outcome, Exception):
                raise outcome
            outputs = outcome()
        except Exception as error:
            self._failures += 1
            raise self._recover(batch, error) from error
        finally:
            self.busy_since = None
        self._memory_retries = 0
        return outputs

    def warm_up(self) -> None:
        """Get ready for full batches, or for the largest that work."""
        if self.workload == "few":
            self.workload = "many"
        if _identify_files(self._plan.spec) == self._files:
            self.runner.expect_many(self.seconds_per_image)
        while sizes := self.runner.warm_up_sizes():
            try:
                for size in sizes:
                    self._check.batch(size)
                    # Again with other photos, in case the first answers were baked into a graph.
                    self._check.batch(size, first_photo=1)
                size, start = sizes[0], time.perf_counter()
                self._check.batch(size)
                self.seconds_per_image = (time.perf_counter() - start) / size
                return
            except Exception as error:
                if size == 1 or self._plan.spec.fixed_batch_size or not self._passes(1):
                    self._step_down(error)
                    return
                self._shrink(size // 2 if is_out_of_memory(error) else 1, error)

    def close(self) -> None:
        self.runner.close()

    def _recover(self, batch: Batch, error: Exception) -> Exception:
        """Find out whose fault a failure was, and return what to raise."""
        count, may_shrink = len(batch.pictures), not self._plan.spec.fixed_batch_size
        if is_out_of_memory(error) and count > 1 and may_shrink:
            self._shrink(self.runner.padded_size(count) // 2, error)
        elif not self._passes(1):
            self._step_down(error)
            return RetryError(count)
        elif count == 1:
            return self._explain_lone_failure(batch, error)
        elif may_shrink and not self._passes(2):
            self._shrink(1, error)  # exported with a batch of 1 baked in, whatever its input says
        return RetryError(min(count // 2, self.runner.max_batch_size))

    def _explain_lone_failure(self, batch: Batch, error: Exception) -> Exception:
        # Every picture has the same size, so none needs more memory than the check photo that has just passed.
        if is_out_of_memory(error) and self._memory_retries < _MEMORY_RETRIES:
            self._memory_retries += 1
            return RetryError(1)
        self._memory_retries = 0
        if batch.inputs != self._check.inputs:
            names = ", ".join(repr(value.name) for value in batch.inputs)
            return ImageError("bad_request", f"the model refused the value of input {names}: {describe(error)}")
        if is_out_of_memory(error):
            return ImageError("unavailable", f"memory keeps running out; free some, and try again: {describe(error)}")
        return ImageError("inference_failed", f"the model failed on this image alone: {describe(error)}")

    def _passes(self, batch_size: int) -> bool:
        try:
            self._check.batch(batch_size)
        except Exception:
            return False
        return True

    def _shrink(self, size: int, error: Exception) -> None:
        self.runner.max_batch_size = size = max(1, size)
        cause = "memory is short" if is_out_of_memory(error) else f"a larger one failed: {describe(error)}"
        self._batch_note = [f"batches hold at most {size}, since {cause}"]
        if self._announced:
            logger.info("%s: %s", self._plan.spec.name, *self._batch_note)

    def _step_down(self, error: Exception) -> None:
        failed, name = self.runner.plan.rung, self._plan.spec.name
        self.passed_over[failed] = f"it failed during a run: {describe(error)}"
        self.step_downs += 1
        self.busy_since, self._batch_note = None, []
        self._descend()
        warning = f"{failed} failed during a run, so {name} now runs on {self.runner.plan.rung}: {describe(error)}"
        logger.warning("%s", "; ".join([warning, *self._warnings]))

    def _descend(self) -> None:
        spec, inputs = self._plan.spec, self._plan.settings.inputs
        while self._untried:
            rung = self._untried.pop(0)
            try:
                self._open(backend_for(rung))
            except (ConfigError, ModelError):
                raise
            except Exception as error:
                self.passed_over[rung] = describe(error)
                self._missed[rung] = type(error) if isinstance(error, ProviderError) else ProviderError
                continue
            if self.workload != "few":
                self.warm_up()
            return
        for rung, reason in self.passed_over.items():
            if backend_for(rung).traits.is_reference and not (self.step_downs or rung in self._options.leave_out):
                given = f" with the inputs {inputs}" if inputs else ""
                raise ModelError(f"ONNX Runtime cannot run {spec.path}{given}: {reason}")
        raise NoProviderError(spec.name, self.passed_over)

    def _open(self, backend: Backend) -> None:
        spec = self._plan.spec
        if _identify_files(spec) != self._files:
            raise ProviderError(f"{spec.path} has changed since it was loaded; start again to use it")
        plan, verdict = self._choose(backend)
        if backend.traits.builds_slowly and (slower := self._why_slower(plan)):
            # A rung that lost because its tuned path failed must not lose in silence.
            warnings = verdict.warnings if verdict else []
            raise ProviderError("; ".join([slower, *warnings])) if warnings else SetAsideError(slower)
        runner = backend.open(plan)
        if verdict:
            runner.notes += verdict.notes
            check = Check(runner, {name: np.array(rows) for name, rows in verdict.expected.items()})
        else:
            check = Check(runner, photos=1)
        self.classes = self._count_classes(backend, plan, check)
        _check_classes(spec, self.classes)
        self.runner, self._check, self._warnings = runner, check, verdict.warnings if verdict else []

    def _choose(self, backend: Backend) -> tuple[Plan, "Verdict | None"]:
        options = self._options
        if backend.rung in options.leave_out:
            raise NotInstalledError(options.leave_out[backend.rung])
        plan = self._plan.but(rung=backend.rung, on_gpu=backend.traits.on_gpu, device_id=options.device_id or 0)
        plan = backend.prepare(plan)
        if not backend.traits.needs_child_check:
            return plan, None
        from .backends.choose import choose_plan

        may_build, may_tune = self.workload == "serve" or options.retries, not options.varies_recipe
        return choose_plan(backend, plan, may_build=may_build, may_tune=may_tune, retry=options.retries)

    def _why_slower(self, plan: Plan) -> str | None:
        """Than the next rung that runs tuned on a GPU."""
        from .backends.compare import why_slower

        for backend in gpu_backends(self._untried):
            rival = None
            with suppress(ProviderError):
                rival = self._choose(backend)[0]
            if rival and rival.tuned:
                return why_slower(plan, rival, may_measure=self.workload != "few", again=self._options.retries)
        return None

    def _count_classes(self, backend: Backend, plan: Plan, check: Check) -> int:
        """By a real inference. On the CPU that takes as long as a photo, so short runs remember it."""
        note = None
        if backend.traits.is_reference and self.workload == "few":
            facts = (plan.spec.model_dump(exclude={"labels", "wordnet_ids"}), plan.settings.model_dump())
            note = plan.cache_dir / "proofs" / f"{plan.rung}-{cache_key(*facts, backend.fingerprint(plan))}.json"
            if isinstance(classes := read_note(note), int):
                return classes
        start = time.perf_counter()
        photos, classes = check.one_by_one()[plan.spec.output.name].shape
        self.seconds_per_image = (time.perf_counter() - start) / photos
        if note:
            write_note(note, classes)
        return int(classes)

    def _announce(self) -> None:
        """One warning if the host or the ladder promised more than we got, and none otherwise."""
        plan, name = self.runner.plan, self._plan.spec.name
        warnings = {}
        for rung, kind in self._missed.items():
            backend, reason = backend_for(rung), self.passed_over[rung]
            # Going without one GPU rung is no surprise if another is used, unless it was there and failed.
            replaced = backend.traits.on_gpu and plan.on_gpu
            unused = "the GPU" if backend.traits.on_gpu and not replaced else rung
            if replaced and kind is SetAsideError:
                logger.info("%s runs on %s and not on %s: %s", name, plan.rung, rung, reason)
            elif backend.is_expected() and not (replaced and kind is NotInstalledError):
                warnings[unused] = f"{unused} is not used, and {name} runs on {plan.rung}: {reason}"
        if lines := [*warnings.values(), *(f"{name}: {warning}" for warning in self._warnings)]:
            logger.warning("%s. See `classify doctor`.", "; ".join(lines))
        for note in self.runner.notes + self._batch_note:
            logger.info("%s: %s", name, note)
        self._announced = True


def _identify_files(spec: ModelSpec) -> list[object]:
    return [file_identity(spec.path.parent / name) for name in (spec.path.name, *spec.external_files)]


def _check_classes(spec: ModelSpec, classes: int) -> None:
    if classes == 1 and spec.activation == "softmax":
        raise ModelError(f"{spec.name} has one output, which softmax would always score 1; pass --activation sigmoid")
    if spec.labels and len(spec.labels) != classes + spec.yes_or_no:
        raise ModelError(
            f"{spec.name} has {classes} outputs but {len(spec.labels)} labels, so names would be shifted; "
            "pass --labels with one name for each output (a leading 'background' is the usual difference)"
        )
