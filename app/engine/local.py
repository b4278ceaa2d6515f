"""The engine runs in this process here. Decoder threads feed the one batcher, which feeds the runtime."""

import atexit
import copy
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path

import numpy as np

from ..backends.backend import Batch, Runner
from ..backends.gains import missing_gains
from ..backends.rungs import REFERENCE
from ..config.settings import Limits, ModelSettings
from ..core.allocator import tune_allocator
from ..core.failures import describe
from ..core.spec import ModelSpec
from ..errors import ClassifyError, ConfigError, ImageError
from ..heads.head import RunningModel
from ..heads.registry import HeadOptions, open_heads
from ..runtime import Launched, RetryError, Runtime, RuntimeOptions
from .decode_pool import DecodePool, cpu_decoder_count
from .delivery import FinishedBatch, heads_asked_by
from .future import Future
from .items import Item
from .picture_stage import PictureStage
from .protocol import EngineStatus, Gain
from .queues import PendingImage, Queues
from .short_path import ShortPath

logger = logging.getLogger(__name__)

MANY_IMAGES = 64
"""Once this many images have queued up, it pays to warm up large batches and the GPU's decoders."""
# A GPU is at full speed from this batch size on, so such a batch may queue behind the one that runs.
_AHEAD_IMAGES = 32


class LocalEngine:
    def __init__(
        self,
        spec: ModelSpec,
        settings: ModelSettings,
        limits: Limits,
        cache_dir: Path,
        options: RuntimeOptions,
        *,
        on_batch: Callable[[int, float], None] | None = None,
    ) -> None:
        """Block until a rung has passed its check. `on_batch` hears each batch's size and seconds."""
        self._limits, self._on_batch = limits, on_batch
        self._queues = Queues()
        self._pool = DecodePool(self._queues, limits)
        self._pictures = PictureStage(self._queues, limits, spec.recipe.bit_depth, lambda: self._runner.max_batch_size)
        self._undelivered: FinishedBatch | None = None
        self._ahead: tuple[list[PendingImage], Launched] | None = None
        self._overflowed: deque[PendingImage] = deque()
        self._may_hold_device_pictures = False
        self._running = self._images_seen = 0
        self._failure: ImageError | None = None
        self._refusal: ConfigError | None = None
        self._loaded: futures.Future[None] = futures.Future()
        self._closing, self._pid = threading.Lock(), os.getpid()

        def work() -> None:
            try:
                self._runtime = Runtime(spec, settings, cache_dir, options, self._pool.leave_device)
                self._adopt(self._runtime.runner)
            except BaseException as error:
                self._loaded.set_exception(error)
                return
            self._loaded.set_result(None)
            while self._run_next():
                self._running = 0

        self._thread = threading.Thread(target=work, name="classify-model", daemon=True)
        self._thread.start()
        # A thread that is inside native code when the interpreter ends aborts the process.
        atexit.register(self._abandon)
        if self._loaded.exception():
            atexit.unregister(self._abandon)
            self._loaded.result()
        if self._refusal:
            self.close()
            raise self._refusal
        self.short_path = ShortPath(
            self._queues,
            self._pool,
            self._runtime,
            self._batch_of,
            self._deliver_elsewhere,
            lambda: self._failure is not None,
        )

    def submit(self, items: Sequence[Item]) -> list[Future]:
        picture_heads = self._picture_head_names
        for item in items:
            if not picture_heads.isdisjoint(item.heads):
                return self._pictures.submit(items, {name: self._heads[name] for name in picture_heads})
        return self._queues.add(items)

    @property
    def takes_device_pictures(self) -> bool:
        return self._runner.takes_device_pictures

    def needs_picture(self, heads: HeadOptions) -> bool:
        """Tell whether an image goes on to other threads after the model, where it may stay for seconds."""
        return not self._picture_head_names.isdisjoint(heads)

    def status(self) -> EngineStatus:
        runner, runtime, problem = self._runner, self._runtime, self._pool.decoders.problem
        starts = [start for start in (runtime.busy_since, *self._pool.busy_since) if start]
        missing = missing_gains(runner, self._pool.decoders, runtime.lost, few=runtime.workload == "few")
        return EngineStatus(
            provider=None if self._failure else runner.plan.rung,
            on_gpu=runner.plan.on_gpu,
            precision=runner.plan.precision,
            passed_over=dict(runtime.passed_over),
            notes=runtime.notes + ([f"the CPU decodes: {problem}"] if problem else []),
            tuned=runner.plan.tuned,
            decoder=self._pool.name,
            classes=runtime.classes,
            max_batch_size=runner.max_batch_size,
            step_downs=runtime.step_downs,
            images_per_second=1 / max(runtime.seconds_per_image, 1e-6),
            queued_images=len(self._queues) + self._running + self.short_path.running,
            decodes_on_device=bool(self._pool.decoders.accelerators),
            busy_seconds=time.monotonic() - min(starts) if starts else 0.0,
            gains={name: Gain(why_not is None, why_not) for name, why_not in missing.items()},
            memory_shortage=runtime.memory_shortage,
        )

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # Its threads did not survive the fork.
        self._pictures.close()
        with self._closing:
            if self._thread.is_alive():
                self._queues.close()
                self._thread.join()
                self._pool.stop()
                # Shutting a decoder down can hang once its GPU is lost.
                if not (self._failure or self._pool.device_failed):
                    for decoder in (*self._pool.decoders.accelerators, *self._pool.decoders.cpu):
                        decoder.close()
                    self._runtime.close()
        atexit.unregister(self._abandon)

    def _abandon(self) -> None:
        self._failure = ImageError("unavailable", "the program is ending")
        if not self._loaded.exception():  # This waits if Ctrl-C came while the model loaded.
            self.close()

    def _adopt(self, runner: Runner) -> None:
        """Fit the decoders and the heads to the rung and the workload."""
        workload = self._runtime.workload
        threads = cpu_decoder_count(runner.leaves_cpus_free, workload == "serve")
        insists = self._runtime.must_decode_on_device
        self._pool.leave_device()
        on_device = runner.open_decoders(self._limits, threads) if insists or workload != "few" else None
        if insists and not (on_device and on_device.accelerators):
            cause = on_device.problem if on_device else "the model does not run on a GPU's tuned path"
            fault = f"--decoder {runner.plan.settings.decoder} cannot be used"
            if self._loaded.done() or not self._runtime.owes_the_device:
                logger.warning("%s, so the CPU decodes: %s", fault, cause)
            else:
                self._refusal = ConfigError(f"{fault}: {cause}; see `classify doctor`, or use --decoder auto")
        if on_device:
            tune_allocator()
        spec = runner.plan.spec
        self._may_hold_device_pictures |= runner.takes_device_pictures
        heads = open_heads(RunningModel(spec, self._runtime.why_no_added_outputs))
        self._runner, self._heads = runner, heads
        self._picture_head_names = frozenset(name for name, head in heads.items() if head.needs_picture)
        added = {name: spec.extra_outputs.get(head.added_output) for name, head in heads.items() if head.added_output}
        self._heads_of_added_outputs = frozenset(added)
        self._optional = {name: output for name, output in added.items() if output and output in spec.optional_outputs}
        self._pool.start(runner.plan, threads, runner.max_batch_size, on_device)

    def _run_next(self) -> bool:
        """Run the next batch. Return False once the engine is closed and has nothing left."""
        while self._overflowed and not self._ahead:
            self._rerun(self._overflowed.popleft())
        jobs, launched = self._ahead or (self._take(wait=self._undelivered is None), None)
        self._ahead = None
        if jobs is None:
            return False
        self._running = len(jobs)
        try:
            if jobs:
                self._run(jobs, launched)
            else:
                self._deliver()
        except Exception as error:
            self._fail(jobs, error)
        return True

    def _take(self, wait: bool) -> list[PendingImage] | None:
        taken = self._queues.take_batch(self._runtime.best_count, wait)
        return taken and [job for job in taken if job.future.outcome is None]

    def _run(self, jobs: list[PendingImage], launched: Launched | None) -> None:
        if self._failure:
            raise self._failure
        if self._runtime.workload == "few":
            self._grow_if_busy(len(jobs))
        if not self._runtime.has_tried_to_expose and self._heads_of_added_outputs & heads_asked_by(jobs):
            self._deliver()
            self._runtime.expose()
            self._adopt(self._runtime.runner)
        start = time.perf_counter()
        if not (launched := launched or self._launch(jobs)):
            return
        self._deliver()
        self._launch_ahead(until=start + len(jobs) * self._runtime.seconds_per_image / 2)
        compared = self._runtime.is_comparing
        try:
            outputs = self._runtime.wait(launched)
        except RetryError as retry:
            self._retry(jobs, retry)
        except ImageError as error:
            jobs[0].future.resolve(copy.copy(error))  # The copy has no traceback, which would hold the batch.
        else:
            seconds = time.perf_counter() - start
            rung, may_overflow = self._runner.plan.rung, self._runtime.may_overflow
            self._undelivered = FinishedBatch(jobs, outputs, rung, start, seconds, may_overflow)
            if not compared:
                self._note_speed(len(jobs), seconds)
            elif self._on_batch:
                self._on_batch(len(jobs), seconds)

    def _rerun(self, job: PendingImage) -> None:
        """Answer an image that has overflowed in fp16."""
        self._deliver()  # The runner, and with it the heads, may be about to change.
        start = time.perf_counter()
        try:
            if self._failure:
                raise self._failure
            try:
                outputs = self._runtime.rerun(self._batch_of([job]))
            except RetryError as retry:
                self._retry([job], retry)
            except ImageError as error:
                job.future.resolve(copy.copy(error))
            else:
                FinishedBatch([job], outputs, REFERENCE, start, time.perf_counter() - start).deliver(self._heads)
        except Exception as error:
            self._fail([job], error)

    def _retry(self, jobs: list[PendingImage], retry: RetryError) -> None:
        for job in jobs:
            job.batch_limit = retry.at_most
        if self._runtime.runner is not self._runner:
            self._adopt(self._runtime.runner)
        self._requeue(jobs)

    def _grow_if_busy(self, count: int) -> None:
        self._images_seen += count
        if len(self._queues) > 1 and self._images_seen + len(self._queues) > MANY_IMAGES:
            self._deliver()
            self._runtime.warm_up()
            self._adopt(self._runtime.runner)

    def _launch(self, jobs: list[PendingImage]) -> Launched | None:
        """Start a batch, or queue it again and return None if it is too large or lies on a device that we left."""
        left_the_device = self._may_hold_device_pictures and not self._runner.takes_device_pictures
        stranded = left_the_device and not all(isinstance(job.picture, np.ndarray) for job in jobs)
        if stranded or len(jobs) > self._runner.max_batch_size:
            self._requeue(jobs)
            return None
        return self._runtime.launch(self._batch_of(jobs))

    def _batch_of(self, jobs: list[PendingImage]) -> Batch:
        asked = heads_asked_by(jobs) & self._optional.keys() if self._optional else ()
        also_read = frozenset(self._optional[head] for head in asked)
        pictures = [job.picture for job in jobs if job.picture is not None]
        return Batch(pictures, jobs[0].item.inputs, jobs[0].item.recipe, also_read)

    def _launch_ahead(self, until: float) -> None:
        """Keep the GPU busy while this thread waits for the GIL between batches."""
        runner = self._runner
        if not runner.can_launch_ahead or self._runtime.workload == "few" or self._overflowed:
            return
        ready = self._queues.wait_for_decoded(min(_AHEAD_IMAGES, runner.max_batch_size), until - time.perf_counter())
        if ready and (jobs := self._take(wait=False)) and (launched := self._launch(jobs)):
            self._ahead = jobs, launched

    def _requeue(self, jobs: list[PendingImage]) -> None:
        for job in jobs:
            if not (self._runner.takes_device_pictures or isinstance(job.picture, np.ndarray)):
                job.picture = None
        self._queues.put_back(jobs)

    def _note_speed(self, count: int, seconds: float) -> None:
        if self._on_batch:
            self._on_batch(count, seconds)
        self._runtime.note_speed(count, seconds)

    def _deliver(self) -> None:
        """Read out the last batch. On a GPU this happens while the next one runs."""
        finished, self._undelivered = self._undelivered, None
        if finished is not None:
            try:
                self._overflowed += finished.deliver(self._heads)
            except Exception as error:
                self._fail(finished.jobs, error)

    def _deliver_elsewhere(self, finished: FinishedBatch) -> None:
        """Read out a batch of the short path, which deals with its own failures and overflows."""
        self._note_speed(len(finished.jobs), finished.seconds)
        finished.deliver(self._heads)

    def _fail(self, batch: list[PendingImage], error: Exception) -> None:
        """Give every image of a batch an error, since no future may be left waiting."""
        if isinstance(error, ClassifyError):
            self._failure = failure = ImageError("unavailable", error.message)
        else:
            logger.error("a batch failed unexpectedly", exc_info=error)
            failure = ImageError("inference_failed", describe(error))
        for job in batch:
            job.future.resolve(failure)
