"""The threads that turn queued images into pictures of the model's size."""

import copy
import functools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends.ort.session import describe
from ..backends.plan import Plan
from ..config.settings import Limits
from ..core.recipe import plan_geometry
from ..errors import ImageError
from ..formats.decode import Header, choose_reduction, decode, decoding_bytes, pixel_bytes, read_header
from ..formats.jpeg import plain_header
from ..preprocess import Pixels, fit
from ..system.budget import MemoryBudget
from ..system.host import available_cpus
from .queues import CPU_IMAGES, Backlog, Job

if TYPE_CHECKING:
    from ..gpu.decoding import DeviceDecoding, HardwareLane

logger = logging.getLogger(__name__)

_budgets: dict[int, MemoryBudget] = {}


class Decoders:
    def __init__(self, backlog: Backlog, plan: Plan, limits: Limits) -> None:
        self._backlog = backlog
        self._recipe = plan.spec.recipe
        self._may_reduce = plan.settings.reduced_decode and not self._recipe.exact
        self._limits = limits
        # One for the process, however many models it holds.
        self._budget = _budgets.setdefault(limits.decode_memory_bytes, MemoryBudget(limits.decode_memory_bytes))
        self._threads: list[threading.Thread] = []
        self._hardware_threads: list[threading.Thread] = []
        self.device: DeviceDecoding | None = None
        self.gpu_failed = False
        self.busy_since: dict[int, float] = {}

    def start(self, cpu_threads: int, batch_size: int, device: "DeviceDecoding | None") -> None:
        """May be called again, when the workload grows or the rung changes."""
        self.device = device
        hardware = device is not None and device.has_hardware
        self._capacity = max(3 * batch_size if device else 2 * batch_size, cpu_threads)
        self._backlog.configure(self._capacity, hardware)
        while len(self._threads) < cpu_threads:
            self._threads.append(self._spawn(self._take_for_cpu, self._decode_on_cpu))
        self._hardware_threads += [
            self._spawn(self._backlog.take_for_hardware, functools.partial(self._decode_in_hardware, lane))
            for lane in (device.hardware_lanes if device else ())
        ]

    def stop(self) -> None:
        self._backlog.configure(0, hardware=False)
        for thread in self._threads + self._hardware_threads:
            thread.join()

    def _take_for_cpu(self) -> list[Job] | None:
        return self._backlog.take_for_cpu(CPU_IMAGES if self.device else 1)

    def _spawn(self, take: Callable[[], list[Job] | None], work: Callable[[list[Job]], None]) -> threading.Thread:
        def loop() -> None:
            while (taken := take()) is not None:
                self._process(taken, work)
                del taken  # or an idle thread would keep its last images alive

        thread = threading.Thread(target=loop, name="classify-decode", daemon=True)
        thread.start()
        return thread

    def _process(self, taken: list[Job], work: Callable[[list[Job]], None]) -> None:
        jobs = [job for job in taken if job.future.outcome is None]
        start = time.perf_counter()
        try:
            work(jobs)
            for job in jobs:
                if job.item.keep_picture and job.picture is not None:
                    job.picture = np.asarray(job.picture)  # now, since the GPU may be lost by the time it is wanted
        except Exception as error:
            self._survive(jobs, error)
        self.busy_since.pop(threading.get_ident(), None)
        seconds = time.perf_counter() - start
        decoded, for_cpu = [], []
        for job in jobs:
            job.decode_seconds += seconds
            if job.picture is not None:
                decoded.append(job)
            elif job.future.outcome is None:
                for_cpu.append(job)
        self._backlog.finish_decoding(len(taken), decoded, for_cpu)

    def _survive(self, jobs: list[Job], error: Exception) -> None:
        """The GPU's decoding failed, so the CPU takes over; the model's next run shows whether the GPU is lost."""
        device, self.device = self.device, None
        self._backlog.configure(self._capacity, hardware=False)
        if device is not None:
            self.gpu_failed = True
            device.problem = f"it failed during a run: {describe(error)}"
            logger.warning("decoding on the GPU failed, so the CPU does it from now on: %s", describe(error))
        for job in jobs:
            job.picture = None

    def _decode_in_hardware(self, lane: "HardwareLane", jobs: list[Job]) -> None:
        """What it leaves without a picture goes to the CPU, which alone decides that an image is bad."""
        self.busy_since[threading.get_ident()] = time.monotonic()
        plain = [(job, header) for job in jobs if (header := job.item.header or self._plain_header(job))]
        if (device := self.device) and plain:
            device.join()
            lane.decode(plain)

    def _plain_header(self, job: Job) -> Header | None:
        within = 0 < job.size <= self._limits.max_bytes
        return plain_header(job.item.image, self._limits.max_pixels) if within else None

    def _decode_on_cpu(self, jobs: list[Job]) -> None:
        device = self.device
        uploads = device.uploads() if device else None
        for job in jobs:
            image: Any = bytes(job.item.image) if job.item.header else job.item.image
            try:
                header = job.item.header or (read_header(image, self._limits) if type(image) is bytes else None)
            except Exception as error:
                job.future.resolve(_as_image_error(error))
                continue
            reduction = self._reduction(header) if header else 1
            room = uploads.room(pixel_bytes(header, reduction)) if uploads and header else None
            self.busy_since.pop(threading.get_ident(), None)  # waiting for memory is no hang
            with self._reserve(decoding_bytes(header, reduction) if header else 2 * image.nbytes):
                self.busy_since[threading.get_ident()] = time.monotonic()
                try:
                    pixels: Pixels = decode(image, header, reduction, room) if header else image
                    full_size = header.upright_size if header else (pixels.shape[1], pixels.shape[0])
                    task = uploads.task(pixels, full_size) if uploads else None
                    if task is None:
                        # A copy, since a picture that needs no resizing is a view of its pixels.
                        job.picture = fit(pixels if room is None else pixels.copy(), self._recipe, full_size)
                except Exception as error:
                    job.future.resolve(_as_image_error(error))
                    continue
                if uploads and task:
                    uploads.add(job, task, pixels)
                del pixels
        if uploads is not None:
            uploads.finish()

    def _reserve(self, size: int) -> AbstractContextManager[None]:
        """Images so small that every thread's together are a trifle skip the budget, and its lock."""
        trifle = size * len(self._threads) * 8 <= self._limits.decode_memory_bytes
        return nullcontext() if trifle else self._budget.reserve(size)

    def _reduction(self, header: Header) -> int:
        # Most photos are too small to reduce, and need no geometry to show it.
        if not self._may_reduce or min(header.width, header.height) < 2 * min(self._recipe.size):
            return 1
        return choose_reduction(header, plan_geometry(self._recipe, *header.upright_size)[:2])


def cpu_decoder_count(on_gpu: bool, serving: bool) -> int:
    """The cores that the model's thread, the hardware decoder's and any HTTP processes leave spare."""
    cpus = available_cpus()
    return max(2, cpus * 3 // 4 if serving else cpus - 2) if on_gpu else cpus


def _as_image_error(error: Exception) -> ImageError:
    if isinstance(error, ImageError):
        # A copy, since the tracebacks of the error and its causes would keep the image's buffers alive.
        return copy.copy(error)
    if isinstance(error, MemoryError):
        return ImageError("too_large", "there is not enough memory to decode it; save it smaller")
    return ImageError("corrupt_image", f"it cannot be decoded: {describe(error)}")
