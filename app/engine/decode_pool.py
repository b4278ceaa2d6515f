"""Runs a thread for each decoder, between the queue of images and the queue of pictures."""

import logging
import threading
import time
from collections.abc import Callable

import numpy as np

from ..backends.plan import Plan
from ..config.settings import Limits
from ..core.failures import describe
from ..core.host import available_cpus
from ..errors import ImageError
from ..images.decoders.cpu_decoder import CpuDecoder
from ..images.decoders.decoder import Decoder, Decoders, Started
from ..images.formats.jpeg import plain_header
from .items import Answer, Item, is_baseline_jpeg
from .queues import Lane, PendingImage, Queues

logger = logging.getLogger(__name__)


class DecodePool:
    def __init__(self, queues: Queues, limits: Limits) -> None:
        self._queues, self._limits = queues, limits
        self._threads: list[threading.Thread] = []
        self._changing = threading.Lock()
        self.decoders = Decoders([])
        self.device_failed = False

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(each.name for each in self.decoders.all))

    @property
    def busy_since(self) -> list[float | None]:
        return [decoder.busy_since for decoder in self.decoders.all]

    def start(self, plan: Plan, cpu_threads: int, batch_size: int, on_device: Decoders | None) -> None:
        """Replace any earlier decoders, whose threads finish what they hold, and end."""
        with self._changing:
            self._plan, self._cpu_threads = plan, cpu_threads
            self._capacity = max((3 if on_device else 2) * batch_size, cpu_threads)
            self._use(on_device or Decoders([]))

    def leave_device(self) -> None:
        """Let the CPU decode, and close the decoders on the device once they have finished what they hold."""
        with self._changing:
            old = [each for each in (*self.decoders.accelerators, *self.decoders.cpu) if each.on_device]
            if not old:
                return
            threads = list(self._threads)
            self._use(Decoders([]))
        for thread in threads:
            thread.join()
        if not self.device_failed:
            for decoder in old:
                decoder.close()

    def stop(self) -> None:
        self._queues.configure(Decoders([]), 0)
        for thread in self._threads:
            thread.join()

    def _use(self, decoders: Decoders) -> None:
        recipe, may_reduce, count = self._plan.spec.recipe, self._plan.settings.reduced_decode, self._cpu_threads
        on_host = [CpuDecoder(recipe, self._limits, may_reduce=may_reduce, threads=count) for _ in range(count)]
        self.decoders = decoders = decoders._replace(cpu=decoders.cpu or on_host)
        self._queues.configure(decoders, self._capacity)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for decoder in decoders.all:
            arguments = (decoder, decoder in decoders.accelerators, decoder in decoders.processes)
            self._threads.append(
                threading.Thread(target=self._work, args=arguments, name="classify-decode", daemon=True)
            )
            self._threads[-1].start()

    def _work(self, decoder: Decoder, accelerates: bool, is_process: bool) -> None:
        in_engine = self._queues.take_for_accelerator if accelerates else self._queues.take_for_cpu
        take = self._queues.take_for_process if is_process else in_engine
        while (taken := take(decoder)) is not None:
            self.process(decoder, accelerates, taken, taken[0].lane if accelerates or is_process else "usual")
            del taken  # An idle thread would otherwise keep its last images alive.
        if is_process:  # Its processes must end even if the GPU is lost.
            decoder.close()

    def process(
        self,
        decoder: Decoder,
        accelerates: bool,
        taken: list[PendingImage],
        lane: Lane = "usual",
        *,
        waits: bool = True,
    ) -> Callable[[], None]:
        """Decode images that were taken from the queues, and pass each on to its next queue.

        Unless it `waits`, the pictures go on while a device still makes them. Call what it returns before their
        outputs are read, which takes back those that came out wrong.
        """
        mine = [job for job in taken if job.future.outcome is None]
        left: list[PendingImage] = []
        if lane == "usual" and (accelerates or self.decoders.processes):
            mine, left = self._sort_out(mine, accelerates)
        start, decoder.busy_since = time.perf_counter(), time.monotonic()
        try:
            outcomes, doubted = self._decode(decoder, [job.item for job in mine], waits)
        except Exception as error:
            outcomes, doubted = Started([self._survive(decoder, error)] * len(mine))
        decoder.busy_since, seconds = None, time.perf_counter() - start
        decoded: list[PendingImage] = []
        for job, outcome in zip(mine, outcomes, strict=True):
            job.decode_seconds += seconds
            if outcome is None:
                left.append(job)
            elif isinstance(outcome, ImageError):
                job.future.resolve(outcome)
            elif job.item.heads:
                job.picture = outcome
                decoded.append(job)
            else:
                job.future.resolve(Answer("", {}, outcome, 0.0, job.decode_seconds, 0.0))
        for_cpu = [job for job in left if not self._is_for_a_process(job)]
        self._queues.finish_decoding(lane, len(taken), decoded, for_cpu, list(filter(self._is_for_a_process, left)))

        def confirm() -> None:
            try:
                wrong = [mine[place] for place in doubted()]
            except Exception as error:
                self._survive(decoder, error)
                wrong = decoded
            if wrong:
                self._queues.put_back([job.withdraw() for job in wrong])

        return confirm

    def _sort_out(self, jobs: list[PendingImage], accelerates: bool) -> tuple[list[PendingImage], list[PendingImage]]:
        """Read the headers of plain JPEGs. Return the images that the decoder is offered, and the others."""
        mine: list[PendingImage] = []
        left: list[PendingImage] = []
        for job in jobs:
            item = job.item
            if item.header is None and 0 < job.size <= self._limits.max_bytes:
                item.header = plain_header(item.image, self._limits.max_pixels)
            (mine if (is_baseline_jpeg(item) if accelerates else not self._is_for_a_process(job)) else left).append(job)
        return mine, left

    def _is_for_a_process(self, job: PendingImage) -> bool:
        header = job.item.header
        may_leave = job.lane != "process" and not job.item.recipe and 0 < job.size <= self._limits.max_bytes
        return may_leave and (header is None or header.progressive)

    def _decode(self, decoder: Decoder, items: list[Item], waits: bool) -> Started:
        if not items:
            return Started(())
        if not any(item.keep_picture or not item.heads for item in items):
            return Started(decoder.decode(items)) if waits else decoder.start(items)
        # The GPU may be lost by the time that a picture is wanted.
        return Started(
            [
                np.asarray(found) if item.keep_picture and not isinstance(found, ImageError | None) else found
                for item, found in zip(items, decoder.decode(items), strict=True)
            ]
        )

    def _survive(self, decoder: Decoder, error: Exception) -> ImageError | None:
        """Let the CPU take over from a device that failed. The model's next run shows whether it is lost."""
        if not decoder.on_device:  # Nothing is left to take over.
            return ImageError("inference_failed", f"decoding it failed: {describe(error)}")
        with self._changing:
            self.device_failed = True
            if decoder in self.decoders.all:
                logger.warning("decoding on the GPU failed, so the CPU does it from now on: %s", describe(error))
                self._use(Decoders([], [], f"the GPU's decoding failed during a run: {describe(error)}"))
        return None


def cpu_decoder_count(model_leaves_cpus_free: bool, serving: bool) -> int:
    """Return the cores that the model's thread, the accelerators' threads and any HTTP processes leave spare."""
    cpus = available_cpus()
    return max(2, cpus * 3 // 4 if serving else cpus - 2) if model_leaves_cpus_free else cpus
