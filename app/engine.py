"""The engine in this process: decoder threads feed the one batcher, which feeds the runtime."""

import atexit
import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .backlog import Backlog, Job
from .config import Limits, ModelSettings
from .decoders import Decoders, cpu_decoder_count
from .errors import ClassifyError, ImageError
from .providers import GPU_RUNGS
from .readout import to_scores, top_classes
from .runner import Outputs, Runner
from .runtime import RetryError, Runtime, Workload
from .seam import Answer, EngineStatus, Item, Outcome
from .session import describe
from .spec import ModelSpec

if TYPE_CHECKING:
    from .gpu.decoding import DeviceDecoding

logger = logging.getLogger(__name__)

MANY_IMAGES = 64
"""From here on, warming up large batches and the hardware decoder pays."""
_SPEED_WINDOW_SECONDS = 2.0
_GPU_SWITCH_SECONDS = 0.0005


class LocalEngine:
    def __init__(
        self,
        spec: ModelSpec,
        settings: ModelSettings,
        limits: Limits,
        cache_dir: Path,
        *,
        workload: Workload = "many",
        leave_out: Mapping[str, str] | None = None,
        device_id: int | None = None,
        on_batch: Callable[[int, float], None] | None = None,
    ) -> None:
        """Blocks until a rung is proved. `on_batch` hears each batch's size and seconds."""
        self._spec = spec
        self._limits = limits
        self._workload = workload
        self._on_batch = on_batch
        self._backlog = Backlog()
        self._device: DeviceDecoding | None = None
        self._undelivered: tuple[list[Job], Outputs, str, float, float] | None = None
        self._running = 0
        self._busy_since: float | None = None
        self._failure: ImageError | None = None
        loaded: Future[None] = Future()

        def work() -> None:
            try:
                self._runtime = Runtime(
                    spec, settings, cache_dir, workload=workload, leave_out=leave_out, device_id=device_id
                )
                assert self._runtime.runner is not None
                self._decoders = Decoders(self._backlog, self._runtime.runner.plan, limits)
                self._adopt(self._runtime.runner)
            except BaseException as error:
                loaded.set_exception(error)
                return
            loaded.set_result(None)
            self._serve_batches()

        self._thread = threading.Thread(target=work, name="classify-model", daemon=True)
        self._thread.start()
        loaded.result()
        # A thread that is inside native code when the interpreter ends aborts the process.
        atexit.register(self._abandon)

    def submit(self, items: Sequence[Item]) -> list[Future[Outcome]]:
        return self._backlog.add(items)

    def status(self) -> EngineStatus:
        runner, runtime, device = self._runner, self._runtime, self._device
        starts = [start for start in (self._busy_since, *self._decoders.busy_since.copy().values()) if start]
        hardware = device is not None and device.has_hardware
        return EngineStatus(
            provider=None if self._failure else runner.plan.rung,
            precision=runner.plan.precision,
            passed_over=dict(runtime.passed_over),
            notes=runner.notes + ([f"the CPU decodes: {device.problem}"] if device and device.problem else []),
            tuned=runner.plan.tuned,
            decoder="hardware+cpu" if hardware else "cpu",
            classes=runtime.classes,
            max_batch_size=runner.max_batch_size,
            step_downs=runtime.step_downs,
            images_per_second=1 / max(self._seconds_per_image, 1e-6),
            queued_images=len(self._backlog) + self._running,
            busy_seconds=time.monotonic() - min(starts) if starts else 0.0,
        )

    def close(self) -> None:
        atexit.unregister(self._abandon)
        self._backlog.close()
        self._thread.join()
        self._decoders.stop()
        if self._device:
            self._device.close()

    def _abandon(self) -> None:
        self._failure = ImageError("unavailable", "the program is ending")
        self.close()

    def _adopt(self, runner: Runner) -> None:
        """Fit the decoders to the rung now in use."""
        self._runner = runner
        self._seconds_per_image = self._runtime.seconds_per_image
        self._device = None
        threads = cpu_decoder_count(runner.plan.rung in GPU_RUNGS, self._workload == "serve")
        if runner.plan.tuned and self._workload != "few":
            from .gpu.decoding import DeviceDecoding

            self._device = DeviceDecoding(runner.plan, self._limits, threads)
            # By default a thread may keep the interpreter for 5 ms, while the GPU waits for its next batch.
            sys.setswitchinterval(min(sys.getswitchinterval(), _GPU_SWITCH_SECONDS))
        usable = self._device if self._device and self._device.can_resize else None
        self._decoders.start(threads, runner.max_batch_size, usable)

    def _serve_batches(self) -> None:
        while (batch := self._backlog.take_batch(self._best_count, wait=self._undelivered is None)) is not None:
            batch = [job for job in batch if not job.future.cancelled()]
            self._running = len(batch)
            try:
                if batch:
                    self._run(batch)
                else:
                    self._deliver()
            except Exception as error:
                self._fail(batch, error)
            self._running, self._busy_since = 0, None
            del batch  # or an idle engine would keep its last images alive

    def _best_count(self, waiting: int) -> int:
        cold = self._workload == "few" and self._runner.plan.rung in GPU_RUNGS
        return (self._spec.fixed_batch_size or 1) if cold else self._runner.best_count(waiting)

    def _run(self, batch: list[Job]) -> None:
        if self._failure:
            raise self._failure
        if self._workload == "few" and len(self._backlog) >= MANY_IMAGES:
            self._deliver()
            self._workload = "many"
            self._runtime.warm_up()
            self._adopt(self._runtime.runner or self._runner)
        if self._runtime.step_downs:
            batch = self._on_the_host(batch)
            if not batch:
                return
        provider, start = self._runner.plan.rung, time.perf_counter()
        self._busy_since = time.monotonic()
        try:
            outputs = self._runtime.run([job.picture for job in batch], batch[0].item.inputs, self._deliver)
        except RetryError as retry:
            for job in batch:
                job.batch_limit = retry.at_most
            self._backlog.put_back(decoded=batch)
            if self._runtime.runner is not self._runner:
                self._adopt(self._runtime.runner or self._runner)
        except ImageError as error:
            batch[0].resolve(error)
        else:
            seconds = time.perf_counter() - start
            self._undelivered = batch, outputs, provider, start, seconds
            self._note_speed(len(batch), seconds)

    def _on_the_host(self, batch: list[Job]) -> list[Job]:
        """Pictures on a GPU that we have stepped down from are decoded again."""
        if self._runner.plan.tuned:
            return batch
        stranded = [job for job in batch if not isinstance(job.picture, np.ndarray)]
        for job in stranded:
            job.picture = None
        kept = [job for job in batch if job.picture is not None]
        self._backlog.put_back(to_decode=stranded)
        return kept

    def _note_speed(self, count: int, seconds: float) -> None:
        if self._on_batch:
            self._on_batch(count, seconds)
        # Small batches on an idle GPU say nothing about what it can do.
        if count == self._runner.max_batch_size or self._runner.plan.rung not in GPU_RUNGS:
            weight = min(0.5, max(seconds / _SPEED_WINDOW_SECONDS, 0.01))
            self._seconds_per_image += weight * (seconds / count - self._seconds_per_image)

    def _deliver(self) -> None:
        """Read out the last batch. On a GPU this happens while the next one runs."""
        if self._undelivered is None:
            return
        (batch, outputs, provider, start, seconds), self._undelivered = self._undelivered, None
        try:
            with np.errstate(all="ignore"):
                finite = np.asarray(np.isfinite(outputs).all(axis=1)).tolist()
                top_k = max(job.item.top_k for job in batch)
                indices, scores = (
                    part.tolist() for part in top_classes(to_scores(outputs, self._spec.activation), top_k)
                )
            for row, job in enumerate(batch):
                item = job.item
                if not finite[row]:
                    job.resolve(ImageError("inference_failed", _NOT_FINITE))
                    continue
                job.resolve(
                    Answer(
                        provider,
                        indices[row][: item.top_k],
                        scores[row][: item.top_k],
                        outputs[row].tolist() if item.logits else None,
                        np.asarray(job.picture) if item.keep_picture else None,
                        start - job.submitted_at - job.decode_seconds,
                        job.decode_seconds,
                        seconds,
                    )
                )
        except Exception as error:
            self._fail(batch, error)

    def _fail(self, batch: list[Job], error: Exception) -> None:
        """No future may be left waiting, whatever went wrong."""
        if isinstance(error, ClassifyError):
            self._failure = failure = ImageError("unavailable", error.message)
        else:
            logger.error("a batch failed unexpectedly", exc_info=error)
            failure = ImageError("inference_failed", describe(error))
        for job in batch:
            job.resolve(failure)


_NOT_FINITE = "the model's output holds NaN or infinity; check its recipe and further inputs, or try --precision fp32"
