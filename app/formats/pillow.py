"""Every format but JPEG, most through Pillow."""

import ctypes
import io
import itertools
import logging
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..errors import ImageError, install_command
from . import png, raw
from .depth import to_8_bits, white_for
from .flatten import flatten
from .header import RAW, Header, check_size, damaged, exif_orientation
from .netpbm import read_netpbm, read_netpbm_header
from .sniff import format_of, sniff

_PLUGINS = {"PNG": "Png", "WEBP": "WebP", "AVIF": "Avif", "GIF": "Gif", "BMP": "Bmp", "TIFF": "Tiff"}
# Peak bytes a pixel in Pillow and the codec, with room for deep colour. test_decode_memory.py checks them.
_SCRATCH = {"WEBP": 18, "AVIF": 18, "HEIC": 20, "GIF": 4, "BMP": 5, "TIFF": 12}
_SUBFILE_TYPE, _BITS_PER_SAMPLE, _TILE_WIDTH, _TILE_LENGTH, _SUBFILES = 254, 258, 322, 323, 330
_SMALLER_COPY_OR_MASK, _DNG_VERSION = 0b101, 50706
# These spare opening every still picture twice.
_SIGNS_OF_FRAMES, _START = {"PNG": b"acTL", "WEBP": b"ANIM", "AVIF": b"avis"}, 1 << 18
_HEIF_SIZE_BOX = re.compile(rb"\0\0\0\x14ispe\0\0\0\0(.{8})", re.DOTALL)


def read_other_header(data: bytes, max_pixels: int) -> Header:
    if raw.is_raw(data):
        return raw.read_raw_header(data, max_pixels)
    format = sniff(data)
    with _as_image_error(format):
        # To open an animation of these two kinds, Pillow fills a whole canvas.
        if format == "PNG":
            return png.read_png_header(data, max_pixels)
        if format == "PNM":
            return read_netpbm_header(data)
        if format == "GIF":
            width, height = _gif_size(data)
            return Header(format, width, height, scratch_bytes=_SCRATCH[format] * width * height)
        if format in ("AVIF", "HEIC"):
            # Past their own limits, the libraries fail as they do for a damaged file.
            for size in _HEIF_SIZE_BOX.findall(data, 0, 65536):
                check_size(int.from_bytes(size[:4]), int.from_bytes(size[4:]), max_pixels)
        with _open(data, format, max_pixels) as image:
            width, height = image.size
            tags = getattr(image, "tag_v2", {})
            # Pillow would read only the thumbnail.
            if _DNG_VERSION in tags or (tags.get(_SUBFILE_TYPE) == 1 and _SUBFILES in tags):
                return raw.read_raw_header(data, max_pixels)
            tile = (tags.get(_TILE_WIDTH, 1), tags.get(_TILE_LENGTH, 1))
            check_size(*tile, max(max_pixels, 1024 * 1024))
            # Pillow turns a TIFF, and libheif a HEIC, and they report the size as turned.
            exif = image.info.get("exif", b"") if format in ("WEBP", "AVIF") else b""
        scratch = _SCRATCH[format] * width * height + 8 * tile[0] * tile[1] + 2 * len(data)
        return Header(format, width, height, exif_orientation(exif), scratch_bytes=scratch)


def decode_other(data: bytes, header: Header, bit_depth: int | None) -> NDArray[np.uint8]:
    with _as_image_error(header.format):
        if header.format == "PNM":
            values, white = read_netpbm(data)
            return to_8_bits(values, white_for(white, values.max(), bit_depth))
        if header.format == "PNG":
            data = png.picture_only(data)
        with _open(data, header.format, header.width * header.height) as image:
            image.load()
            if image.size != (header.width, header.height):
                raise damaged(header.format, "its picture is not the size that its header gives")
            if header.format == "PNG":
                _finish_png(image, data)
            if header.format == "BMP" and image.mode == "RGBA" and not image.getchannel("A").getbbox():
                image.putalpha(255)  # as in browsers: Windows programs declare an alpha and leave it at zero
            if _has_deep_colour(image, data):
                if bit_depth:
                    return _read_deep_colour(data, header, bit_depth)
                white_for(65535, 256 * max(high for _, high in cast(Any, image.getextrema())[:3]) + 1, None)
            return flatten(image, bit_depth)


def from_pillow(image: Image.Image, max_pixels: int, bit_depth: int | None) -> NDArray[np.uint8]:
    """An image that a program has opened or made, read as its file would be."""
    with _as_image_error(image.format or "image"):
        check_size(*image.size, max_pixels)
        return flatten(ImageOps.exif_transpose(image), bit_depth)


def further_frames(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """The same image again and again, at each frame after its first."""
    format = format_of(data)
    if format not in ("GIF", "TIFF", "PNG", "WEBP", "AVIF") or _SIGNS_OF_FRAMES.get(format, b"") not in data[:_START]:
        return
    if (header := read_other_header(data, max_pixels)).format == RAW:
        return
    with _as_image_error(format):
        check_size(*header.upright_size, max_pixels)
        with _open(data, format, max_pixels) as image:
            for number in itertools.count(1):
                try:
                    image.seek(number)
                except EOFError:
                    return
                if not getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _SMALLER_COPY_OR_MASK:
                    yield image


def _has_deep_colour(image: Image.Image, data: bytes) -> bool:
    """Pillow keeps only the high byte of each value."""
    bits = data[24] if image.format == "PNG" else getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (8,))[0]
    return bits == 16 and image.mode in ("RGB", "RGBA")


def _read_deep_colour(data: bytes, header: Header, bit_depth: int) -> NDArray[np.uint8]:
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.shape[:2] != (header.height, header.width):
        raise ImageError("unsupported_format", f"--bit-depth cannot read this kind of {header.format}; save it as PNG")
    values[..., :3] = values[..., 2::-1]
    return to_8_bits(values, white_for(65535, values[..., :3].max(), bit_depth))


def _open(data: bytes, format: str, max_pixels: int) -> Image.Image:
    _quieten_tiff()  # EXIF is TIFF too
    # Pillow has a lower limit of its own, for the whole process and with no way round it for one image.
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    if format == "HEIC":
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise ImageError(
                "unsupported_format", f"HEIC photos need the heic extra; run {install_command('heic')}"
            ) from None
        reader = HeifImageFile
    else:
        # Unlike Image.open, a plugin's own class says why it refuses a file.
        plugin = _PLUGINS[format]
        reader = getattr(import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    image: Image.Image = reader(io.BytesIO(data))
    return image


@contextmanager
def _as_image_error(format: str) -> Iterator[None]:
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(
            "too_large", "the image has too many pixels; scale it down, or raise limits.max_pixels"
        ) from None
    except Exception as error:  # on bad bytes Pillow's parsers raise nearly every built-in type
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        if re.match(r"unknown pixel mode|unknown data organization|Unsupported BMP", cause):
            raise ImageError(
                "unsupported_format", f"this kind of {format} is not read ({cause}); convert it to PNG or JPEG"
            ) from None
        raise damaged(format, cause) from None


def _gif_size(data: bytes) -> tuple[int, int]:
    """The canvas, grown to hold the first frame as Pillow grows it."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13 + (6 << (flags & 7) if flags & 0x80 else 0)
    in_extension = False
    for _ in range(100_000):
        if in_extension:
            in_extension = data[at] != 0
            at += 1 + data[at]
        elif data[at] == ord(","):
            left, top, frame_width, frame_height = struct.unpack_from("<4H", data, at + 1)
            return max(width, left + frame_width), max(height, top + frame_height)
        else:
            in_extension = data[at] == ord("!")
            at += 2 if in_extension else 1
    raise damaged("GIF", "it holds no picture")


def _finish_png(image: Image.Image, data: bytes) -> None:
    # The last row to be filled: an interlaced file ends with its odd rows.
    row = image.height - 1 - (image.height % 2 if image.info.get("interlace") and image.height > 1 else 0)
    if not np.asarray(image.crop((0, row, image.width, row + 1))).any() and not png.has_every_row(data):
        raise damaged("PNG", "its last rows are missing")
    if "transparency" in image.info and image.mode in ("L", "RGB"):
        colour = png.transparent_colour(data)
        image.info["transparency"] = colour[0] if image.mode == "L" else colour[:3]


@cache
def _quieten_tiff() -> None:
    """Pillow and libtiff print complaints that name no file. We either do without the metadata or refuse the image."""
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin", append=True)
    logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)
    with suppress(OSError, AttributeError):  # libtiff's functions cannot be reached where it is linked statically
        ctypes.CDLL(import_module("PIL._imaging").__file__).TIFFSetErrorHandler(None)
