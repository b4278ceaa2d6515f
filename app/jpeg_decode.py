"""JPEG to pixels."""

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from .header import Header, damaged


def decode_jpeg(data: bytes, header: Header, reduction: int) -> NDArray[np.uint8]:
    height, width = -(-header.height // reduction), -(-header.width // reduction)
    try:
        return simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    except ValueError as error:
        raise damaged("JPEG", str(error)) from None
