"""Every format but JPEG, through Pillow."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .errors import ImageError
from .header import Header, check_size, damaged


def read_other_header(data: bytes, max_pixels: int) -> Header:
    try:
        image = Image.open(io.BytesIO(data), formats=["PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
    except Image.DecompressionBombError as error:
        raise ImageError("too_large", str(error)) from None
    except OSError:
        raise ImageError("unsupported_format", "this is not an image") from None
    check_size(*image.size, max_pixels)
    return Header(image.format or "", *image.size, scratch_bytes=8 * image.width * image.height)


def decode_other(data: bytes, header: Header) -> NDArray[np.uint8]:
    try:
        return np.asarray(Image.open(io.BytesIO(data), formats=[header.format]).convert("RGB"))
    except Exception as error:
        raise damaged(header.format, str(error)) from None
