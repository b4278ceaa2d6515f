"""What a Python program may pass as an image."""

import os
from typing import BinaryIO

import numpy as np
from PIL import Image

from ..config.settings import MIB, Limits
from ..errors import ImageError
from ..formats.header import check_size, too_many_bytes
from ..formats.pillow import from_pillow
from ..preprocess import Pixels
from .files import Source, read_file

ImageLike = str | os.PathLike[str] | bytes | Pixels | Image.Image | BinaryIO | Source


def is_one_image(value: object) -> bool:
    is_pixels = isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim == 3)
    return is_pixels or isinstance(value, str | bytes | os.PathLike) or hasattr(value, "readinto")


def load_image(
    image: object, limits: Limits, bit_depth: int | None
) -> tuple[str | None, bytes | Pixels | ImageError, None]:
    """Its name and its content, in the form of a `Source`."""
    if isinstance(image, str | os.PathLike):
        return os.fspath(image), read_file(image, limits.max_bytes), None
    name = getattr(image, "filename", None) or getattr(image, "name", None)
    name = os.fspath(name) if isinstance(name, str | os.PathLike) else None
    try:
        return name, _content(image, limits, bit_depth), None
    except ImageError as error:
        return name, error, None


def _content(image: object, limits: Limits, bit_depth: int | None) -> bytes | Pixels:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return from_pillow(image, limits.max_pixels, bit_depth)
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            wanted = "an array must be height x width x 3, uint8 and RGB"
            raise ImageError("unsupported_format", f"{wanted}; this one is {image.dtype} {list(image.shape)}")
        check_size(image.shape[1], image.shape[0], limits.max_pixels)
        # A copy, since callers such as video readers fill the same array again while we still work on it.
        return np.array(image, order="C")
    if not (read := getattr(image, "read", None)) or not isinstance(read(0), bytes):
        kinds = "a path, bytes, a file opened with 'rb', a Pillow image or an RGB array"
        raise TypeError(f"an image is {kinds}, not {type(image).__name__}")
    content = bytearray()
    try:
        while piece := read(MIB):
            content += piece
            if len(content) > limits.max_bytes:
                raise too_many_bytes(limits.max_bytes)
    except OSError as error:
        raise ImageError("unreadable", f"the file cannot be read: {error.strerror or error}") from None
    return bytes(content)
