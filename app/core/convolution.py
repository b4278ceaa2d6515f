"""Pillow's bilinear and bicubic resize to the byte, as products of matrices, which are quicker.

Pillow's weights have 22 bits and pixels have 8, so float64 holds every sum exactly, in whatever order it is added up.
"""

import functools
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

FILTERS: dict[str, tuple[int, Any]] = {
    "bilinear": (1, lambda x: np.maximum(1 - x, 0)),
    "bicubic": (
        2,
        lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2)),
    ),
}
"""Each filter has its reach in pixels, and its weight at a distance."""
_UNIT = 1 << 22
_LINES_A_BLOCK = 8
# OpenBLAS would share a larger product among threads of its own, on cores that are already busy.
_MOST_MULTIPLICATIONS = 1 << 18
_VALUES_AT_ONCE = 3 << 18
_LONGEST_REMEMBERED_SIDE = 1024


class _Taps(NamedTuple):
    """These make `length` lines from the `source` lines. Each block of them is its `weights` times the lines `read`."""

    length: int
    source: slice
    read: NDArray[np.intp]
    weights: NDArray[np.float64]


def resize_part(
    pixels: NDArray[np.uint8], name: str, size: tuple[int, int], rows: slice, columns: slice, *, down_first: bool
) -> NDArray[np.uint8]:
    """Return these rows and columns of the RGB image at `size`, without working out the others."""
    # A large photo's weights are quickly made beside its pixels, and would fill the cache with megabytes.
    taps_for = _remembered_taps if max(pixels.shape) <= _LONGEST_REMEMBERED_SIDE else _taps
    down = taps_for(name, pixels.shape[0], size[1], rows.start, rows.stop)
    across = taps_for(name, pixels.shape[1], size[0], columns.start, columns.stop)
    pixels = pixels[down.source, across.source]
    if down_first:
        return _filter(_filter(pixels, down, axis=0), across, axis=1)
    return _filter(_filter(pixels, across, axis=1), down, axis=0)


def _taps(name: str, source_length: int, length: int, start: int, stop: int) -> _Taps:
    (reach, weigh), scale = FILTERS[name], source_length / length
    spread = max(scale, 1)
    lines = np.arange(start, stop, _LINES_A_BLOCK)[:, None] + np.arange(_LINES_A_BLOCK)
    centre = (np.minimum(lines, stop - 1)[..., None] + 0.5) * scale
    first = np.maximum((centre - reach * spread + 0.5).astype(np.intp), 0)
    end = np.minimum((centre + reach * spread + 0.5).astype(np.intp), source_length)
    read = first[:, :1] + np.arange((end[:, -1] - first[:, 0]).max())
    weights = weigh(np.abs((read - centre + 0.5) * (1 / spread))) * ((first <= read) & (read < end))
    # Unlike `sum`, this adds them up in Pillow's order.
    weights = weights / weights.cumsum(-1)[..., -1:] * _UNIT
    lowest, highest = int(first.min()), int(end.max())
    read = np.minimum(read[:, 0], highest - 1) - lowest
    return _Taps(stop - start, slice(lowest, highest), read, np.trunc(weights + np.copysign(0.5, weights)) / _UNIT)


_remembered_taps = functools.lru_cache(512)(_taps)


def _filter(pixels: NDArray[np.uint8], taps: _Taps, axis: int) -> NDArray[np.uint8]:
    """Filter along one axis, in few calls that allocate nothing in OpenCV, since each of those hands the GIL over."""
    blocks, span = taps.read.shape
    step = max(1, min(_VALUES_AT_ONCE // blocks, _MOST_MULTIPLICATIONS // _LINES_A_BLOCK) // (3 * span))
    filtered = np.empty((blocks * _LINES_A_BLOCK, 3 * pixels.shape[1 - axis]), np.uint8)
    for at in range(0, pixels.shape[1 - axis], step):
        strip = _transposed(pixels[at : at + step]) if axis else pixels[:, at : at + step]
        sums = taps.weights @ strip[taps.read].reshape(blocks, span, -1).astype(np.float64)
        # OpenCV rounds a half to the even number. A little more makes it round up, as Pillow does.
        cv2.add(sums.reshape(len(filtered), -1), 0.5 / _UNIT, filtered[:, 3 * at : 3 * (at + step)], dtype=cv2.CV_8U)
    lines = filtered[: taps.length].reshape(taps.length, -1, 3)
    return _transposed(lines) if axis else lines


def _transposed(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(cv2.transpose(pixels, np.empty((pixels.shape[1], pixels.shape[0], 3), np.uint8)), np.uint8)
