"""Under light traffic, one thread decodes the images, runs the model and reads its outputs.

The engine's own threads hand each batch on three times, and each then has to wake and to win the GIL. For the small
batches of ordinary traffic that takes longer than the GPU's work. This thread never waits for the decoder: the model is
queued behind it, and the batch before is answered while the GPU works on both.
"""

import logging
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from ..backends.backend import Batch
from ..config.settings import MIB
from ..core.failures import describe
from ..images.decoders.decoder import Decoder
from ..runtime import Launched, Runtime
from .decode_pool import DecodePool
from .delivery import FinishedBatch
from .items import Item, is_baseline_jpeg
from .queues import PendingImage, Queues

logger = logging.getLogger(__name__)

# A larger file or a slower model would hold the caller up, and gains little. The seconds are per image of a full batch.
_QUICK_BYTES, _QUICK_SECONDS = MIB, 0.0005
# With more than this waiting, batches are full and several decoders at once are faster.
_MOST_BATCHES, _MOST_BYTES = 3, 48 * MIB
_IMAGES_IN_MEAN = 32
_PAUSE_SECONDS = 0.25
"""The threads keep the work for this long after a flood or a failure, since each change leaves the GPU idle."""
_HANDOVER_SECONDS = 0.005


class _BatchUnderWay(NamedTuple):
    jobs: list[PendingImage]
    launched: Launched
    started_at: float


class ShortPath:
    """One thread calls `choose` before it submits images, and then `step` for as long as the path `is_open`.

    Images go through the engine's queues as usual, so the CPU's decoders keep the files that a GPU does not take.
    """

    def __init__(
        self,
        queues: Queues,
        pool: DecodePool,
        runtime: Runtime,
        batch_of: Callable[[list[PendingImage]], Batch],
        deliver: Callable[[FinishedBatch], object],
        has_failed: Callable[[], bool],
    ) -> None:
        self._queues, self._pool, self._runtime = queues, pool, runtime
        self._batch_of, self._deliver, self._has_failed = batch_of, deliver, has_failed
        self._decoder: Decoder | None = None
        self._under_way: _BatchUnderWay | None = None
        self._unconfirmed: Callable[[], None] | None = None
        self._mean_bytes = self._paused_until = 0.0

    @property
    def is_open(self) -> bool:
        return self._decoder is not None

    @property
    def running(self) -> int:
        under_way = self._under_way
        return len(under_way.jobs) if under_way else 0

    def choose(self, items: Sequence[Item]) -> None:
        """Open or close the path, as suits these encoded images and those that already wait."""
        sizes, held = [len(item.image) for item in items], len(self._queues) + self.running
        self._mean_bytes += (sum(sizes) - len(sizes) * self._mean_bytes) / (len(sizes) + _IMAGES_IN_MEAN)
        count, most = held + len(items), _MOST_BATCHES * self._runtime.runner.max_batch_size
        if count > most or count * self._mean_bytes > _MOST_BYTES or max(sizes) > _QUICK_BYTES:
            if count > 1:
                self._pause()
        elif not self._decoder and any(map(is_baseline_jpeg, items)) and self._may_open():
            self._open()

    def step(self) -> None:
        """Decode and launch whatever waits, and then answer the batch before it. With nothing left, close the path."""
        if not self._decoder:
            return
        self._confirm()
        if (taken := self._queues.take_on_loan(self._decoder)) is None:
            self._pause()
            return
        if taken:
            self._unconfirmed = self._pool.process(self._decoder, True, taken, waits=False)
        earlier, self._under_way = self._under_way, self._launch()
        if earlier and not self._finish(earlier):
            self._pause()
        elif not (self._under_way or taken):
            self._close()

    def _may_open(self) -> bool:
        runtime, runner = self._runtime, self._runtime.runner
        if perf_counter() < self._paused_until or self._has_failed():
            return False
        if runtime.is_comparing or not (runner.can_change_threads and runner.can_launch_ahead):
            return False
        is_quick = runtime.seconds_per_image * (runner.plan.spec.fixed_batch_size or 1) < _QUICK_SECONDS
        return is_quick and bool(self._pool.decoders.accelerators)

    def _open(self) -> None:
        # The model's thread may have two batches to finish.
        batch_seconds = self._runtime.runner.max_batch_size * self._runtime.seconds_per_image
        self._decoder = self._queues.start_loan(_HANDOVER_SECONDS + 2 * batch_seconds)
        # That thread may have changed the runner before it came to rest.
        if not (self._decoder and self._may_open()):
            self._pause()

    def _pause(self) -> None:
        self._paused_until = perf_counter() + _PAUSE_SECONDS
        self._close()

    def _confirm(self) -> None:
        confirm, self._unconfirmed = self._unconfirmed, None
        if confirm:
            confirm()

    def _close(self) -> None:
        self._confirm()
        last, self._under_way = self._under_way, None
        if last:
            self._finish(last)
        if self._decoder:
            self._decoder = None
            self._queues.end_loan()

    def _launch(self) -> _BatchUnderWay | None:
        taken = self._queues.take_batch(self._runtime.best_count, wait=False, on_loan=True)
        if not (jobs := [job for job in taken or () if job.future.outcome is None]):
            return None
        start = perf_counter()
        return _BatchUnderWay(jobs, self._runtime.launch(self._batch_of(jobs)), start)

    def _finish(self, batch: _BatchUnderWay) -> bool:
        """Answer a batch, and tell whether that worked. Whatever fails or overflows is left to the model's thread."""
        jobs, launched, start = batch
        runtime = self._runtime
        try:
            outputs = runtime.wait(launched, may_recover=False)
            end, rung = perf_counter(), runtime.runner.plan.rung
            # A batch that queued behind this one starts only now.
            self._under_way = self._under_way and self._under_way._replace(started_at=end)
            self._deliver(FinishedBatch(jobs, outputs, rung, start, end - start, runtime.may_overflow))
        except Exception as error:
            logger.debug("a batch failed on the short path, and is queued again: %s", describe(error))
        if left := [job for job in jobs if job.future.outcome is None]:
            self._queues.put_back(left)
        return not left
