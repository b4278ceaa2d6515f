"""Follows the recipe's resize and crop on the GPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.recipe import Filter, Recipe, plan_geometry, region_box
from ..preprocess import filters_down_first, is_resized_whole, padding_colour
from .device import DevicePicture, compile_source, kernel_source, pinned_array
from .launching import Queue

Task = tuple[int, ...]
"""These are the fields of the kernel's `Task`, with its source as an offset from the first stored pixel."""

TASK_FIELDS = 10
FILTER_REACH: dict[Filter, float] = {
    "nearest": 0.5,
    "box": 0.5,
    "bilinear": 1,
    "hamming": 1,
    "bicubic": 2,
    "lanczos": 3,
    "cv2_nearest": 0.5,
    "cv2_linear": 1,
    "cv2_area": 1,
    "cv2_cubic": 2,
}
"""A filter reads no further than this from a pixel's centre, in source or resized pixels, whichever are larger."""
_CONVOLUTIONS = frozenset({"box", "bilinear", "hamming", "bicubic", "lanczos"})
_TILE, _FIT_THREADS = 32, 256
_SMALL_PICTURE_PIXELS = 100 * 100
_MAX_ASPECT = 32


class Fitting:
    """Every thread shares the recipe's kernel and the pictures' memory."""

    def __init__(self, cupy: Any, device_id: int, recipe: Recipe, model_queue: Queue | None = None) -> None:
        self.cupy, self.model_queue = cupy, model_queue
        self.device_id = device_id
        self.kernel = compile_source(cupy, fit_source(recipe), "fit").kernel
        self.tiles = math.ceil(recipe.size[0] / _tile_rows(recipe)) * math.ceil(recipe.size[1] / _TILE)
        self.recipe = recipe
        # Blocks pass between streams only after a wait, so all streams can share one pool.
        self.pool = cupy.cuda.MemoryPool()
        self.task = functools.lru_cache(maxsize=8192)(functools.partial(plan_task, recipe))

    def use_device(self) -> None:
        """Make our GPU the calling thread's current device."""
        if self.device_id:
            self.cupy.cuda.Device(self.device_id).use()


def fit_source(recipe: Recipe) -> str:
    """Return the CUDA source of the kernel that makes this recipe's pictures."""
    constants = {
        "HEIGHT": recipe.size[0],
        "WIDTH": recipe.size[1],
        "FILTER": recipe.filter,
        "GREY": int(recipe.channels == "gray"),
        "REACH": FILTER_REACH[recipe.filter],
        "MAX_TAPS": _max_taps(recipe),
        "TILE": _TILE,
        "TILE_ROWS": _tile_rows(recipe),
        "FIT_THREADS": _FIT_THREADS,
        **dict(zip(("PAD_RED", "PAD_GREEN", "PAD_BLUE"), padding_colour(recipe), strict=True)),
    }
    kernel = "convolve" if recipe.filter in _CONVOLUTIONS else "interpolate"
    return kernel_source("pictures", constants) + kernel_source(kernel, {})


def _max_taps(recipe: Recipe) -> int:
    """Return the room for one pixel's weights. More room lets fewer CUDA blocks run at once."""
    return 152 if recipe.filter == "lanczos" or recipe.exact else 96


def _tile_rows(recipe: Recipe) -> int:
    if recipe.filter != "cv2_area":
        return _TILE
    # An average reads the whole photo, and one large photo must keep the GPU busy.
    return 1 if math.prod(recipe.size) <= _SMALL_PICTURE_PIXELS else _TILE // 2


def plan_task(
    recipe: Recipe, width: int, height: int, pitch: int, orientation: int, full_size: tuple[int, int], step: int = 3
) -> Task | None:
    """Plan the resize of `width` x `height` pixels of `step` bytes. Return None for a sliver or too steep a scale."""
    step_x, step_y = step, pitch
    if orientation > 4:
        width, height, step_x, step_y = height, width, pitch, step
    offset = 0
    if orientation in (2, 3, 6, 7):
        offset, step_x = offset + (width - 1) * step_x, -step_x
    if orientation in (3, 4, 7, 8):
        offset, step_y = offset + (height - 1) * step_y, -step_y
    left, top, width, height = region_box(recipe, width, height)
    offset += left * step_x + top * step_y
    geometry = plan_geometry(recipe, *full_size)
    if max(width, height) > _MAX_ASPECT * min(width, height) or not is_resized_whole(recipe, geometry):
        return None
    if recipe.filter not in _CONVOLUTIONS:
        return (offset, step_x, step_y, width, height, *geometry, 0)
    taps = 2 * FILTER_REACH[recipe.filter] * max(width / geometry.width, height / geometry.height) + 2
    if taps > _max_taps(recipe):
        return None
    if filters_down_first((width, height), (geometry.width, geometry.height)):
        return (offset, step_y, step_x, height, width, geometry.height, geometry.width, geometry.top, geometry.left, 1)
    return (offset, step_x, step_y, width, height, *geometry, 0)


class Fitter:
    """Each thread resizes on a stream of its own."""

    def __init__(self, fitting: Fitting, max_images: int) -> None:
        cupy = fitting.cupy
        self._fitting = fitting
        self.queue = Queue(cupy, urgent=True)
        self._tasks = pinned_array(cupy, (max_images, TASK_FIELDS), np.int64)

    def fit(self, tasks: Sequence[Task], addresses: Sequence[int]) -> list[DevicePicture]:
        """Make pictures from the pixels at `addresses`, once the work already queued has put them there."""
        self._tasks[: len(tasks)] = tasks
        self._tasks[: len(tasks), 0] += addresses
        pictures = self.start(self._tasks.ctypes.data, len(tasks))
        self.queue.wait()
        return pictures

    def start(self, tasks_address: int, count: int) -> list[DevicePicture]:
        """Queue the pictures of tasks that the GPU can read. Keep them until the queue has been waited for."""
        height, width = self._fitting.recipe.size
        shape, size = (height, width, 3), height * width * 3
        block = self._fitting.pool.malloc(count * size)
        start = block.ptr
        self.queue.launch(self._fitting.kernel, (self._fitting.tiles, count), _FIT_THREADS, tasks_address, start)
        return [DevicePicture(block, address, shape) for address in range(start, start + count * size, size)]
