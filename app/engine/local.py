"""The engine in this process: decoder threads feed the one batcher, which feeds the runtime."""

import atexit
import copy
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..backends.ort.providers import GPU_RUNGS
from ..backends.ort.runner import Runner
from ..backends.ort.session import describe
from ..config.settings import Limits, ModelSettings
from ..core.spec import ModelSpec
from ..errors import ClassifyError, ImageError
from ..gpu.driver import ask_for_more_work_queues
from ..heads.registry import open_heads
from ..runtime import RetryError, Runtime, Workload
from ..system.tuning import tune_allocator
from .decode_pool import Decoders, cpu_decoder_count
from .delivery import FinishedBatch
from .future import Future
from .interface import EngineStatus
from .items import Item
from .queues import Backlog, Job

if TYPE_CHECKING:
    from ..gpu.decoding import DeviceDecoding

logger = logging.getLogger(__name__)

MANY_IMAGES = 64
"""From this many on, if they queue up, warming up large batches and the hardware decoder pays."""
_SPEED_WINDOW_SECONDS = 2.0
# A GPU is at full speed from this batch size on, so such a batch may queue behind the one that runs.
_AHEAD_IMAGES = 32


class _Batch(NamedTuple):
    jobs: list[Job]
    pictures: list[Any]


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
        if workload != "few":
            ask_for_more_work_queues()
        self._spec = spec
        self._limits = limits
        self._workload = workload
        self._on_batch = on_batch
        self._backlog = Backlog()
        self._heads = open_heads(spec)
        self._device: DeviceDecoding | None = None
        self._undelivered: FinishedBatch | None = None
        self._ahead: _Batch | None = None
        self._running = 0
        self._images_seen = 0
        self._busy_since: float | None = None
        self._failure: ImageError | None = None
        self._loaded: futures.Future[None] = futures.Future()

        def work() -> None:
            try:
                self._runtime = Runtime(
                    spec, settings, cache_dir, workload=workload, leave_out=leave_out, device_id=device_id
                )
                assert self._runtime.runner is not None
                self._decoders = Decoders(self._backlog, self._runtime.runner.plan, limits)
                self._adopt(self._runtime.runner)
            except BaseException as error:
                self._loaded.set_exception(error)
                return
            self._loaded.set_result(None)
            self._serve_batches()

        self._thread = threading.Thread(target=work, name="classify-model", daemon=True)
        self._thread.start()
        # A thread that is inside native code when the interpreter ends aborts the process.
        atexit.register(self._abandon)
        if self._loaded.exception():
            atexit.unregister(self._abandon)
            self._loaded.result()

    def submit(self, items: Sequence[Item]) -> list[Future]:
        return self._backlog.add(items)

    def status(self) -> EngineStatus:
        runner, runtime, device = self._runner, self._runtime, self._device
        starts = [start for start in (self._busy_since, *self._decoders.busy_since.copy().values()) if start]
        hardware = device is not None and device.has_hardware
        return EngineStatus(
            provider=None if self._failure else runner.plan.rung,
            on_gpu=runner.plan.rung in GPU_RUNGS,
            precision=runner.plan.precision,
            passed_over=dict(runtime.passed_over),
            notes=runner.all_notes() + ([f"the CPU decodes: {device.problem}"] if device and device.problem else []),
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
        # Shutting the decoders down can hang once the GPU is lost, so after any failure they are left as they are.
        if not (self._failure or self._decoders.gpu_failed):
            if self._device:
                self._device.close()
            self._runtime.close()

    def _abandon(self) -> None:
        self._failure = ImageError("unavailable", "the program is ending")
        if not self._loaded.exception():  # waits, if Ctrl-C came while it loaded
            self.close()

    def _adopt(self, runner: Runner) -> None:
        """Fit the decoders to the rung now in use."""
        self._runner = runner
        self._seconds_per_image = self._runtime.seconds_per_image
        # An earlier one is left unclosed, as in `close`.
        self._device = None
        threads = cpu_decoder_count(runner.plan.rung in GPU_RUNGS, self._workload == "serve")
        if runner.plan.tuned and self._workload != "few":
            from ..gpu.decoding import DeviceDecoding

            tune_allocator()
            self._heads = open_heads(self._spec, feeds_a_gpu=True)
            self._device = DeviceDecoding(runner.plan, self._limits, threads)
        usable = self._device if self._device and self._device.can_resize else None
        self._decoders.start(threads, runner.max_batch_size, usable)

    def _serve_batches(self) -> None:
        while batch := self._ahead or self._take(wait=self._undelivered is None):
            self._ahead, self._running = None, len(batch.jobs)
            try:
                if batch.jobs:
                    self._run(batch)
                else:
                    self._deliver()
            except Exception as error:
                self._fail(batch.jobs, error)
            self._running, self._busy_since = 0, None
            del batch  # or an idle engine would keep its last images alive

    def _take(self, wait: bool) -> _Batch | None:
        taken = self._backlog.take_batch(self._best_count, wait)
        if taken is None:
            return None
        jobs = [job for job in taken if job.future.outcome is None]
        return _Batch(jobs, [job.picture for job in jobs])

    def _best_count(self, waiting: int) -> int:
        cold = self._workload == "few" and self._runner.plan.rung in GPU_RUNGS
        return (self._spec.fixed_batch_size or 1) if cold else self._runner.best_count(waiting)

    def _run(self, batch: _Batch) -> None:
        if self._failure:
            raise self._failure
        jobs = batch.jobs
        self._images_seen += len(jobs)
        if self._workload == "few" and len(self._backlog) > 1 and self._images_seen + len(self._backlog) > MANY_IMAGES:
            self._deliver()
            self._workload = "many"
            self._runtime.seconds_per_image = self._seconds_per_image
            self._runtime.warm_up()
            self._adopt(self._runtime.runner or self._runner)
        if len(jobs) > self._runner.max_batch_size or self._any_stranded(batch):
            self._requeue(jobs)
            return
        provider, start = self._runner.plan.rung, time.perf_counter()
        self._busy_since = time.monotonic()

        def meanwhile() -> None:
            self._deliver()
            self._launch_ahead(until=start + len(jobs) * self._seconds_per_image / 2)

        try:
            outputs = self._runtime.run(batch.pictures, jobs[0].item.inputs, meanwhile)
        except RetryError as retry:
            for job in jobs:
                job.batch_limit = retry.at_most
            if self._runtime.runner is not self._runner:
                self._adopt(self._runtime.runner or self._runner)
            self._requeue(jobs)
        except ImageError as error:
            jobs[0].future.resolve(copy.copy(error))  # without its traceback, which holds the batch
        else:
            seconds = time.perf_counter() - start
            self._undelivered = FinishedBatch(jobs, {self._spec.output.name: outputs}, provider, start, seconds)
            self._note_speed(len(jobs), seconds)

    def _launch_ahead(self, until: float) -> None:
        """Keeps the GPU busy while this thread waits for the GIL between batches."""
        runner = self._runner
        if not runner.can_launch_ahead or self._workload == "few":
            return
        if self._backlog.wait_for_decoded(min(_AHEAD_IMAGES, runner.max_batch_size), until - time.perf_counter()):
            self._ahead = self._take(wait=False)
            if self._ahead and self._ahead.jobs:
                runner.launch_ahead(self._ahead.pictures, self._ahead.jobs[0].item.inputs)

    def _any_stranded(self, batch: _Batch) -> bool:
        """Whether pictures lie on a GPU that we have stepped down from."""
        left_the_gpu = self._runtime.step_downs > 0 and not self._runner.plan.tuned
        return left_the_gpu and not all(isinstance(picture, np.ndarray) for picture in batch.pictures)

    def _requeue(self, jobs: list[Job]) -> None:
        for job in jobs:
            if not (self._runner.plan.tuned or isinstance(job.picture, np.ndarray)):
                job.picture = None
        self._backlog.put_back(jobs)

    def _note_speed(self, count: int, seconds: float) -> None:
        if self._on_batch:
            self._on_batch(count, seconds)
        # Small batches on an idle GPU say nothing about what it can do.
        if count == self._runner.max_batch_size or self._runner.plan.rung not in GPU_RUNGS:
            weight = min(0.5, max(seconds / _SPEED_WINDOW_SECONDS, 0.01))
            self._seconds_per_image += weight * (seconds / count - self._seconds_per_image)

    def _deliver(self) -> None:
        """Read out the last batch. On a GPU this happens while the next one runs."""
        finished, self._undelivered = self._undelivered, None
        if finished is not None:
            try:
                finished.deliver(self._heads)
            except Exception as error:
                self._fail(finished.jobs, error)

    def _fail(self, batch: list[Job], error: Exception) -> None:
        """No future may be left waiting, whatever went wrong."""
        if isinstance(error, ClassifyError):
            self._failure = failure = ImageError("unavailable", error.message)
        else:
            logger.error("a batch failed unexpectedly", exc_info=error)
            failure = ImageError("inference_failed", describe(error))
        for job in batch:
            job.future.resolve(failure)
