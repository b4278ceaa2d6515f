"""The CPU's decoder takes every format, and its verdict on a file is final."""

import copy
import functools
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...config.settings import Limits
from ...core.budget import MemoryBudget
from ...core.failures import describe
from ...core.recipe import Recipe, plan_geometry, region_box
from ...errors import ImageError
from ...preprocess import Pixels, fit
from ..formats.decode import choose_reduction, decode, decoding_bytes, pixel_bytes, read_header
from ..formats.header import TENSOR, Header
from .decoder import Decoded, Decoder, Image, InputTensor

# A process has one budget, however many models it holds.
shared_budget = functools.cache(MemoryBudget)


def reduction_for(header: Header, recipe: Recipe) -> int:
    """Return how many times smaller to decode an image, where reduced decoding is allowed."""
    if recipe.exact:
        return 1
    width, height = header.upright_size
    box, geometry = region_box(recipe, width, height), plan_geometry(recipe, width, height)
    # This is the size that the whole photo would have at the scale of its resized region.
    return choose_reduction(header, (geometry.width * width // box.width, geometry.height * height // box.height))


class CpuDecoder(Decoder):
    name = "cpu"

    def __init__(self, recipe: Recipe, limits: Limits, *, may_reduce: bool, threads: int = 1) -> None:
        self._recipe, self._limits, self._may_reduce = recipe, limits, may_reduce
        self._budget = shared_budget(limits.host_decode_bytes)
        # Images so small that every thread's together hardly count skip the budget, and its lock.
        self._negligible_bytes = limits.host_decode_bytes // (8 * threads)

    def decode(self, images: Sequence[Image]) -> Sequence[Decoded]:
        return [self.decode_one(image) for image in images]

    def decode_one(self, item: Image) -> Decoded:
        recipe = item.recipe or self._recipe
        image: Any = bytes(item.image) if item.header else item.image
        if item.header and item.header.format == TENSOR:
            return _as_tensor(image, item.header.element_type, recipe)
        try:
            header = item.header or (read_header(image, self._limits) if type(image) is bytes else None)
        except Exception as error:
            return as_image_error(error)
        reduction = reduction_for(header, recipe) if header and self._may_reduce else 1
        room = self._room(pixel_bytes(header, reduction)) if header else None
        size = decoding_bytes(header, reduction) if header else 2 * image.nbytes
        self.busy_since = None  # Waiting for memory is not a hang.
        with nullcontext() if size <= self._negligible_bytes else self._budget.reserve(size):
            self.busy_since = time.monotonic()
            try:
                pixels = decode(image, header, reduction, room, recipe.bit_depth) if header else np.asarray(image)
            except Exception as error:
                return as_image_error(error)
            return self._fit(pixels, recipe, header.upright_size if header else (pixels.shape[1], pixels.shape[0]))

    def _room(self, size: int) -> Pixels | None:
        """Return where to put the next pixels, or None for new memory."""
        return None

    def _fit(self, pixels: Pixels, recipe: Recipe, full_size: tuple[int, int]) -> Decoded:
        try:
            return fit(pixels, recipe, full_size)
        except Exception as error:
            return as_image_error(error)


def _as_tensor(data: bytes, element_type: str, recipe: Recipe) -> Decoded:
    values = np.frombuffer(data, element_type).reshape(recipe.input_shape)
    if not np.isfinite(values).all():
        return ImageError("bad_request", "the tensor holds NaN or infinity; check how it was normalised")
    return values.view(InputTensor)


def as_image_error(error: Exception) -> ImageError:
    if isinstance(error, ImageError):
        # The copy has no traceback or cause, which would keep the image's buffers alive.
        return copy.copy(error)
    if isinstance(error, MemoryError):
        return ImageError("too_large", "there is not enough memory to decode it; save it smaller")
    return ImageError("corrupt_image", f"it cannot be decoded: {describe(error)}")
