"""Ranks a batch's classes on the GPU. On the host that takes as long as queueing all the rest of a batch."""

import math
from typing import Any

import numpy as np

from ..core.spec import Activation
from .device import compile_source, kernel_source, pinned_array
from .launching import Queue

_MOST_RANKS, _THREADS = 32, 256
# This many of the kernel's candidates fit in shared memory.
_MOST_CANDIDATES = 3072
MOST_CLASSES = 150_000
"""With more, the kernel could not give the five classes that are asked for by default."""


def _ranks(classes: int) -> int:
    return min(classes, _MOST_RANKS, _MOST_CANDIDATES // math.ceil(classes / _THREADS))


def rank_source(classes: int, activation: Activation) -> str:
    constants = {"CLASSES": classes, "ACTIVATION": activation, "RANKS": _ranks(classes), "THREADS": _THREADS}
    return kernel_source("rank", constants)


class Ranker:
    """A ranker serves one float32 output, of one batch at a time."""

    def __init__(self, cupy: Any, classes: int, activation: Activation, most_images: int) -> None:
        self._kernel = compile_source(cupy, rank_source(classes, activation), "rank")
        self.ranked = pinned_array(cupy, (most_images, 2, _ranks(classes)), np.int64)
        """For each image this has the best indices, and then the bits of their float64 scores."""
        self._address: int = self.ranked.ctypes.data

    def start(self, queue: Queue, rows_address: int, count: int) -> None:
        queue.launch(self._kernel.kernel, (count, 1), _THREADS, rows_address, self._address)
