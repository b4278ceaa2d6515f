"""Completes an answer's heat map: by occlusion if the graph gave none, placed on the photo, and drawn on request."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from ..config.settings import Limits
from ..core.recipe import Recipe
from ..core.spec import ModelSpec
from ..decoders.cpu import CpuDecoder
from ..errors import ImageError
from ..formats.decode import read_header
from ..heads.base import DRAWN
from ..heads.heat_map import draw, occluded, occlusion_grid, placed
from ..preprocess import Pixels
from .items import Answer, Item

_LONGEST_DRAWN_SIDE = 4096


def add_heat_map(
    answer: Answer, item: Item, spec: ModelSpec, limits: Limits, run: Callable[[Sequence[Pixels]], list[list[float]]]
) -> None:
    """`answer` has kept its picture. `run` gives the model's outputs for such pictures."""
    if (grid := answer.values.get("heat_map")) is None:
        start = time.perf_counter()
        grid = occlusion_grid(np.array(run(occluded(answer.picture))), spec)
        answer.inference_seconds += time.perf_counter() - start
    if isinstance(item.image, np.ndarray):
        height, width = item.image.shape[:2]
    else:
        width, height = (item.header or read_header(item.image, limits)).upright_size
    answer.values["heat_map"] = heat_map = placed(grid, spec.recipe, width, height)
    if item.heads["heat_map"] == DRAWN:
        heat_map["jpeg"] = draw(_upright_photo(item, width, height, limits), heat_map)
    if not item.keep_picture:
        answer.picture = None


def _upright_photo(item: Item, width: int, height: int, limits: Limits) -> Pixels:
    scale = min(1, _LONGEST_DRAWN_SIDE / max(width, height))
    whole = Recipe(size=(max(1, round(height * scale)), max(1, round(width * scale))), scale=1)
    photo = CpuDecoder(whole, limits, may_reduce=True).decode_one(item)
    if isinstance(photo, ImageError):
        raise photo
    return np.asarray(photo)
