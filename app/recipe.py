"""A model's preprocessing as plain data, and the geometry that follows from it."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt

# The plain names are Pillow's antialiased filters. OpenCV's do not antialias, and give other pixels.
Filter = Literal[
    "nearest", "bilinear", "bicubic", "lanczos", "box", "hamming", "cv2_nearest", "cv2_linear", "cv2_cubic", "cv2_area"
]


class Recipe(BaseModel):
    """Turns upright RGB pixels into a model's input: resize, crop or pad, then `(pixel * scale - mean) / std`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: tuple[PositiveInt, PositiveInt]
    """Height and width of the model's input."""
    resize: Literal["stretch", "short_side", "pad"] = "stretch"
    resize_to: tuple[PositiveInt, PositiveInt] | None = None
    """Height and width to stretch to, to cover (`short_side`) or to fit into (`pad`). Default: `size`."""
    filter: Filter = "bilinear"
    crop_rounding: Literal["floor", "half_even"] = "floor"
    pad_color: tuple[int, int, int] = (0, 0, 0)
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    """One value, or one for each channel in the order of `channels`; `std` likewise."""
    std: tuple[float, ...] = (1.0,)
    layout: Literal["nchw", "nhwc"] = "nchw"
    exact: bool = False
    """Always decode in full and resize on the CPU."""


class Geometry(NamedTuple):
    """Resize the image to `width` x `height`, then take the recipe's `size` from `left`, `top`.

    Whatever falls outside the resized image is padding.
    """

    width: int
    height: int
    left: int
    top: int


def plan_geometry(recipe: Recipe, width: int, height: int) -> Geometry:
    """The resize and crop for an upright image. The CPU and GPU paths both follow this."""
    target_height, target_width = recipe.resize_to or recipe.size
    height_is_tighter = target_height * width >= target_width * height
    if recipe.resize == "stretch":
        new_width, new_height = target_width, target_height
    elif height_is_tighter == (recipe.resize == "short_side"):
        new_width, new_height = max(1, int(target_height * width / height)), target_height
    else:
        new_width, new_height = target_width, max(1, int(target_width * height / width))
    return Geometry(
        new_width,
        new_height,
        _centre(new_width - recipe.size[1], recipe),
        _centre(new_height - recipe.size[0], recipe),
    )


def _centre(excess: int, recipe: Recipe) -> int:
    if excess < 0:
        return -(-excess // 2)
    return round(excess / 2) if recipe.crop_rounding == "half_even" else excess // 2
