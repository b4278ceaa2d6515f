"""Upright RGB pixels to a model's input, on the CPU."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .recipe import Recipe, plan_geometry

Pixels = NDArray[np.uint8]
"""Height x width x 3, RGB."""

_OPENCV_FILTERS = {
    "cv2_nearest": cv2.INTER_NEAREST,
    "cv2_linear": cv2.INTER_LINEAR,
    "cv2_cubic": cv2.INTER_CUBIC,
    "cv2_area": cv2.INTER_AREA,
}


def fit(pixels: Pixels, recipe: Recipe, full_size: tuple[int, int] | None = None) -> Pixels:
    """Resize and crop to the recipe's size: the picture that the model sees.

    `full_size` is the upright width and height of an image that was decoded at reduced scale.
    """
    geometry = plan_geometry(recipe, *(full_size or (pixels.shape[1], pixels.shape[0])))
    size = (geometry.width, geometry.height)
    if recipe.filter in _OPENCV_FILTERS:
        resized = np.asarray(cv2.resize(pixels, size, interpolation=_OPENCV_FILTERS[recipe.filter]), np.uint8)
    else:
        resized = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling[recipe.filter.upper()]))
    height, width = recipe.size
    return np.ascontiguousarray(resized[geometry.top : geometry.top + height, geometry.left : geometry.left + width])


def to_tensor(pictures: Sequence[Pixels], recipe: Recipe, dtype: str) -> NDArray[Any]:
    """Stack fitted pictures into the model's input, with its channel order, normalisation, layout and type."""
    tensor = cv2.dnn.blobFromImages(pictures, recipe.scale, swapRB=recipe.channels == "bgr")
    tensor -= np.array(recipe.mean, np.float32).reshape(-1, 1, 1)
    tensor /= np.array(recipe.std, np.float32).reshape(-1, 1, 1)
    if recipe.layout == "nhwc":
        tensor = tensor.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(tensor, dtype)
