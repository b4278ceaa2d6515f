"""Reads two photos again whose thumbnails are alike, since a false pair may cost its owner a photo."""

import contextlib
import math
import warnings
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from ...config.settings import Settings
from ...core.recipe import Recipe
from ...errors import ImageError
from ...sources.files import Source
from ...sources.reader import AnyReader
from ..training.indexing import Sight
from ..training.photo_store import Look, PhotoStore
from .library import decoded
from .lineage import Excerpt, Lineage, trace

# Each cell of the grid covers several pixels of the smaller photo, which evens out what resizing does to them.
_PIXELS_A_CELL, _FEWEST_CELLS, _MOST_CELLS = 4, 16, 128
_LARGEST_CHANGE = 48
_BLOCK = 8
_DETAIL = 8
_LEAST_SHARE_UNCHANGED = 0.6
_MOST_TRACED = 30  # Every pair of a group is compared.


class CloserLook:
    """Each verdict is kept in the store, so a pair or a group is read only once."""

    def __init__(self, store: PhotoStore, settings: Settings, recipe: Recipe, paths: Mapping[bytes, str]) -> None:
        self._store, self._settings, self._recipe, self._paths = store, settings, recipe, paths

    def confirms(self, looks: Mapping[bytes, Look]) -> bool:
        """Tell whether two photos, given by their keys in the store, are copies."""
        one, other = looks.values()
        encoded_alike = one.provenance.encoding == other.provenance.encoding
        if encoded_alike and one.format != "JPEG":
            return False

        def judge() -> bool:
            files, pixel_count = [*map(self._read, looks)], min(one.pixel_count, other.pixel_count)
            return _was_saved_again(files) if encoded_alike else self._agree_in_detail(files, pixel_count)

        try:
            return self._store.verdict("copies", looks, bool, judge)
        except ImageError:
            return False

    def lineages(self, looks: Mapping[bytes, Look]) -> dict[bytes, Lineage]:
        """Tell how each photo of a group came about."""
        digests, settings = sorted(looks), self._settings

        def judge() -> list[Lineage]:
            return trace([Excerpt(self._read(digest), settings.limits, self._recipe.bit_depth) for digest in digests])

        if 1 < len(digests) <= _MOST_TRACED:
            # Pillow refuses some JPEGs that we decode, and warns of damaged metadata.
            with (
                contextlib.suppress(ImageError, OSError, SyntaxError, ValueError),
                warnings.catch_warnings(action="ignore"),
            ):
                return dict(zip(digests, self._store.verdict("lineage", digests, list[Lineage], judge), strict=True))
        return {digest: Lineage(look.pixel_count, False) for digest, look in looks.items()}

    def _read(self, digest: bytes) -> bytes:
        with contextlib.closing(AnyReader(self._settings.limits.max_bytes)) as reader:
            if isinstance(content := reader.read(self._paths[digest]), ImageError):
                raise content
        return content

    def _agree_in_detail(self, files: Sequence[bytes], pixel_count: int) -> bool:
        side = min(max(math.isqrt(pixel_count) // _PIXELS_A_CELL, _FEWEST_CELLS), _MOST_CELLS)
        recipe = self._recipe.model_copy(update={"size": (side, side), "filter": "cv2_area"})
        one, other = decoded(self._settings, recipe, [Source(None, content) for content in files])
        if not (isinstance(one, Sight) and isinstance(other, Sight)):
            return False
        changes = cv2.absdiff(*(cv2.cvtColor(each.picture, cv2.COLOR_RGB2GRAY) for each in (one, other)))
        return bool(changes.max() <= _LARGEST_CHANGE)


def _was_saved_again(jpegs: Sequence[bytes]) -> bool:
    """Tell a JPEG that was saved again at the same size and quality from the next frame of a fixed camera.

    Saving again with the same tables leaves most blocks exactly as they were, while a sensor's noise changes most of
    those that have any detail.
    """
    one, other = map(_blocks_of, jpegs)
    if one is None or other is None or one.shape != other.shape:
        return False
    changes = cv2.absdiff(one, other).max(axis=1)
    detailed = np.ptp(one, axis=1) > _DETAIL
    unchanged = np.count_nonzero(changes[detailed] == 0)
    return bool(changes.max() <= _LARGEST_CHANGE and unchanged > _LEAST_SHARE_UNCHANGED * detailed.sum())


def _blocks_of(jpeg: bytes) -> NDArray[np.uint8] | None:
    """Return the brightness as the file holds it, with a row for each block, or None if it cannot be decoded."""
    grey = cv2.imdecode(np.frombuffer(jpeg or b" ", np.uint8), cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION)
    if grey is None:
        return None
    padded = np.pad(np.asarray(grey, np.uint8), [(0, -side % _BLOCK) for side in grey.shape], "edge")
    return padded.reshape(len(padded) // _BLOCK, _BLOCK, -1, _BLOCK).swapaxes(1, 2).reshape(-1, _BLOCK**2)
