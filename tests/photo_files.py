"""Image files as people's cameras and editors save them, and as transfers damage them."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image

from app.config.settings import Limits
from app.errors import ImageError
from app.formats.decode import decode, read_header

from .support import SAMPLE

END = b"\xff\xd9"


def cat(size=(144, 96)):
    with Image.open(SAMPLE) as image:
        return image.resize(size)


def save(image, format, **options):
    buffer = io.BytesIO()
    if format == "HEIC":
        heif = pillow_heif.from_pillow(image)
        heif.save(buffer, **options)
    else:
        image.save(buffer, format, **options)
    return buffer.getvalue()


def read(data, reduction=1, **limits):
    header = read_header(data, Limits(**limits))
    pixels = decode(data, header, reduction)
    width, height = (-(-side // reduction) for side in header.upright_size)
    assert (pixels.shape, pixels.dtype, pixels.flags.c_contiguous) == ((height, width, 3), np.uint8, True)
    return pixels


def refusal(data, **options):
    try:
        read(data, **options)
    except ImageError as error:
        return error
    raise AssertionError("the image was read")


def mean_error(pixels, expected):
    expected = np.asarray(expected)
    assert pixels.shape == expected.shape
    return np.abs(pixels.astype(int) - expected).mean()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(width, height, rows, *chunks, depth=8, colour_type=0):
    """`rows` are the packed samples of each row, however many the header promises."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + png_chunk(b"IEND", b"")


def jpeg_segment(marker, payload):
    return bytes((0xFF, marker)) + struct.pack(">H", len(payload) + 2) + payload


def overwrite(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def insert(data, at, new):
    return data[:at] + new + data[at:]


def noise(count, seed=0):
    """Bytes that hold no JPEG marker."""
    return np.random.default_rng(seed).integers(0, 255, count, np.uint8).tobytes()
