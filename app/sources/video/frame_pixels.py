"""Turns a decoded frame into the upright sRGB pixels that a player would show."""

import struct
from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.frame import VideoFrame
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from ...errors import ImageError
from ...images.formats.header import check_size
from ...images.formats.profiles import space_of_code_points
from ...images.formats.to_srgb import conversion_from
from ...images.formats.upright import turn_upright
from ...images.planes import LUMA_SHARES, Planes, rgb_matrix
from ...preprocess import Pixels

# FFmpeg's quick conversion repeats each sample of colour and rounds down, where a JPEG's decoder does neither.
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# The signs of a display matrix's first two rows give an EXIF orientation.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_BAND_ROWS = 64
_USUAL_FORMATS = ("yuv420p", "yuvj420p")


class FrameConverter:
    """A converter serves one thread. `pixel_shape` is a stored pixel's width over its height, if that is known."""

    def __init__(self, pixel_shape: Fraction | None, max_pixels: int) -> None:
        self._pixel_shape, self._max_pixels = pixel_shape or 1, max_pixels
        self._reformatter = VideoReformatter()

    def pixels(self, frame: VideoFrame) -> Pixels | Planes:
        check_size(max(frame.width, self._width(frame)), frame.height, self._max_pixels)
        if not (space := space_of_code_points(frame.color_primaries, frame.color_trc)):
            if frame.format.name in _USUAL_FORMATS and frame.colorspace in LUMA_SHARES and self._pixel_shape == 1:
                return _planes(frame)
            return turn_upright(self._rgb(frame, "rgb24"), _orientation(frame))
        deep = self._rgb(frame, "gbrp16le")  # With these flags, FFmpeg gives wrong colours in rgb48.
        convert, pixels = conversion_from(space, int(deep.max()) / 65535), np.empty(deep.shape, np.uint8)
        for top in range(0, len(deep), _BAND_ROWS):
            pixels[top : top + _BAND_ROWS] = np.rint(
                convert(np.asarray(deep[top : top + _BAND_ROWS] / 257, np.float32))
            )
        return turn_upright(pixels, _orientation(frame))

    def _width(self, frame: VideoFrame) -> int:
        return max(1, round(frame.width * self._pixel_shape))

    def _rgb(self, frame: VideoFrame, format: str) -> Pixels:
        try:
            converted = self._reformatter.reformat(
                frame,
                self._width(frame),
                format=format,
                interpolation=_EXACT,
                src_color_range=frame.color_range,
                dst_color_range=ColorRange.JPEG,
                threads=1,
            )
        except av.FFmpegError:
            raise ImageError("unsupported_format", "its colour space is not read; convert it to BT.709") from None
        # A decoder may still need its own frame, and turning the pixels overwrites them.
        return np.array(converted.to_ndarray(), order="C", copy=True if converted is frame else None)


def _planes(frame: VideoFrame) -> Planes:
    planes = [np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size) for plane in cast(Any, frame.planes)]
    is_full_range = frame.color_range == ColorRange.JPEG or frame.format.name == "yuvj420p"
    return Planes(planes, frame.width, frame.height, rgb_matrix(frame.colorspace, is_full_range), _orientation(frame))


def _orientation(frame: VideoFrame) -> int:
    # `frame.side_data` would make a cycle, which keeps the frame's memory until the garbage collector runs.
    if (matrix := SideDataContainer(frame).get(Type.DISPLAYMATRIX)) is None:  # type: ignore[call-arg]
        return 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    sides = (0, b, c, 0) if abs(b) > abs(a) else (a, 0, 0, d)
    signs = [(value > 0) - (value < 0) for value in sides]
    return _ORIENTATIONS.get((signs[0], signs[1], signs[2], signs[3]), 1)
