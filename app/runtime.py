"""The provider ladder: the highest rung that passes a real inference runs the model, until it fails."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from .backends.check import Proof
from .backends.ort.providers import GPU_RUNGS, check_providers, chosen_device, provider_name
from .backends.ort.runner import Outputs, Runner, nothing, open_runner
from .backends.ort.session import describe, is_out_of_memory
from .backends.plan import Plan
from .config.settings import ModelSettings
from .core.inputs import trial_inputs
from .core.spec import InputValue, ModelSpec
from .errors import ConfigError, ImageError, ModelError, NotBuiltError, ProviderError
from .gpu.driver import driver
from .system.cache import cache_key, file_identity, read_note, write_note

logger = logging.getLogger(__name__)

Workload = Literal["few", "many", "serve"]
"""`few` warms up nothing that it may not use, and only `serve` waits for a TensorRT build."""


class RetryError(Exception):
    """The batch failed through no known fault of its images. Run them again, at most `at_most` at a time."""

    def __init__(self, at_most: int) -> None:
        self.at_most = at_most


class Runtime:
    """Use it from one thread: CUDA graphs belong to the thread that captured them."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: ModelSettings,
        cache_dir: Path,
        *,
        workload: Workload = "few",
        leave_out: Mapping[str, str] | None = None,
        device_id: int | None = None,
        raw_input: bool = False,
    ) -> None:
        """`raw_input` is for callers of `run_tensor`, which the tuned path cannot serve."""
        check_providers(settings)
        trial_inputs(spec, settings.inputs)  # a wrong one is no fault of any rung
        self._plan = Plan(spec=spec, settings=settings, cache_dir=cache_dir, rung="cpu")
        self._workload = workload
        self._file = file_identity(spec.path)
        self._device_id = device_id
        self._raw_input = raw_input
        self._leave_out = leave_out or {}
        self._untried = list(dict.fromkeys(settings.providers))
        self.passed_over: dict[str, str] = {}
        self.step_downs = 0
        self.classes = 0
        self.seconds_per_image = 0.0
        self.runner: Runner | None = None
        self._announced = False
        self._awaits_build = False
        self._descend()
        self._announce()

    def run(
        self, pictures: Sequence[Any], inputs: tuple[InputValue, ...], meanwhile: Callable[[], None] = nothing
    ) -> Outputs:
        """Raises RetryError, ImageError for a lone picture that is at fault, or ProviderError with no rung left."""
        return self._guarded(len(pictures), inputs, lambda runner: runner.run(pictures, inputs, meanwhile))

    def run_tensor(self, tensor: NDArray[Any], inputs: tuple[InputValue, ...] = ()) -> Outputs:
        """Outputs for any number of images that are in the model's own input format already."""
        outputs: list[Outputs] = []
        count = len(tensor)
        while len(tensor):
            batch = tensor[: min(count, self._require_runner().max_batch_size)]
            try:
                outputs.append(self._guarded(len(batch), inputs, lambda runner: runner.run_tensor(batch, inputs)))  # noqa: B023
                tensor = tensor[len(batch) :]
            except RetryError as retry:
                count = retry.at_most
        return np.concatenate(outputs)

    def close(self) -> None:
        """Let go of the session and its memory."""
        if self.runner:
            self.runner.close()
        self.runner = None

    def warm_up(self) -> None:
        """Get ready for full batches, or for the largest that work."""
        if self._workload == "few":
            self._workload = "many"
        runner = self._require_runner()
        if self._file_is_unchanged():
            runner.expect_many(self.seconds_per_image)
        while sizes := runner.warm_up_sizes():
            try:
                for size in sizes:
                    self._proof.batch(size)
                    # Again with other photos, in case the first answers were baked into a graph.
                    self._proof.batch(size, first_photo=1)
                start = time.perf_counter()
                self._proof.batch(sizes[0])
                self.seconds_per_image = (time.perf_counter() - start) / sizes[0]
                return
            except Exception as error:
                if size == 1 or self._plan.spec.fixed_batch_size or not self._passes(1):
                    self._step_down(error)
                    return
                self._shrink(size // 2 if is_out_of_memory(error) else 1, error)

    def _guarded(self, count: int, inputs: tuple[InputValue, ...], run: Callable[[Runner], Outputs]) -> Outputs:
        runner = self._require_runner()
        try:
            return run(runner)
        except Exception as error:
            if is_out_of_memory(error) and count > 1 and not self._plan.spec.fixed_batch_size:
                self._shrink(runner.padded_size(count) // 2, error)
            elif not self._passes(1):
                self._step_down(error)
                raise RetryError(count) from error
            elif count == 1:
                raise self._blame_the_input(inputs, error) from error
            elif not self._plan.spec.fixed_batch_size and not self._passes(2):
                self._shrink(1, error)  # exported with a batch of 1 baked in, whatever its input says
            raise RetryError(min(count // 2, runner.max_batch_size)) from error

    def _passes(self, batch_size: int) -> bool:
        try:
            self._proof.batch(batch_size)
        except Exception:
            return False
        return True

    def _blame_the_input(self, inputs: tuple[InputValue, ...], error: Exception) -> ImageError:
        if inputs != self._proof.inputs:
            names = ", ".join(repr(value.name) for value in inputs)
            return ImageError("bad_request", f"the model refused the value of input {names}: {describe(error)}")
        return ImageError("inference_failed", f"the model failed on this image alone: {describe(error)}")

    def _shrink(self, size: int, error: Exception) -> None:
        cause = "memory is short" if is_out_of_memory(error) else f"a larger one failed: {describe(error)}"
        note = self._require_runner().limit_batches(size, cause)
        if self._announced:
            logger.info("%s: %s", self._plan.spec.name, note)

    def _step_down(self, error: Exception) -> None:
        failed = self._require_runner().plan.rung
        self.passed_over[failed] = f"it failed during a run: {describe(error)}"
        self.step_downs += 1
        self._descend()
        logger.warning(
            "%s failed during a run, so %s now runs on %s: %s",
            *(failed, self._plan.spec.name, self._require_runner().plan.rung, describe(error)),
        )

    def _require_runner(self) -> Runner:
        if self.runner is None:
            reasons = "; ".join(f"{rung}: {reason}" for rung, reason in self.passed_over.items())
            raise ProviderError(f"no listed provider can run {self._plan.spec.name}. {reasons}. See `classify doctor`.")
        return self.runner

    def _descend(self) -> None:
        runner = None
        while runner is None and self._untried:
            rung = self._untried.pop(0)
            try:
                runner = self._open(rung)
            except (ConfigError, ModelError):
                raise
            except Exception as error:
                self.passed_over[rung] = describe(error)
                self._awaits_build |= isinstance(error, NotBuiltError)
        self.runner = runner
        if runner is None and "cpu" in self.passed_over and not (self.step_downs or "cpu" in self._leave_out):
            given = f" with the inputs {self._plan.settings.inputs}" if self._plan.settings.inputs else ""
            raise ModelError(f"ONNX Runtime cannot run {self._plan.spec.path}{given}: {self.passed_over['cpu']}")
        self._require_runner()
        if self._workload != "few":
            self.warm_up()

    def _open(self, rung: str) -> Runner:
        if rung in self._leave_out:
            raise ProviderError(self._leave_out[rung])
        if not self._file_is_unchanged():
            raise ProviderError(f"{self._plan.spec.path} has changed since it was loaded; start again to use it")
        plan = self._plan.but(rung=rung, device_id=self._device_id or chosen_device(self._plan.settings, rung))
        check_available(plan)
        if rung in GPU_RUNGS:
            from .backends.choose import choose_plan

            plan, verdict = choose_plan(plan, may_build=self._workload == "serve", may_tune=not self._raw_input)
            runner = open_runner(plan)
            runner.notes += verdict.notes
            proof = Proof(runner)
            proof.expected = None if verdict.expected is None else np.array(verdict.expected)
        else:
            runner = open_runner(plan)
            proof = Proof(runner, photos=1)
        self._check_classes(self._prove(proof, plan))
        self._proof = proof
        return runner

    def _file_is_unchanged(self) -> bool:
        return file_identity(self._plan.spec.path) == self._file

    def _prove(self, proof: Proof, plan: Plan) -> int:
        """Returns the number of classes. On the CPU a proof takes as long as a photo, so short runs remember it."""
        facts = (plan.spec.model_dump(exclude={"labels", "wordnet_ids"}), plan.settings.model_dump())
        note = plan.cache_dir / "proofs" / f"cpu-{cache_key(*facts, onnxruntime.__version__)}.json"
        remembers = plan.rung == "cpu" and self._workload == "few"
        if remembers and isinstance(classes := read_note(note), int):
            return classes
        start = time.perf_counter()
        photos, classes = proof.one_by_one().shape
        self.seconds_per_image = (time.perf_counter() - start) / photos
        if remembers:
            write_note(note, classes)
        return int(classes)

    def _check_classes(self, classes: int) -> None:
        spec, self.classes = self._plan.spec, classes
        if classes == 1 and spec.activation == "softmax":
            raise ModelError(
                f"{spec.name} has one output, which softmax would always score 1; pass --activation sigmoid"
            )
        if spec.labels and len(spec.labels) != classes:
            raise ModelError(
                f"{spec.name} has {classes} outputs but {len(spec.labels)} labels, so names would be shifted; "
                "pass --labels with one name for each output (a leading 'background' is the usual difference)"
            )

    def _announce(self) -> None:
        """One line if the host or the ladder promised more than we got, and none otherwise."""
        runner, name = self._require_runner(), self._plan.spec.name
        rung, host = runner.plan.rung, driver() if self.passed_over.keys() & GPU_RUNGS else None
        has_gpu = host is not None and bool(host.gpus or host.gpu_unreachable)
        missed = {
            higher: reason
            for higher, reason in self.passed_over.items()
            if higher not in GPU_RUNGS or (has_gpu and rung not in GPU_RUNGS)
        }
        if missed:
            higher, reason = missed.popitem()
            unused = "the GPU is not used" if higher in GPU_RUNGS else f"{higher} is not used"
            logger.warning("%s, and %s runs on %s: %s. See `classify doctor`.", unused, name, rung, reason)
        elif self._awaits_build:
            logger.info("%s runs on %s and not on TensorRT: %s", name, rung, self.passed_over["tensorrt"])
        for note in runner.all_notes():
            logger.info("%s: %s", name, note)
        self._announced = True


def check_available(plan: Plan) -> None:
    """Raises the reason why a rung cannot work on this host, where that shows without trying."""
    if plan.rung in GPU_RUNGS and driver().problem:
        raise ProviderError(str(driver().problem))
    if provider_name(plan.rung) not in onnxruntime.get_available_providers():
        package = {"openvino": "onnxruntime-openvino", "directml": "onnxruntime-directml"}.get(plan.rung)
        package = "onnxruntime-gpu" if plan.rung in GPU_RUNGS else package or f"a build that has {plan.rung}"
        raise ProviderError(
            f"the installed ONNX Runtime has no {provider_name(plan.rung)}; "
            f"`pip uninstall onnxruntime onnxruntime-gpu`, then install {package}"
        )
    if plan.rung in GPU_RUNGS:
        from .backends.choose import check_installation

        check_installation(plan.rung, plan.device_id)
