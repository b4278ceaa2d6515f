"""A Pillow image of any mode and depth as 8-bit RGB on white."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import ImageError
from .depth import white_for

# Converting in strips keeps the intermediate copies small.
_STRIP_PIXELS = 1 << 18
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0


def flatten(image: Image.Image, bit_depth: int | None = None) -> NDArray[np.uint8]:
    width, height = image.size
    levels = _black_and_white(image, bit_depth) if image.mode[0] in "IF" else None
    pixels = np.empty((height, width, 3), np.uint8)
    for rows, strip in _strips(image):
        pixels[rows] = _scale_grey(strip, *levels) if levels else np.asarray(_on_white(strip))
    return pixels


def _strips(image: Image.Image) -> Iterator[tuple[slice, Image.Image]]:
    width, height = image.size
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        yield slice(top, top + rows), image.crop((0, top, width, min(top + rows, height)))


def _on_white(strip: Image.Image) -> Image.Image:
    if not strip.has_transparency_data:
        return strip if strip.mode == "RGB" else strip.convert("RGB")
    strip = strip.convert("RGBA")
    page = Image.new("RGB", strip.size, "white")
    page.paste(strip, mask=strip)
    return page


def _scale_grey(strip: Image.Image, black: int, white: int) -> NDArray[np.uint8]:
    values = np.asarray(strip)
    grey = np.rint((values.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255)
    if not np.isfinite(grey).all():
        raise _not_a_photo("values that are not numbers")
    if "transparency" in strip.info:
        grey[values == strip.info["transparency"]] = 255
    return np.asarray(grey[..., None], np.uint8)


def _black_and_white(image: Image.Image, bit_depth: int | None) -> tuple[int, int]:
    """The values of black and white in grey of more than 8 bits."""
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        highest = max(np.asarray(strip).max() for _, strip in _strips(image))
        white = white_for(2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1, highest, bit_depth)
    else:
        # Floats and wide integers declare no range, so take the customary one that fits. Filters overshoot a little.
        low, high = cast(tuple[float, float], image.getextrema())
        white = next((top for top in (1, 255, 65535) if -max(high, 1) / 4 <= low and high <= 1.25 * top), 0)
        if not white:
            raise _not_a_photo(f"values from {low:g} to {high:g}")
    return (white, 0) if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else (0, white)


def _not_a_photo(found: str) -> ImageError:
    return ImageError(
        "unsupported_format", f"the image holds {found}, so black and white are unknown; save it with 8 or 16 bits"
    )
