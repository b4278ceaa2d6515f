"""Pictures made on the GPU: from the JPEG hardware, or from pixels that a CPU thread decoded."""

import threading
from typing import Any

import numpy as np

from ..backends.ort.cuda import MODEL_SHARE
from ..backends.ort.session import describe
from ..backends.plan import Plan
from ..config.settings import MIB, Limits
from ..engine.queues import CPU_IMAGES, HARDWARE_IMAGES, HARDWARE_THREADS, Job
from ..errors import ProviderError
from ..formats.decode import Header
from ..preprocess import Pixels
from .checking import ScanCheck
from .device import FILTER_REACH, compile_kernel, import_cupy, picture_constants, sharing_the_gpu
from .fitting import Fitter, Fitting, Task
from .nvjpeg import HardwareDecoder
from .staging import Staging, aligned

_UPLOAD_BYTES = 8 * MIB
_LEAST_LANE_BYTES = 4 * MIB
# What nvJPEG's hardware takes for certain.
_MIN_SIDE, _MAX_SIDE = 32, 16384


class DeviceDecoding:
    def __init__(self, plan: Plan, limits: Limits, cpu_threads: int) -> None:
        recipe = plan.spec.recipe
        self.can_resize = recipe.filter in FILTER_REACH and not recipe.exact
        self.problem: str | None = None
        self.hardware_lanes: list[HardwareLane] = []
        if not self.can_resize:
            self.problem = f"the recipe's {'exact ' if recipe.exact else ''}{recipe.filter} resize exists only there"
            return
        budget = limits.decode_memory_bytes
        if plan.memory_limit:
            budget = min(budget, int(plan.memory_limit * (1 - MODEL_SHARE) / 2))
        self._cupy, self._device_id = import_cupy(plan.cache_dir), plan.device_id
        self._upload_bytes = aligned(min(_UPLOAD_BYTES, budget // 8 // cpu_threads) + 1)
        self._threads = threading.local()
        # Whatever fails here, such as memory on a shared GPU, leaves the CPU to do that part.
        self.can_resize = False
        try:
            with sharing_the_gpu():
                kernel = compile_kernel(self._cupy, "pictures", "fit", picture_constants(recipe))
                self._fitting = Fitting(self._cupy, recipe, kernel)
                self.can_resize = True
                if plan.settings.decoder == "auto":
                    share = budget * 7 // 8 // HARDWARE_THREADS
                    if share < _LEAST_LANE_BYTES:
                        raise ProviderError("gpu_mem_limit or decode_memory_bytes leaves the hardware no room")
                    self.hardware_lanes = [HardwareLane(self._fitting, share) for _ in range(HARDWARE_THREADS)]
        except Exception as error:
            self.problem = describe(error)

    @property
    def has_hardware(self) -> bool:
        return bool(self.hardware_lanes) and not self.problem

    def join(self) -> None:
        """CUDA's current device is each thread's own."""
        if self._device_id:
            self._cupy.cuda.Device(self._device_id).use()

    def uploads(self) -> "Uploads":
        """The calling thread's own."""
        if not hasattr(self._threads, "uploads"):
            with sharing_the_gpu():
                self.join()
                self._threads.uploads = Uploads(self._fitting, self._upload_bytes)
        uploads: Uploads = self._threads.uploads
        return uploads

    def close(self) -> None:
        with sharing_the_gpu():
            for lane in self.hardware_lanes:
                lane.decoder.close()
        self.hardware_lanes = []


class Uploads:
    """Resizing costs a core as much as decoding does, and Pillow holds the GIL for part of it."""

    def __init__(self, fitting: Fitting, size: int) -> None:
        self._fitting = fitting
        self._fitter = Fitter(fitting, CPU_IMAGES)
        self._staging = Staging(fitting.cupy, size)
        self._waiting: list[tuple[Job, Task, int]] = []
        self._used = 0

    def room(self, size: int) -> Pixels | None:
        """Where to decode the next pixels, so that `add` need not copy them. None if they are too many."""
        if size > self._staging.size:
            return None
        if self._used + size > self._staging.size:
            self.finish()
        return self._staging.host[self._used : self._used + size]

    def task(self, pixels: Pixels, full_size: tuple[int, int]) -> Task | None:
        """None if these pixels have to be resized on the CPU."""
        height, width, _ = pixels.shape
        fits = pixels.nbytes <= self._staging.size
        return self._fitting.task(width, height, 3 * width, 1, full_size) if fits else None

    def add(self, job: Job, task: Task, pixels: Pixels) -> None:
        room = self.room(pixels.nbytes)
        assert room is not None
        if not np.may_share_memory(room, pixels):
            room.reshape(pixels.shape)[:] = pixels
        self._waiting.append((job, task, self._staging.device.ptr + self._used))
        self._used += aligned(pixels.nbytes)

    def finish(self) -> None:
        if not self._waiting:
            return
        jobs, tasks, addresses = zip(*self._waiting, strict=True)
        used, self._waiting, self._used = self._used, [], 0
        with sharing_the_gpu():
            self._staging.send(used, self._fitter.queue)
            pictures = self._fitter.fit(tasks, addresses)
        for job, picture in zip(jobs, pictures, strict=True):
            job.picture = picture


class HardwareLane:
    """It decodes in full, since the hardware is no quicker at reduced scale."""

    def __init__(self, fitting: Fitting, budget: int) -> None:
        cupy = fitting.cupy
        self.decoder = HardwareDecoder()
        self._fitting = fitting
        self._fitter = Fitter(fitting, HARDWARE_IMAGES)
        # The rest is left for nvJPEG's own buffers.
        self._pixel_bytes = aligned(budget * 2 // 3 + 1)
        self._pixels = cupy.cuda.Memory(self._pixel_bytes)
        self._staging = Staging(cupy, aligned(budget // 12 + 1))
        self._check = ScanCheck(cupy, HARDWARE_IMAGES, self._staging.size)

    def decode(self, images: list[tuple[Job, Header]]) -> None:
        """Gives a picture to each job that the hardware can take and whose data is whole."""
        batch: list[tuple[Job, Task, int, int]] = []
        pixels_used = files_used = 0
        for job, header in images:
            width, height, file_size = header.width, header.height, aligned(len(job.item.image))
            pitch = aligned(3 * width)
            task = self._fitting.task(width, height, pitch, header.orientation, header.upright_size)
            in_range = _MIN_SIDE <= width <= _MAX_SIDE and _MIN_SIDE <= height <= _MAX_SIDE
            if not (task and in_range and pitch * height <= self._pixel_bytes and file_size <= self._staging.size):
                continue
            if pixels_used + pitch * height > self._pixel_bytes or files_used + file_size > self._staging.size:
                self._run(*zip(*batch, strict=True))
                batch, pixels_used, files_used = [], 0, 0
            batch.append((job, task, self._pixels.ptr + pixels_used, pitch))
            pixels_used += pitch * height
            files_used += file_size
        if batch:
            self._run(*zip(*batch, strict=True))

    def _run(self, jobs: Any, tasks: Any, targets: Any, pitches: Any) -> None:
        jpegs = [job.item.image for job in jobs]
        sizes, queue = list(map(len, jpegs)), self._fitter.queue
        with sharing_the_gpu():
            offsets = self._staging.upload(jpegs, self._check.queue)
            self._check.start([self._staging.device.ptr + offset for offset in offsets], sizes)
            sources = [self._staging.host_address + offset for offset in offsets]
            if self.decoder.decode(sources, sizes, targets, pitches, queue.stream.ptr):
                pictures = self._fitter.fit(tasks, targets)
            else:
                pictures = []
                queue.wait()
            verdicts = self._check.finish()
        for job, picture, whole in zip(jobs, pictures, verdicts, strict=False):
            if whole:
                job.picture = picture
