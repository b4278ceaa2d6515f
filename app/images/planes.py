"""The commonest kind of video frame stays as it was decoded, until a decoder on the CPU or the GPU makes it RGB."""

import functools
from typing import Any

import cv2
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..preprocess import Pixels
from .formats.upright import turn_upright

# These are the shares of red and blue in luma, by ITU-T H.273's code for the matrix. Code 2 means that none is stated.
LUMA_SHARES = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), 6: (0.299, 0.114)}


class Planes(Struct, eq=False, gc=False):
    """These are 8-bit YCbCr with chroma halved both ways. They stand for the upright RGB that `np.asarray` gives."""

    planes: list[Pixels]
    """Each row may end in padding."""
    width: int
    height: int
    to_rgb: NDArray[np.float64]
    orientation: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.width, self.height, 3) if self.orientation > 4 else (self.height, self.width, 3)

    @property
    def nbytes(self) -> int:
        return 3 * self.width * self.height

    def __array__(self, dtype: Any = None, copy: Any = None) -> Pixels:
        luma, *chroma = self.planes
        enlarged = [cv2.resize(each[:, : (self.width + 1) // 2], None, fx=2, fy=2) for each in chroma]
        merged = cv2.merge([each[: self.height, : self.width] for each in (luma, *enlarged)])
        return turn_upright(np.asarray(cv2.transform(merged, self.to_rgb, merged), np.uint8), self.orientation)


@functools.cache
def rgb_matrix(matrix_code: int, is_full_range: bool) -> NDArray[np.float64]:
    """Return the 3 x 4 matrix that takes 8-bit YCbCr to RGB."""
    red, blue = LUMA_SHARES[matrix_code]
    luma = np.array([red, 1 - red - blue, blue])
    from_rgb = np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
    matrix = np.linalg.inv(from_rgb) * (1 if is_full_range else 255 / np.array([219, 224, 224]))
    return np.column_stack([matrix, -matrix @ [0 if is_full_range else 16, 128, 128]])
