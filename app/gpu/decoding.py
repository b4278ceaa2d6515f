"""Pictures made on the GPU: from the JPEG hardware, or from pixels that a CPU thread decoded."""

import threading

from ..backlog import HARDWARE_IMAGES, Job
from ..config import MIB, Limits
from ..decode import Header
from ..errors import ProviderError
from ..plan import Plan
from ..preprocess import Pixels
from .device import FILTER_REACH, compile_kernel, import_cupy, sharing_the_gpu
from .fitting import Fitter, Fitting, Task
from .nvjpeg import HardwareDecoder
from .sessions import MODEL_SHARE

HARDWARE_THREADS = 2
_UPLOAD_SCRATCH_BYTES = 8 * MIB
_ALIGNMENT = 256
# What nvJPEG's hardware takes for certain.
_MIN_SIDE, _MAX_SIDE = 32, 16384
# What zeros turn into as YCbCr, and as grey.
_WIPED_COLOURS = ([0, 135, 0], [0, 136, 0], [0, 0, 0])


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
        self._upload_bytes = min(_UPLOAD_SCRATCH_BYTES, budget // 4 // cpu_threads)
        self._threads = threading.local()
        with sharing_the_gpu():
            self._fitting = Fitting(self._cupy, recipe, compile_kernel(self._cupy, "fit", recipe))
            if plan.settings.decoder == "auto":
                try:
                    share = budget * 3 // 4 // HARDWARE_THREADS
                    self.hardware_lanes = [HardwareLane(self._fitting, share) for _ in range(HARDWARE_THREADS)]
                except ProviderError as error:
                    self.problem = error.message

    @property
    def has_hardware(self) -> bool:
        return bool(self.hardware_lanes) and not self.problem

    def join(self) -> None:
        """CUDA's current device is each thread's own."""
        self._cupy.cuda.Device(self._device_id).use()

    def uploads(self, max_images: int) -> "Uploads":
        """The calling thread's own."""
        if not hasattr(self._threads, "uploads"):
            with sharing_the_gpu():
                self.join()
                self._threads.uploads = Uploads(self._fitting, self._upload_bytes, max_images)
        uploads: Uploads = self._threads.uploads
        return uploads

    def close(self) -> None:
        with sharing_the_gpu():
            for lane in self.hardware_lanes:
                lane.decoder.close()
        self.hardware_lanes = []


class _Scratch:
    """Images on their way through one thread's scratch memory."""

    def __init__(self, fitting: Fitting, size: int, max_images: int) -> None:
        self._fitting = fitting
        self._fitter = Fitter(fitting, size, max_images)
        self._size = size
        self._used = 0
        self._jobs: list[Job] = []
        self._tasks: list[Task] = []
        self._addresses: list[int] = []

    def _place(self, job: Job, task: Task, size: int) -> int:
        address: int = self._fitter.scratch.ptr + self._used
        self._used += size + -size % _ALIGNMENT
        self._jobs.append(job)
        self._tasks.append(task)
        self._addresses.append(address)
        return address

    def _fit(self) -> None:
        for job, picture in zip(self._jobs, self._fitter.fit(self._tasks, self._addresses), strict=True):
            job.picture = picture

    def _clear(self) -> None:
        self._used, self._jobs, self._tasks, self._addresses = 0, [], [], []


class Uploads(_Scratch):
    """Resizing costs a core as much as decoding does, and Pillow holds the GIL for part of it."""

    def task(self, pixels: Pixels, full_size: tuple[int, int]) -> Task | None:
        """None if these pixels have to be resized on the CPU."""
        height, width, _ = pixels.shape
        fits = pixels.nbytes <= self._size and pixels.flags.c_contiguous
        return self._fitting.task(width, height, 3 * width, 1, full_size) if fits else None

    def add(self, job: Job, task: Task, pixels: Pixels) -> None:
        if self._used + pixels.nbytes > self._size:
            self.finish()
        with sharing_the_gpu():
            # From ordinary memory, the copy returns once it has read the pixels.
            self._fitter.queue.copy(self._place(job, task, pixels.nbytes), pixels.ctypes.data, pixels.nbytes)

    def finish(self) -> None:
        if self._jobs:
            with sharing_the_gpu():
                self._fit()
            self._clear()


class HardwareLane(_Scratch):
    """It decodes in full, since the hardware is no quicker at reduced scale."""

    def __init__(self, fitting: Fitting, budget: int) -> None:
        # nvJPEG's own buffers take about two thirds as much again.
        super().__init__(fitting, budget * 3 // 5, HARDWARE_IMAGES)
        self.decoder = HardwareDecoder(fitting.cupy, self._fitter.queue)
        self._pitches: list[int] = []

    def decode(self, images: list[tuple[Job, Header]]) -> None:
        """Gives a picture to each job that the hardware can take and decodes to its end."""
        for job, header in images:
            width, height = header.width, header.height
            pitch = 3 * width + -3 * width % 16
            size = pitch * height
            task = self._fitting.task(width, height, pitch, header.orientation, header.upright_size)
            if task and _MIN_SIDE <= width <= _MAX_SIDE and _MIN_SIDE <= height <= _MAX_SIDE and size <= self._size:
                if self._used + size > self._size:
                    self._flush()
                self._place(job, task, size)
                self._pitches.append(pitch)
        if self._jobs:
            self._flush()

    def _flush(self) -> None:
        jobs = self._jobs
        with sharing_the_gpu():
            self._fitter.queue.wait()
            if self.decoder.decode([job.item.image for job in jobs], self._addresses, self._pitches):
                self._fit()
                for job, pixel in zip(jobs, self._fitter.last_pixels[: len(jobs)].tolist(), strict=True):
                    # A whole picture may end in these colours too, and then merely goes to the CPU.
                    if pixel in _WIPED_COLOURS:
                        job.picture = None
            else:
                self._fitter.queue.wait()
            self.decoder.wipe()
        self._clear()
        self._pitches = []
