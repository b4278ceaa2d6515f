"""Describes a model's preprocessing as plain data, and derives the resize and crop from it."""

from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

RECIPE_VERSION = 1

# The plain names are Pillow's antialiased filters. OpenCV's do not antialias, and give other pixels.
Filter = Literal[
    "nearest", "bilinear", "bicubic", "lanczos", "box", "hamming", "cv2_nearest", "cv2_linear", "cv2_cubic", "cv2_area"
]
Rounding = Literal["floor", "half_even"]


def _repeated(count: int) -> BeforeValidator:
    """Let one number stand for a list."""

    def repeat(value: object) -> object:
        return (value,) * count if isinstance(value, int | float) and not isinstance(value, bool) else value

    return BeforeValidator(repeat)


def _read_region(value: object) -> object:
    """Take four fractions as a list or as text, and say what a region is if they are anything else."""
    parts = value.split(",") if isinstance(value, str) else value
    with suppress(TypeError, ValueError):
        left, top, right, bottom = map(float, cast(Any, parts))
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return left, top, right, bottom
    raise ValueError(
        "a region is the left, top, right and bottom edges in fractions of the photo, from 0 to 1, "
        "such as 0.5,0,1,1 for its right half"
    )


Region = Annotated[tuple[float, float, float, float], BeforeValidator(_read_region)]
_Side = Annotated[int, Field(gt=0, le=8192)]
_Byte = Annotated[int, Field(ge=0, le=255)]
BitDepth = Annotated[int, Field(ge=8, le=16)]
Size = Annotated[tuple[_Side, _Side], _repeated(2)]


class Recipe(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A recipe resizes upright RGB pixels, crops or pads them, and then computes `(pixel * scale - mean) / std`."""

    size: Size
    """The model's input has this height and width."""
    region: Annotated[Region | None, AfterValidator(lambda edges: None if edges == (0, 0, 1, 1) else edges)] = None
    """This part of the upright photo is cut out first, and the other keys treat it as the whole photo."""
    resize: Literal["stretch", "short_side", "pad"] = "stretch"
    resize_to: Size | None = None
    """The photo is stretched to, covers (`short_side`) or fits into (`pad`) this height and width, or else `size`."""
    filter: Filter = "bilinear"
    resize_rounding: Rounding = "floor"
    """This rounds the side that follows from the image's proportions."""
    crop_rounding: Rounding = "floor"
    pad_color: Annotated[tuple[_Byte, _Byte, _Byte], _repeated(3)] = (0, 0, 0)
    """The order is red, green and blue, whatever `channels` is."""
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    invert: bool = False
    """Black becomes white, as for a model of MNIST's light digits that is shown dark ones."""
    scale: float = Field(1 / 255, gt=0)
    mean: Annotated[tuple[float, ...], _repeated(1)] = (0.0,)
    """This and `std` have one value, or one for each channel in the order of `channels`."""
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], _repeated(1)] = (1.0,)
    layout: Literal["nchw", "nhwc"] = "nchw"
    exact: bool = False
    """An exact recipe's photos are always decoded in full."""
    bit_depth: BitDepth | None = None
    """This many bits of a 16-bit image's values are in use."""

    def to_table(self) -> dict[str, Any]:
        """Return the recipe as it is written to a file."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set() if self.invert else {"invert"})

    @property
    def channel_count(self) -> int:
        return 1 if self.channels == "gray" else 3

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """Return the shape of one image's tensor."""
        return (self.channel_count, *self.size) if self.layout == "nchw" else (*self.size, self.channel_count)

    @model_validator(mode="after")
    def _check_normalisation(self) -> Self:
        for key, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channel_count):
                raise ValueError(
                    f"{key} has {len(values)} values, but {self.channels} takes one for each channel, or one for all"
                )
        if self.scale > 1:
            raise ValueError(f"pixels are multiplied by scale; to divide by {self.scale:g}, write {1 / self.scale}")
        if max(self.mean) > 256 * self.scale:
            raise ValueError(
                f"mean {max(self.mean):g} is beyond the brightest scaled pixel, {255 * self.scale:g}; "
                "for a mean and std on the scale of 0 to 255, set scale = 1"
            )
        return self


class PixelBox(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def region_box(recipe: Recipe, width: int, height: int) -> PixelBox:
    """Return the recipe's region of an upright image, to the nearest pixel. It holds at least one."""
    if recipe.region is None:
        return PixelBox(0, 0, width, height)
    left, top, right, bottom = (
        round(edge * side) for edge, side in zip(recipe.region, (width, height) * 2, strict=True)
    )
    left, top = min(left, width - 1), min(top, height - 1)
    return PixelBox(left, top, max(right - left, 1), max(bottom - top, 1))


class Geometry(NamedTuple):
    """Resize the recipe's region to `width` x `height`, then take the recipe's `size` from `left`, `top`.

    Whatever falls outside the resized image is padding.
    """

    width: int
    height: int
    left: int
    top: int


def plan_geometry(recipe: Recipe, width: int, height: int) -> Geometry:
    """Return the resize and crop for the region of an upright image. The CPU and GPU paths both follow this."""
    _, _, width, height = region_box(recipe, width, height)
    target_height, target_width = recipe.resize_to or recipe.size
    height_is_tighter = target_height * width >= target_width * height
    if recipe.resize == "stretch":
        new_width, new_height = target_width, target_height
    elif recipe.resize_rounding == "half_even":
        # This is timm's order of operations, which decides the ties.
        ratio = (min if recipe.resize == "short_side" else max)(height / target_height, width / target_width)
        new_width, new_height = max(1, round(width / ratio)), max(1, round(height / ratio))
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


def seen_fractions(recipe: Recipe, width: int, height: int) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom edges of what the model sees, in fractions of the upright image."""
    box, geometry = region_box(recipe, width, height), plan_geometry(recipe, width, height)

    def across(x: int) -> float:
        return (box.left + min(max(x / geometry.width, 0), 1) * box.width) / width

    def down(y: int) -> float:
        return (box.top + min(max(y / geometry.height, 0), 1) * box.height) / height

    left, top = geometry.left, geometry.top
    return across(left), down(top), across(left + recipe.size[1]), down(top + recipe.size[0])


def _centre(excess: int, recipe: Recipe) -> int:
    if excess < 0:
        return -(-excess // 2)
    return round(excess / 2) if recipe.crop_rounding == "half_even" else excess // 2
