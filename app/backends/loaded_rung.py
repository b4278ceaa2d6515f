"""One rung with a model loaded on it: its proof by inference, its batch size, and whose fault a failure is."""

import logging
import time
from contextlib import ExitStack, suppress

import numpy as np

from ..core.cache import cache_key, read_note, write_note
from ..core.failures import describe, is_out_of_memory
from ..core.spec import ModelSpec
from ..errors import ImageError, ModelError
from .backend import Backend, Batch, Runner
from .plan import FUSED, OPENVINO, Plan, Verdict
from .running_graph import RunningGraph
from .verification.check import Check
from .verification.precision_guard import HalfPrecisionGuard

logger = logging.getLogger(__name__)

_MEMORY_RETRIES = 3
# A GPU loses little speed until its batches are smaller than this.
_GOOD_BATCH_SIZE = 16


class RungFailedError(Exception):
    """The rung no longer runs even a check photo."""


class LoadedRung:
    def __init__(
        self, backend: Backend, plan: Plan, verdict: Verdict | None, graph: RunningGraph, *, is_brief: bool
    ) -> None:
        """Open the plan and prove it by inference. A run that `is_brief` may rely on a remembered proof."""
        self.guard: HalfPrecisionGuard | None = None
        self.seconds_per_image = 0.0
        self.memory_retries = 0
        self.was_searched = verdict is not None
        self.logs_changes = self._batch_is_warning = False
        self.memory_shortage = verdict.memory_shortage if verdict else None
        self.lost = dict(verdict.lost) if verdict else {}
        self._plan_warnings = verdict.warnings if verdict else []
        expected = {name: np.array(rows) for name, rows in verdict.expected.items()} if verdict else {}
        with ExitStack() as unless_it_works:
            if (plan.half and not plan.int8) or plan.form == OPENVINO:
                self.guard = HalfPrecisionGuard(plan, expected, graph.require_unchanged)
                unless_it_works.callback(self.guard.close)
            self.runner = backend.open(plan)
            unless_it_works.callback(_close_quietly, self.runner)
            graph.require_unchanged()
            self._check = Check(self.runner, expected) if verdict else Check(self.runner, photos=1)
            self.classes = self._count_classes(
                backend, remember=is_brief and backend.traits.is_reference and not verdict
            )
            _check_classes(plan.spec, self.classes)
            unless_it_works.pop_all()
        if plan.tuned and plan.form != FUSED and (reason := backend.why_not_fused(plan)):
            self.lost.setdefault("fused", reason)
        if plan.spec.fixed_batch_size == 1 and graph.why_batch_is_fixed:
            self.lost["batching"] = f"it takes one photo at a time: {graph.why_batch_is_fixed}"
        if plan.settings.precision == "bf16" and plan.precision != "bf16" and not plan.half_has_failed:
            reason = self.lost.get("fp16") or backend.why_no_bf16(plan)
            self._plan_warnings = [*self._plan_warnings, f"it runs in {plan.precision}, and not in bf16: {reason}"]
        if verdict:
            self.runner.notes += verdict.notes
            if verdict.batch_limit and verdict.batch_limit[0] < self.runner.max_batch_size:
                self._shrink(*verdict.batch_limit)

    @property
    def notes(self) -> list[str]:
        return self._plan_warnings + self.runner.notes + ([self.lost["batching"]] if "batching" in self.lost else [])

    @property
    def warnings(self) -> list[str]:
        """Return the notes that cost much speed."""
        return self._plan_warnings + ([self.lost["batching"]] if self._batch_is_warning else [])

    def expect_many(self) -> None:
        if not self.seconds_per_image:  # Its proof was remembered.
            with suppress(Exception):  # The first batch then fails too, and is dealt with.
                self._time_one_by_one()
        self.runner.expect_many(self.seconds_per_image)

    def warm_up(self) -> None:
        """Run each batch size that is slow the first time, and halve the largest until it works."""
        while sizes := self.runner.warm_up_sizes():
            try:
                for size in sizes:
                    self._check.batch(size)
                    # It runs again with other photos, in case the first answers were baked into a graph.
                    self._check.batch(size, first_photo=1)
                size, start = sizes[0], time.perf_counter()
                self._check.batch(size)
                self.seconds_per_image = (time.perf_counter() - start) / size
                return
            except Exception as error:
                if size == 1 or self.runner.plan.spec.fixed_batch_size or not self.passes(1):
                    raise RungFailedError from error
                self._shrink(size // 2, error)

    def size_to_retry(self, batch: Batch, error: Exception) -> int:
        """Return how many images of a failed batch to run at a time, or raise ImageError or RungFailedError."""
        count, may_shrink = len(batch.pictures), not self.runner.plan.spec.fixed_batch_size
        if is_out_of_memory(error) and count > 1 and may_shrink:
            self._shrink(self.runner.padded_size(count) // 2, error)
        elif not self.passes(1):
            raise RungFailedError from error
        elif count == 1:
            # Every picture has the same size, so none needs more memory than the check photo that has just passed.
            if is_out_of_memory(error) and self.memory_retries < _MEMORY_RETRIES:
                self.memory_retries += 1
                return 1
            self.memory_retries = 0
            raise self._image_error(batch, error) from error
        elif may_shrink and not self.passes(count):
            # A batch of 1 may be baked into the graph, whatever its input says.
            self._shrink(self.runner.padded_size(count) // 2 if self.passes(2) else 1, error)
        return min(count // 2, self.runner.max_batch_size)

    def passes(self, batch_size: int) -> bool:
        with suppress(Exception):
            self._check.batch(batch_size)
            return True
        return False

    def close(self) -> None:
        if self.guard:
            self.guard.close()
        self.runner.close()

    def _image_error(self, batch: Batch, error: Exception) -> ImageError:
        if batch.inputs != self._check.inputs:
            names = ", ".join(repr(value.name) for value in batch.inputs)
            return ImageError("bad_request", f"the model refused the value of input {names}: {describe(error)}")
        if is_out_of_memory(error):
            return ImageError("unavailable", f"memory keeps running out; free some, and try again: {describe(error)}")
        return ImageError("inference_failed", f"the model failed on this image alone: {describe(error)}")

    def _shrink(self, size: int, error: Exception | str) -> None:
        self.runner.max_batch_size = size = max(1, size)
        plan, short = self.runner.plan, is_out_of_memory(error)
        cause = "memory is short" if short else f"a larger one failed: {describe(error)}"
        self.lost["batching"] = note = f"batches hold at most {size}, since {cause}"
        if short:
            self.memory_shortage = note
        warned, self._batch_is_warning = self._batch_is_warning, plan.on_gpu and (not short or size < _GOOD_BATCH_SIZE)
        if self.logs_changes:
            level = logging.WARNING if self._batch_is_warning and not warned else logging.INFO
            logger.log(level, "%s: %s", plan.spec.name, note)

    def _count_classes(self, backend: Backend, remember: bool) -> int:
        """Count the classes by a real inference, which on the CPU takes as long as a user's photo does."""
        plan, note = self.runner.plan, None
        if remember:
            facts = (plan.spec.model_dump(exclude={"labels", "wordnet_ids", "as_found"}), plan.settings.model_dump())
            note = plan.cache_dir / "proofs" / f"{plan.rung}-{cache_key(*facts, backend.fingerprint(plan))}.json"
            if isinstance(classes := read_note(note), int):
                return classes
        classes = self._time_one_by_one()
        if note:
            write_note(note, classes)
        return classes

    def _time_one_by_one(self) -> int:
        """Run the check photos to learn `seconds_per_image`, and return the number of classes."""
        start = time.perf_counter()
        photos, classes = self._check.one_by_one()[self.runner.plan.spec.output.name].shape
        self.seconds_per_image = (time.perf_counter() - start) / photos
        return int(classes)


def _close_quietly(runner: Runner) -> None:
    with suppress(Exception):
        runner.close()


def _check_classes(spec: ModelSpec, classes: int) -> None:
    if classes == 1 and spec.activation == "softmax":
        raise ModelError(f"{spec.name} has one output, which softmax would always score 1; pass --activation sigmoid")
    if spec.labels and len(spec.labels) != classes + spec.yes_or_no:
        raise ModelError(
            f"{spec.name} has {classes} outputs but {len(spec.labels)} labels, so names would be shifted; "
            "pass --labels with one name for each output (a leading 'background' is the usual difference)"
        )
