"""The recipe's resize and crop on the GPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL

from ..core.recipe import Recipe, plan_geometry
from ..preprocess import WORKING_PIXELS
from .device import (
    FILTER_REACH,
    FIT_THREADS,
    MAX_TAPS,
    TILE,
    DevicePicture,
    compile_kernel,
    picture_constants,
    pinned_array,
)
from .launching import Queue

Task = tuple[int, ...]
"""The kernel's `Task`, its source being an offset from the first stored pixel."""

TASK_FIELDS = 10
_MAX_ASPECT = 32
# Since https://github.com/python-pillow/Pillow/pull/9549. The order of the passes decides the rounding.
_PILLOW_MAY_FILTER_DOWN_FIRST = int(PIL.__version__.split(".")[0]) >= 13


class Fitting:
    """What every thread shares."""

    def __init__(self, cupy: Any, device_id: int, recipe: Recipe) -> None:
        self.cupy = cupy
        self.device_id = device_id
        self.kernel = compile_kernel(cupy, "pictures", "fit", picture_constants(recipe)).kernel
        self.recipe = recipe
        # Our own pool: blocks pass between streams only after a wait, so all of them can share it.
        self.pool = cupy.cuda.MemoryPool()
        self.task = functools.lru_cache(maxsize=8192)(functools.partial(plan_task, recipe))

    def use_device(self) -> None:
        """CUDA's current device is each thread's own."""
        if self.device_id:
            self.cupy.cuda.Device(self.device_id).use()


def plan_task(
    recipe: Recipe, width: int, height: int, pitch: int, orientation: int, full_size: tuple[int, int]
) -> Task | None:
    """For pixels stored as `width` x `height`. None for a sliver, or a reduction too steep for the kernel."""
    step_x, step_y = 3, pitch
    if orientation > 4:
        width, height, step_x, step_y = height, width, pitch, 3
    offset = 0
    if orientation in (2, 3, 6, 7):
        offset, step_x = offset + (width - 1) * step_x, -step_x
    if orientation in (3, 4, 7, 8):
        offset, step_y = offset + (height - 1) * step_y, -step_y
    geometry = plan_geometry(recipe, *full_size)
    taps = 2 * FILTER_REACH[recipe.filter] * max(width / geometry.width, height / geometry.height) + 2
    if taps > MAX_TAPS or max(width, height) > _MAX_ASPECT * min(width, height):
        return None
    loses_height = height - geometry.height > max(0, 2 * (width - geometry.width))
    if _PILLOW_MAY_FILTER_DOWN_FIRST and loses_height and width * height <= WORKING_PIXELS:
        return (offset, step_y, step_x, height, width, geometry.height, geometry.width, geometry.top, geometry.left, 1)
    return (offset, step_x, step_y, width, height, *geometry, 0)


class Fitter:
    """One thread's stream."""

    def __init__(self, fitting: Fitting, max_images: int) -> None:
        cupy = fitting.cupy
        self._fitting = fitting
        self.queue = Queue(cupy, urgent=True)
        self._tasks = pinned_array(cupy, (max_images, TASK_FIELDS), np.int64)

    def fit(self, tasks: Sequence[Task], addresses: Sequence[int]) -> list[DevicePicture]:
        """Queued behind whatever is filling `addresses`; returns when the pictures are made."""
        self._tasks[: len(tasks)] = tasks
        self._tasks[: len(tasks), 0] += addresses
        return self.run(self._tasks.ctypes.data, len(tasks))

    def run(self, tasks_address: int, count: int) -> list[DevicePicture]:
        """The same, for tasks that the GPU can already read."""
        height, width = self._fitting.recipe.size
        shape, size = (height, width, 3), height * width * 3
        block = self._fitting.pool.malloc(count * size)
        start = block.ptr
        tiles = math.ceil(height / TILE) * math.ceil(width / TILE)
        self.queue.launch(self._fitting.kernel, (tiles, count), FIT_THREADS, tasks_address, start)
        self.queue.wait()
        return [DevicePicture(block, address, shape) for address in range(start, start + count * size, size)]
