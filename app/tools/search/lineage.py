"""Tells from their pixels which copies of a photo were made from which, since a larger file need not hold more."""

import functools
import io
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

from ...config.settings import Limits
from ...images.formats.decode import decode, read_header

Floats = NDArray[np.float32]

_LINES, _BLOCK, _BLOCKS = 128, 8, 4096
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_DCT = cv2.dct(np.eye(_BLOCK, dtype=np.float32), flags=cv2.DCT_ROWS)
_MIRROR_BAND = 0.08
_LEAST_MIRRORING = 0.25
# A sensor's colour filter mirrors the spectrum a little at a half, and a JPEG's blocks do so at each upper eighth.
_LEAST_AT_EIGHTHS = {4: 0.4, 5: 0.25, 6: 0.5, 7: 0.5}
_COARSE = 2500  # This is the sum of a JPEG's steps at a quality of 66, below which its blocks pass for enlarging.
_ROUNDING, _FEWEST_VALUES = 0.75, 100
_MOST_SPILL, _SPILL_MARGIN, _LEAST_SPREAD = 0.05, 0.01, 0.2


class Lineage(NamedTuple):
    real_pixels: int
    """An enlarged copy counts only the pixels that it was made from."""
    is_derived: bool


class Excerpt:
    """An excerpt holds only some of a photo's pixels, so that a large group fits in memory."""

    def __init__(self, content: bytes, limits: Limits, bit_depth: int | None) -> None:
        header = read_header(content, limits)
        pixels = decode(content, header, bit_depth=bit_depth)
        self.shape = height, width = pixels.shape[:2]
        self.lines = [each[:: len(each) // _LINES + 1] @ _LUMA for each in (pixels.swapaxes(0, 1), pixels)]
        bands = pixels[: height - height % _BLOCK, : width - width % _BLOCK]
        bands = bands.reshape(height // _BLOCK, _BLOCK, width // _BLOCK, _BLOCK, 3)
        blocks = bands[:: height * width // (_BLOCK**2 * _BLOCKS) + 1].swapaxes(1, 2).reshape(-1, _BLOCK, _BLOCK, 3)
        self.is_clipped = ((blocks == 0) | (blocks == 255)).any(axis=(1, 2, 3))
        self.values: Floats = _DCT.T @ (blocks @ _LUMA - 128) @ _DCT
        self.steps: Floats | None = None
        """A JPEG rounds the values of each block to multiples of these."""
        self.jpeg = content if header.format == "JPEG" else b""
        if self.jpeg:
            table = JpegImageFile(io.BytesIO(content)).quantization
            steps = np.array(table[min(table)], np.float32).reshape(_BLOCK, _BLOCK).clip(1)
            self.steps = steps.T if header.orientation > 4 else steps
        self.coarseness = 0.0 if self.steps is None else float(self.steps.sum())

    @functools.cached_property
    def hashes(self) -> tuple[int, int]:
        """Return a hash of a JPEG's pixels, and one of those that it gives when it is saved again in the same way."""
        image = JpegImageFile(io.BytesIO(self.jpeg))
        image.save(again := io.BytesIO(), "JPEG", quality="keep")
        return hash(image.tobytes()), hash(JpegImageFile(io.BytesIO(again.getvalue())).tobytes())


def trace(copies: Sequence[Excerpt]) -> list[Lineage]:
    pixels, derived = [copy.shape[0] * copy.shape[1] for copy in copies], set[int]()
    for (at, copy), (_, source) in itertools.permutations(enumerate(copies), 2):
        if _was_saved_from(copy, source) if copy.shape == source.shape else _was_enlarged(copy, source.shape):
            pixels[at] = min(pixels[at], source.shape[0] * source.shape[1])
            derived.add(at)
    return [Lineage(count, at in derived) for at, count in enumerate(pixels)]


def _mirroring(lines: Floats, side: int, band: int) -> float:
    """Return how closely the waves just above `side` follow those just below, from 0 for not at all to 1."""
    places = (np.arange(lines.shape[1], dtype=np.float32) + 0.5) * np.float32(np.pi / lines.shape[1])
    tapered, offsets = lines * np.cos(places / 2), np.arange(1, band + 1, dtype=np.float32)

    def around(middle: float) -> float:
        below, above = (tapered @ np.cos(np.outer(places, middle + sign * offsets)) for sign in (-1, 1))
        return float(-np.vdot(below, above) / (np.linalg.norm(below) * np.linalg.norm(above) + 1e-9))

    # Sizes are rounded after scaling, so the mirror may lie between two waves. A photo's border mirrors all around.
    return max(map(around, (side - 0.3, side, side + 0.3))) - max(0, min(around(side - 2), around(side + 2)))


def _was_enlarged(copy: Excerpt, shape: tuple[int, ...]) -> bool:
    """Enlarging mirrors the spectrum at the finest wave that the smaller picture can hold. No scene does that."""
    for lines, side in zip(copy.lines, shape, strict=True):
        length = lines.shape[1]
        if (band := min(int(side * _MIRROR_BAND), length - side - 1)) < 4:
            return False
        eighths, least = round(side * _BLOCK / length), _LEAST_MIRRORING
        if eighths in _LEAST_AT_EIGHTHS and abs(side - eighths * length / _BLOCK) < 2:
            least = math.inf if copy.coarseness > _COARSE else _LEAST_AT_EIGHTHS[eighths]
        if _mirroring(lines, side, band) < least:
            return False
    return True


def _was_saved_from(copy: Excerpt, source: Excerpt) -> bool:
    if copy.coarseness == source.coarseness:
        return bool(copy.jpeg) and source.hashes[1] == copy.hashes[0] and copy.hashes[1] != source.hashes[0]
    spill, spread = _fit(copy, source)
    reverse_spill, reverse_spread = _fit(source, copy)
    # A finer copy keeps close to the multiples to which its source was rounded.
    if copy.coarseness < source.coarseness and reverse_spread < _LEAST_SPREAD:
        return not spill > _MOST_SPILL
    if copy.coarseness > source.coarseness and spread < _LEAST_SPREAD:
        return False
    # A slightly finer JPEG that adds nothing to a coarser one fits both ways, and is the copy.
    margin = _SPILL_MARGIN if copy.coarseness < source.coarseness else -_SPILL_MARGIN
    return spill < _MOST_SPILL and not spill >= reverse_spill + margin


def _fit(jpeg: Excerpt, other: Excerpt) -> tuple[float, float]:
    """Return the share of the other's values that would not round to the JPEG's, and their mean gap in steps.

    For the picture that the JPEG was saved from, these are about 0 and a quarter. Both are NaN without evidence.
    """
    if jpeg.steps is None:
        return np.nan, np.nan
    multiples = np.round(jpeg.values / jpeg.steps)
    telling = (multiples != 0) & ~(jpeg.is_clipped | other.is_clipped)[:, None, None]
    telling[:, 0, 0] = False  # The blocks of a plain background all have one mean, and would outvote the rest.
    if telling.sum() < _FEWEST_VALUES:
        return np.nan, np.nan
    spills = np.abs(other.values - multiples * jpeg.steps) > jpeg.steps / 2 + _ROUNDING
    return float(spills[telling].mean()), float((np.abs(other.values - jpeg.values) / jpeg.steps)[telling].mean())
