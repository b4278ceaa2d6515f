"""Reads what a file other than a JPEG declares about the meaning of its values."""

from typing import NamedTuple

from PIL import Image

from ...errors import ImageError
from . import heif, png, tiff
from .depth import FULL_WHITE
from .profiles import FarSpace, space_of_code_points, space_of_profile

_CODE_POINTS = "onnx_classify_code_points"


class Declared(NamedTuple):
    white: int | None = None
    """This is the value of white among values of more than 8 bits."""
    space: FarSpace | None = None


def read_declared(image: Image.Image, data: bytes) -> Declared:
    """Read an image's tags, and those in its file `data` that Pillow passes over. `data` may be empty."""
    icc, white = image.info.get("icc_profile"), tiff.tagged_white(image)
    nclx = image.info.get("nclx_profile")
    code_points = (nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx and not icc else None
    if data and image.format == "PNG":
        icc, code_points, white = png.read_colour_chunks(data)
    elif not icc and (image.format == "AVIF" or _CODE_POINTS in image.info):
        code_points = keep_code_points(image, data)
    space = space_of_code_points(*code_points) if code_points else space_of_profile(icc)
    # A colour space gives each value its meaning, so such a photo is as dark as it looks.
    return Declared(white or (FULL_WHITE if icc or code_points else None), space)


def keep_code_points(image: Image.Image, data: bytes) -> tuple[int, int] | None:
    """Return an AVIF's code points, and keep them with the image and its copies, since loading drops the file."""
    if data:
        image.info[_CODE_POINTS] = heif.primary_code_points(data)
    elif _CODE_POINTS not in image.info:
        raise ImageError(
            "unsupported_format",
            "Pillow has loaded this AVIF and kept neither its file nor its colour space; pass its path or its bytes",
        )
    points: tuple[int, int] | None = image.info[_CODE_POINTS]
    return points
