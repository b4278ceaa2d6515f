"""Ranks a batch's classes on the GPU. On the host that takes as long as queueing all the rest of a batch."""

from typing import Any

import numpy as np

from ..core.spec import Activation
from .device import compile_source, kernel_source, pinned_array
from .launching import Queue

_MOST_RANKS, _THREADS = 32, 256
MOST_CLASSES = 24_576
"""With more, the kernel's candidates would not fit in shared memory."""


def rank_source(classes: int, activation: Activation) -> str:
    constants = {"CLASSES": classes, "ACTIVATION": activation, "RANKS": min(classes, _MOST_RANKS), "THREADS": _THREADS}
    return kernel_source("rank", constants)


class Ranker:
    """A ranker serves one float32 output, of one batch at a time."""

    def __init__(self, cupy: Any, classes: int, activation: Activation, most_images: int) -> None:
        self._kernel = compile_source(cupy, rank_source(classes, activation), "rank")
        self.ranked = pinned_array(cupy, (most_images, 2, min(classes, _MOST_RANKS)), np.int64)
        """For each image this has the best indices, and then the bits of their float64 scores."""
        self._address: int = self.ranked.ctypes.data

    def start(self, queue: Queue, rows_address: int, count: int) -> None:
        queue.launch(self._kernel.kernel, (count, 1), _THREADS, rows_address, self._address)
