"""The provider ladder: the highest rung that passes a real inference runs the model, until it fails."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from .backends.backend import Backend, Batch, Runner
from .backends.loaded_rung import LoadedRung, RungFailedError
from .backends.passed_over import PassedOver
from .backends.plan import AS_SAVED, Plan
from .backends.rung_loader import RungLoader
from .backends.rungs import backend_for, check_providers, gpu_backends
from .backends.running_graph import RunningGraph
from .backends.verification.precision_guard import NeedsFp32Error
from .config.settings import ModelSettings
from .core.failures import OutOfMemoryError, describe, is_out_of_memory
from .core.inputs import trial_inputs
from .core.spec import ModelSpec
from .errors import (
    ConfigError,
    ImageError,
    ModelError,
    NoProviderError,
    NotInstalledError,
)
from .heads.head import Outputs
from .heads.registry import need_added_outputs

logger = logging.getLogger(__name__)

Workload = Literal["few", "many", "serve"]
"""`few` warms up nothing that it may not use, and only `serve` waits for a slow build."""

# Giving memory back can hang once a GPU is lost.
_RELEASE_SECONDS = 5
_SPEED_WINDOW_SECONDS = 2.0


@dataclass(frozen=True)
class RuntimeOptions:
    """These say how one process wants a model run, beyond what the user's settings say."""

    workload: Workload = "many"
    leave_out: Mapping[str, str] = field(default_factory=dict)
    """These rungs are not tried, each for the reason given."""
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
    setbacks_before: int


class Runtime:
    """A runtime is used from one thread, since CUDA graphs belong to the thread that captured them."""

    _rung: LoadedRung

    def __init__(
        self,
        spec: ModelSpec,
        settings: ModelSettings,
        cache_dir: Path,
        options: RuntimeOptions,
        leave_device: Callable[[], None] = lambda: None,
    ) -> None:
        """Climb the ladder. `leave_device` gives back what the caller holds on a rung's device, when that is left."""
        check_providers(settings)
        trial_inputs(spec, settings.inputs)  # A wrong one is no fault of any rung.
        self._plan = Plan(spec=spec, settings=settings, cache_dir=cache_dir, rung="")
        self._options, self._leave_device = options, leave_device
        self._graph = RunningGraph(spec, settings, cache_dir)
        self.has_tried_to_expose = (
            options.workload == "serve" or options.retries or need_added_outputs(spec.default_heads)
        )
        self._untried = list(dict.fromkeys(settings.providers))
        self._passed_over = PassedOver()
        self._why_fp32: str | None = None
        self._setbacks = self._images = self.step_downs = 0
        self._announced = False
        self.workload = options.workload
        self.busy_since: float | None = None
        """This is when the inference under way began, by `time.monotonic`. Loading a lower rung is no inference."""
        self._descend()
        if self._graph.fails_every_image:
            self.close()
            raise ModelError(self.why_no_added_outputs)
        if self._rung.guard and self.workload == "serve":
            self._rung.guard.wait_until_open()
        self._passed_over.announce(self.runner.plan, self.notes, self._rung.warnings)
        self._announced = self._rung.logs_changes = True

    @property
    def runner(self) -> Runner:
        """Return the runner in use, or the last one once no rung is left."""
        return self._rung.runner

    @property
    def classes(self) -> int:
        return self._rung.classes

    @property
    def seconds_per_image(self) -> float:
        return self._rung.seconds_per_image

    @property
    def passed_over(self) -> dict[str, str]:
        return self._passed_over.reasons

    @property
    def lost(self) -> dict[str, str]:
        """Say why `batching`, `fp16`, the `fused` form or the `tuned` path was given up on this rung."""
        return self._rung.lost | ({"fp16": self._why_fp32} if self._why_fp32 else {})

    @property
    def memory_shortage(self) -> str | None:
        """Say what was given up for lack of memory, if anything was."""
        return self._passed_over.memory_shortage or self._rung.memory_shortage

    @property
    def notes(self) -> list[str]:
        return [*filter(None, [self._why_fp32, *self._rung.notes, self._graph.problem and self.why_no_added_outputs])]

    @property
    def why_no_added_outputs(self) -> str:
        return self._graph.why_no_outputs

    @property
    def may_overflow(self) -> bool:
        """Tell whether an image whose outputs are not finite should be given to `rerun`."""
        return self._rung.guard is not None

    @property
    def is_comparing(self) -> bool:
        """Tell whether the next photos will be compared with fp32, which takes longer and may change the runner."""
        return self._rung.guard is not None and self._rung.guard.photos_to_compare > 0

    @property
    def must_decode_on_device(self) -> bool:
        """Tell whether the user has asked for a device's decoder by name."""
        return self._plan.settings.decoder not in ("auto", "cpu")

    @property
    def owes_the_device(self) -> bool:
        """Tell whether the ladder lists a GPU, and this is no server's restart after crashes on it."""
        is_restart = self.workload == "serve" and self._options.leave_out
        return not is_restart and bool(gpu_backends(self._plan.settings.providers))

    def best_count(self, waiting: int) -> int:
        """Return how many of the waiting pictures to run now. A GPU that is not warmed up takes one at a time."""
        plan = self.runner.plan
        if self.workload == "few" and plan.on_gpu:
            return plan.spec.fixed_batch_size or 1
        return self.runner.best_count(waiting)

    def note_speed(self, count: int, seconds: float) -> None:
        """Update `seconds_per_image` with a batch that has run."""
        # Small batches on an idle GPU say nothing about what it can do.
        if count == self.runner.max_batch_size or not self.runner.plan.on_gpu:
            weight = min(0.5, max(seconds / _SPEED_WINDOW_SECONDS, 0.01))
            self._rung.seconds_per_image += weight * (seconds / count - self.seconds_per_image)

    def launch(self, batch: Batch) -> Launched:
        """Start a batch. Whatever fails here is dealt with by `wait`."""
        self.busy_since = self.busy_since or time.monotonic()
        try:
            return Launched(batch, self.runner.launch(batch), self._setbacks)
        except Exception as error:
            return Launched(batch, error, self._setbacks)

    def wait(self, launched: Launched, *, may_recover: bool = True) -> Outputs:
        """Raise RetryError, ImageError for a lone picture that is at fault, or ProviderError with no rung left.

        A thread that stands in for the usual one may not recover. It gets the failure as it is, and nothing changes.
        """
        batch, outcome, setbacks_before = launched
        if setbacks_before != self._setbacks:  # It queued behind a batch that failed, or on a runner that is gone.
            raise RetryError(len(batch.pictures))
        self.busy_since = self.busy_since or time.monotonic()
        try:
            if isinstance(outcome, Exception):
                raise outcome
            outputs = outcome()
            if self._rung.guard:
                self._rung.guard.compare(batch, outputs)
        except Exception as error:
            if not may_recover:
                raise
            raise self._recover(batch, error) from error
        finally:
            self.busy_since = None
        self._rung.memory_retries = 0
        self._images += len(batch.pictures)
        return outputs

    def rerun(self, batch: Batch) -> Outputs:
        """Give the fp32 outputs of one picture that has overflowed, from the CPU. It raises as `wait` does."""
        if not self._rung.guard:
            raise RetryError(self.runner.max_batch_size)
        self.busy_since = time.monotonic()
        try:
            return self._rung.guard.rerun(batch, self._images)
        except Exception as error:
            if not isinstance(error, NeedsFp32Error) and self._rung.passes(1):
                cause = (
                    f"it overflows in {self.runner.plan.precision}, and running it in fp32 failed: {describe(error)}"
                )
                raise ImageError("inference_failed", f"{cause}; try --precision fp32") from error
            raise self._recover(batch, error) from error
        finally:
            self.busy_since = None

    def expose(self) -> None:
        """Change to a graph that has the optional outputs, if there can be one."""
        self.has_tried_to_expose = True
        self._change_graph()

    def warm_up(self) -> None:
        """Get ready for full batches, or for the largest that work."""
        if self.workload == "few":
            self.workload = "many"
            self._change_graph(warms_up=False)
        if self._graph.is_unchanged():
            self._rung.expect_many()
        try:
            self._rung.warm_up()
        except RungFailedError as failure:
            self._step_down(failure.__cause__ or failure)

    def close(self) -> None:
        self._rung.close()

    def _recover(self, batch: Batch, error: Exception) -> RetryError:
        """Deal with a failed batch, and return how to run it again. Raise ImageError if its image is at fault."""
        self._setbacks += 1
        if isinstance(error, NeedsFp32Error):
            self._go_back_to_fp32(str(error))
            return RetryError(self.runner.max_batch_size)
        try:
            return RetryError(self._rung.size_to_retry(batch, error))
        except RungFailedError:
            self._step_down(error)
            return RetryError(len(batch.pictures))

    def _step_down(self, error: BaseException) -> None:
        failed, name = self.runner.plan.rung, self._plan.spec.name
        if backend_for(failed).traits.is_reference and self.runner.plan.form != AS_SAVED:
            self._go_back_to_fp32(f"{self.runner.plan.form} failed during a run: {describe(error)}")
            return
        self._passed_over.add(failed, error, during_a_run=True)
        self.step_downs += 1
        self._release()
        self._descend()
        warning = f"{failed} failed during a run, so {name} now runs on {self.runner.plan.rung}: {describe(error)}"
        logger.warning("%s", "; ".join([warning, *self._rung.warnings]))

    def _go_back_to_fp32(self, reason: str) -> None:
        rung, name = self.runner.plan.rung, self._plan.spec.name
        self._plan = self._plan.but(half_has_failed=True)
        self._why_fp32 = f"it went back to {self._plan.spec.precision}, since {reason}"
        self._untried.insert(0, rung)
        self._release()
        self._descend()
        self.step_downs += self.runner.plan.rung != rung
        plan = self.runner.plan
        warning = f"{name} now runs in {plan.precision} on {plan.rung}, since {reason}; --precision fp32 starts so"
        logger.warning("%s", "; ".join([warning, *self._rung.warnings]))

    def _release(self) -> None:
        """Give back the memory of the runner and of its decoders, which whatever opens next may need."""

        def release(rung: LoadedRung) -> None:
            for step in (self._leave_device, rung.close):
                with suppress(Exception):  # A lost device refuses everything.
                    step()

        self.busy_since = None
        thread = threading.Thread(target=release, args=(self._rung,), name="classify-release", daemon=True)
        thread.start()
        thread.join(_RELEASE_SECONDS)

    def _change_graph(self, warms_up: bool = True) -> None:
        """Put a better graph or plan in the place of the one that runs. If that fails, the old one goes on."""
        old, backend = self._rung, backend_for(self.runner.plan.rung)
        if backend.traits.on_gpu:
            return
        try:
            may_gain = not old.was_searched and self._loader().needs_search(backend, old.runner.plan)
            if self._graph_for(backend) == old.runner.plan.spec and not may_gain:
                return
            self._open(backend)
        except Exception as error:
            if self.has_tried_to_expose:
                self._graph.note_failure(old.runner.plan.spec, error)
            logger.debug("%s keeps its graph: %s", self._plan.spec.name, describe(error))
            return
        self._setbacks += 1
        old.close()
        for note in self._rung.notes:
            if note not in old.notes:
                level = logging.WARNING if note in self._rung.warnings else logging.INFO
                logger.log(level, "%s: %s", self._plan.spec.name, note)
        self._rung.seconds_per_image = self.seconds_per_image or old.seconds_per_image
        if warms_up and self.workload != "few":
            self.warm_up()

    def _descend(self) -> None:
        spec, inputs, rungs = self._plan.spec, self._plan.settings.inputs, list(self._untried)
        while self._untried:
            rung = self._untried.pop(0)
            try:
                self._open(backend_for(rung))
            except (ConfigError, ModelError):
                raise
            except Exception as error:
                self._passed_over.add(rung, error)
                continue
            if self.workload != "few":
                self.warm_up()
            return
        for rung, reason in self.passed_over.items():
            if backend_for(rung).traits.is_reference and not (self.step_downs or rung in self._options.leave_out):
                if self._graph.is_a_copy:
                    self._graph.use_own(f"the graph that has them does not run: {reason}")
                    self._untried, self._passed_over = rungs, PassedOver()
                    self._descend()
                    return
                if not is_out_of_memory(reason):
                    given = f" with the inputs {inputs}" if inputs else ""
                    raise ModelError(f"ONNX Runtime cannot run {spec.path}{given}: {reason}")
        raise (OutOfMemoryError if self._passed_over.memory_shortage else NoProviderError)(spec.name, self.passed_over)

    def _open(self, backend: Backend) -> None:
        self._rung = self._loader().load(backend, self._untried)
        self._rung.logs_changes = self._announced

    def _loader(self) -> RungLoader:
        options = self._options
        # Once images wait, minutes go into a build only if no other rung is left.
        may_build = not self._untried if self._announced else self.workload == "serve" or options.retries
        is_brief = self.workload == "few"
        return RungLoader(self._graph, self._plain_plan, is_brief, may_build, options.varies_recipe, options.retries)

    def _graph_for(self, backend: Backend) -> ModelSpec:
        """Return the graph to run. A GPU gets all at once, since changing its graph later would mean another check."""
        self.has_tried_to_expose |= backend.traits.on_gpu
        # A shaped graph takes pictures of one size only.
        shape = (backend.traits.on_gpu or self.workload != "few") and not self._options.varies_recipe
        return self._graph.prepare(expose=self.has_tried_to_expose, shape=shape)

    def _plain_plan(self, backend: Backend) -> Plan:
        options = self._options
        if backend.rung in options.leave_out:
            raise NotInstalledError(options.leave_out[backend.rung])
        plan = self._plan.but(rung=backend.rung, on_gpu=backend.traits.on_gpu, device_id=options.device_id or 0)
        plan = backend.prepare(plan)  # A rung that this host lacks must not cost a copy of the graph.
        return plan.but(spec=self._graph_for(backend))
