"""Values of more than 8 bits, of which a camera may use fewer than the file has room for."""

import functools
import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_FULL_WHITE = 65535
_STRIP_VALUES = 1 << 18
_USUAL_DEPTHS = (8, 10, 12, 14)


def white_for(declared: int, highest: float, bit_depth: int | None) -> int:
    """The value of white in an image whose file says `declared`."""
    if declared != _FULL_WHITE:
        return declared
    if bit_depth:
        white: int = 2**bit_depth - 1
        if highest > white:
            _warn_once(f"a photo has values beyond --bit-depth {bit_depth}, which all become white; raise it")
        return white
    if highest and (depth := next((bits for bits in _USUAL_DEPTHS if highest < 2**bits), None)):
        _warn_once(
            f"a 16-bit photo has no value above {2**depth - 1:,} of 65,535, so the model sees it "
            f"{'dark' if depth > 12 else 'nearly black'}; if the camera gives {depth} bits, pass --bit-depth {depth}"
        )
    return declared


def to_8_bits(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    """RGB from grey, RGB or RGBA, which is laid on white."""
    pixels = np.empty((*values.shape[:2], 3), np.uint8)
    rows = max(1, _STRIP_VALUES // values[0].size)
    opaque = white if values.shape[2] == 4 and values[..., 3].max() <= white else _FULL_WHITE
    for top in range(0, len(values), rows):
        strip = values[top : top + rows].astype(np.float32)
        colours = np.minimum(strip[..., :3] * (255 / white), 255)
        if strip.shape[2] == 4:
            colours = 255 - (255 - colours) * (strip[..., 3:] / opaque)
        pixels[top : top + rows] = np.rint(colours)
    return pixels


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
