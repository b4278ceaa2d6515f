"""Finds the copies of one photo, including those that were resized or saved again.

Two frames from a fixed camera can be nearer to each other than a photo is to its own smaller copy. So likeness alone
proves nothing: a copy has the very same pixels, or is alike everywhere and shows signs of having been saved again.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .provenance import Provenance

Floats = NDArray[np.float32]

_NEIGHBOURS = 10
_COARSE_SIDE = 4
# Two thumbnails of one photo differ by rounding, and by these shares of its contrast: on average, and in any one place.
_ROUNDING = 0.5
_AVERAGE_GAP = 0.06
_LARGEST_GAP = 0.2
# Saving a JPEG again at the same quality moves no value of its thumbnail by more than this.
_SAME_QUALITY_GAP = 4
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_ROWS_AT_ONCE = 128


def group_copies(
    thumbnails: NDArray[np.uint8],
    files: Sequence[Provenance],
    confirms: Callable[[int, int], bool] | None = None,
) -> NDArray[np.intp]:
    """Return a number for each picture, which its copies share.

    `confirms` looks closer at a pair before it is joined. Without it, files that are encoded alike count as two shots.
    """

    def are_two_shots(one: int, other: int) -> bool:
        if files[one].taken and files[other].taken and files[one].taken != files[other].taken:
            return True
        # A camera writes all its frames alike, while resizing or saving again mostly changes the size or the encoding.
        if files[one].encoding != files[other].encoding:
            return False
        gap = np.abs(thumbnails[one].astype(int) - thumbnails[other]).max()
        return gap > _SAME_QUALITY_GAP or not (confirms and confirms(one, other))

    first_with = dict[tuple[object, ...], int]()
    same = [first_with.setdefault((file.pixels, file.taken), row) for row, file in enumerate(files)]
    distinct = list(first_with.values())
    groups: dict[int, list[int]] = {}
    for one, other in _alike_pairs(thumbnails[distinct]):
        first, second = (groups.setdefault(row, [row]) for row in (distinct[one], distinct[other]))
        if first is second or any(are_two_shots(a, b) for a in first for b in second):
            continue
        if confirms is None or confirms(distinct[one], distinct[other]):
            first += second
            groups |= dict.fromkeys(second, first)
    return np.unique([groups[row][0] if row in groups else row for row in same], return_inverse=True)[1]


def _alike_pairs(thumbnails: NDArray[np.uint8]) -> list[tuple[int, int]]:
    """Return the pairs of pictures that differ nowhere by more than saving again explains, the nearest first."""
    if len(thumbnails) < 2:
        return []
    parts = [_outline(thumbnails[start : start + _ROWS_AT_ONCE]) for start in range(0, len(thumbnails), _ROWS_AT_ONCE)]
    coarse, contrasts = map(np.concatenate, zip(*parts, strict=True))
    allowed = _AVERAGE_GAP * contrasts + _ROUNDING
    found: list[tuple[float, int, int]] = []
    for ones, others in _near_pairs(coarse, allowed):
        squares = _squared_gaps(thumbnails[ones].astype(np.float32) - thumbnails[others])
        average, largest = np.sqrt(squares.mean(axis=(1, 2))), np.sqrt(squares.max(axis=(1, 2)))
        alike = (average <= allowed[ones]) & (largest <= _LARGEST_GAP * contrasts[ones] + 4 * _ROUNDING)
        found += zip(average[alike].tolist(), ones[alike].tolist(), others[alike].tolist(), strict=True)
    return [(one, other) for _, one, other in sorted(found)]


def _squared_gaps(differences: Floats) -> Floats:
    """Colour is compared at half the detail of brightness, since that is how JPEG and WebP keep it."""
    luma = (differences.reshape(-1, 3) @ _LUMA).reshape(*differences.shape[:3], 1)
    colour = differences - luma
    colour = colour[:, ::2] + colour[:, 1::2]
    colour = (colour[:, :, ::2] + colour[:, :, 1::2]) / 4
    gaps = luma + colour.repeat(2, axis=1).repeat(2, axis=2)
    return np.asarray(np.einsum("nyxc,nyxc->nyx", gaps, gaps) / 3)


def _outline(thumbnails: NDArray[np.uint8]) -> tuple[Floats, Floats]:
    """Return the brightness of each picture's coarse blocks, and its contrast."""
    count, side = thumbnails.shape[:2]
    values = thumbnails.reshape(count, -1).astype(np.float32) - 128
    rows, columns, channels = np.indices(thumbnails.shape[1:]).reshape(3, -1)
    blocks = rows * _COARSE_SIDE // side * _COARSE_SIDE + columns * _COARSE_SIDE // side

    def means_by(groups: NDArray[np.intp]) -> Floats:
        members = np.eye(groups.max() + 1, dtype=np.float32)[groups]
        return np.asarray(values @ (members / members.sum(axis=0)))

    variance = np.einsum("ij,ij->i", values, values) / values.shape[1] - np.square(means_by(channels)).mean(axis=1)
    return means_by(blocks), np.sqrt(variance.clip(0))


def _near_pairs(coarse: Floats, allowed: Floats) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield, a few at a time, each picture with its nearest among those that might be within its allowed gap.

    Averaging never widens a gap. So in order of brightness, only a short run of pictures after each can be its copies.
    """
    brightness = coarse.mean(axis=1)
    order = np.argsort(brightness)
    coarse, brightness, allowed = coarse[order], brightness[order], allowed[order]
    ends = np.searchsorted(brightness, brightness + allowed, "right")
    # With these further columns, one product of matrices gives how far each pair is over its allowed gap.
    lengths, ones = np.square(coarse).sum(axis=1), np.ones_like(brightness)
    left = np.column_stack([-2 * coarse, ones, lengths - coarse.shape[1] * np.square(allowed)])
    right = np.ascontiguousarray([*coarse.T, lengths, ones])
    for start in range(0, len(order), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        excess = left[rows] @ right[:, start : ends[rows].max()]
        excess[:, : len(excess)][np.tri(len(excess), dtype=bool)] = np.inf
        # Few rows and columns hold a near pair, and ranking only those is much quicker.
        near = np.flatnonzero(excess.min(axis=1) <= 0)
        if len(others := np.flatnonzero((excess[near] <= 0).any(axis=0))):
            excess, count = excess[near][:, others], min(_NEIGHBOURS, len(others))
            nearest = np.argpartition(excess, count - 1, axis=1)[:, :count]
            row, place = np.nonzero(np.take_along_axis(excess, nearest, axis=1) <= 0)
            yield order[start + near[row]], order[start + others[nearest[row, place]]]
