"""Turns upright RGB pixels into a model's input, on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from .core import convolution
from .core.recipe import Geometry, Recipe, plan_geometry, region_box

Pixels = NDArray[np.uint8]
"""Pixels are RGB, in an array of height x width x 3."""

# Each of OpenCV's filters is paired with the one of Pillow's that is most like it when enlarging.
_OPENCV_FILTERS = {
    "cv2_nearest": (cv2.INTER_NEAREST, "nearest"),
    "cv2_linear": (cv2.INTER_LINEAR, "bilinear"),
    "cv2_cubic": (cv2.INTER_CUBIC, "bicubic"),
    "cv2_area": (cv2.INTER_AREA, "box"),
}
WORKING_PIXELS = 4_000_000
"""A resize allocates about this many pixels at most, whatever the image."""
_LONGEST_SIDE = 65_535
"""Filter tables grow with a side's length, so a side that is longer than a JPEG's can be is thinned out first."""
_FILTER_REACH = 4
_LEAST_MATRIX_PIXELS, _LONGEST_MATRIX_SIDE = 200 * 200, 10_000
# https://github.com/python-pillow/Pillow/pull/9549 changed the order of the passes, which decides the rounding.
_PILLOW_MAY_FILTER_DOWN_FIRST = int(PIL.__version__.split(".")[0]) >= 13


def fit(pixels: Pixels, recipe: Recipe, full_size: tuple[int, int] | None = None) -> Pixels:
    """Return the picture that the model sees: the recipe's region, resized and then cropped or padded to its size.

    `full_size` is the upright width and height of an image that was decoded at reduced scale.
    """
    geometry = plan_geometry(recipe, *(full_size or (pixels.shape[1], pixels.shape[0])))
    box = region_box(recipe, pixels.shape[1], pixels.shape[0])
    pixels = pixels[box.top : box.top + box.height, box.left : box.left + box.width]
    height, width = recipe.size
    rows = slice(max(geometry.top, 0), min(geometry.top + height, geometry.height))
    columns = slice(max(geometry.left, 0), min(geometry.left + width, geometry.width))
    size = geometry.width, geometry.height
    if not is_resized_whole(recipe, geometry):
        visible = _resize_window(pixels, recipe, geometry, rows, columns)
    elif _suits_matrices(pixels, recipe, size):
        down_first = filters_down_first((box.width, box.height), size)
        visible = convolution.resize_part(pixels, recipe.filter, size, rows, columns, down_first=down_first)
    else:
        visible = _resize(_thin_out(pixels), recipe, *size)[rows, columns]
    if visible.ndim == 2:
        visible = np.repeat(visible[..., None], 3, axis=2)
    if visible.shape[:2] == recipe.size:
        return np.ascontiguousarray(visible)
    picture = np.full((height, width, 3), padding_colour(recipe), np.uint8)
    top, left = max(-geometry.top, 0), max(-geometry.left, 0)
    picture[top : top + visible.shape[0], left : left + visible.shape[1]] = visible
    return picture


def is_resized_whole(recipe: Recipe, geometry: Geometry) -> bool:
    """Return False for a sliver that would grow so large that only the crop's part of it is resized."""
    return geometry.width * geometry.height <= max(WORKING_PIXELS, 16 * math.prod(recipe.size))


def filters_down_first(source_size: tuple[int, int], size: tuple[int, int]) -> bool:
    """Tell whether a resize with Pillow's filters changes the height first. Sizes are width and height."""
    loses_height = source_size[1] - size[1] > max(0, 2 * (source_size[0] - size[0]))
    return _PILLOW_MAY_FILTER_DOWN_FIRST and loses_height


def padding_colour(recipe: Recipe) -> tuple[int, int, int]:
    """Return the colour of a picture's padding. A grey recipe's pictures have three equal channels everywhere."""
    if recipe.channels != "gray":
        return recipe.pad_color
    grey = int(cv2.cvtColor(np.array([[recipe.pad_color]], np.uint8), cv2.COLOR_RGB2GRAY)[0, 0])
    return grey, grey, grey


def to_tensor(pictures: Sequence[Pixels], recipe: Recipe, dtype: str) -> NDArray[Any]:
    """Stack fitted pictures into the model's input, with its channel order, normalisation, layout and type."""
    planes: Sequence[NDArray[Any]] = [~picture for picture in pictures] if recipe.invert else pictures
    if recipe.channels == "gray":
        planes = [cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY) for picture in planes]
    tensor: NDArray[Any] = cv2.dnn.blobFromImages(planes, recipe.scale, swapRB=recipe.channels == "bgr")
    if any(recipe.mean):
        tensor -= np.array(recipe.mean, np.float32).reshape(-1, 1, 1)
    if set(recipe.std) != {1}:
        tensor /= np.array(recipe.std, np.float32).reshape(-1, 1, 1)
    if recipe.layout == "nhwc":
        tensor = tensor.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(tensor, dtype)


def _suits_matrices(pixels: Pixels, recipe: Recipe, size: tuple[int, int]) -> bool:
    """Leave to Pillow what it is quicker at, and sides whose weights would take megabytes."""
    height, width = pixels.shape[:2]
    is_worth_it = width * height >= _LEAST_MATRIX_PIXELS and (width, height) != size
    is_known = recipe.filter in convolution.FILTERS and recipe.channels != "gray"
    # Some releases of Pillow 12 go down the columns first in an image that is over 100 times as tall as wide.
    return is_known and is_worth_it and max(width, height) <= _LONGEST_MATRIX_SIDE and height <= 100 * width


def _resize(pixels: Pixels, recipe: Recipe, width: int, height: int) -> Pixels:
    if recipe.filter in _OPENCV_FILTERS:
        source = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if recipe.channels == "gray" else pixels
        return np.asarray(
            cv2.resize(source, (width, height), interpolation=_OPENCV_FILTERS[recipe.filter][0]), np.uint8
        )
    resample = Image.Resampling[recipe.filter.upper()]
    source_height, source_width = pixels.shape[:2]
    if source_height * source_width <= WORKING_PIXELS:
        return np.asarray(_to_pillow(pixels, recipe).resize((width, height), resample))
    if filters_down_first((source_width, source_height), (width, height)):
        return _resize(pixels.swapaxes(0, 1), recipe, height, width).swapaxes(0, 1)
    # Pillow would copy the whole image. Bands of rows give the same bytes, since it filters along the rows first.
    narrowed = Image.new("L" if recipe.channels == "gray" else "RGB", (width, source_height))
    band_height = max(1, WORKING_PIXELS // 4 // source_width)
    for top in range(0, source_height, band_height):
        band = _to_pillow(pixels[top : top + band_height], recipe)
        narrowed.paste(band.resize((width, band.height), resample), (0, top))
    return np.asarray(narrowed.resize((width, height), resample))


def _resize_window(pixels: Pixels, recipe: Recipe, geometry: Geometry, rows: slice, columns: slice) -> Pixels:
    """Resize only the part of a sliver that the crop keeps. Resized whole, it could take gigabytes."""
    source_rows, top, bottom = _source_span(rows, pixels.shape[0] / geometry.height, pixels.shape[0])
    source_columns, left, right = _source_span(columns, pixels.shape[1] / geometry.width, pixels.shape[1])
    name = _OPENCV_FILTERS[recipe.filter][1] if recipe.filter in _OPENCV_FILTERS else recipe.filter
    size = (columns.stop - columns.start, rows.stop - rows.start)
    window = _to_pillow(pixels[source_rows, source_columns], recipe)
    return np.asarray(window.resize(size, Image.Resampling[name.upper()], (left, top, right, bottom)))


def _source_span(kept: slice, step: float, length: int) -> tuple[slice, float, float]:
    """Return the source pixels that the kept ones depend on, and where the kept ones begin and end among them."""
    start, stop = kept.start * step, min(kept.stop * step, length)
    margin = _FILTER_REACH * max(step, 1)
    first = max(0, math.floor(start - margin))
    return slice(first, math.ceil(stop + margin)), start - first, stop - first


def _thin_out(pixels: Pixels) -> Pixels:
    return pixels[:: math.ceil(pixels.shape[0] / _LONGEST_SIDE), :: math.ceil(pixels.shape[1] / _LONGEST_SIDE)]


def _to_pillow(pixels: Pixels, recipe: Recipe) -> Image.Image:
    image = Image.fromarray(pixels)
    # Training pipelines turn an image grey before they resize it.
    return image.convert("L") if recipe.channels == "gray" else image
