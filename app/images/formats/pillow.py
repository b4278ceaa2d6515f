"""Reads every format but JPEG, most of them through Pillow."""

import ctypes
import io
import itertools
import logging
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...errors import ImageError, install_command
from . import heif, png, raw, tiff, webp
from .declared import keep_code_points, read_declared
from .deep_colour import has_deep_colour, read_deep_colour
from .depth import FULL_WHITE, to_8_bits, white_of_16_bits
from .flatten import flatten
from .header import RAW, Header, check_size, damaged, orientation_in
from .netpbm import read_netpbm, read_netpbm_header
from .sniff import format_of, may_have_frames, sniff
from .upright import turn_upright

_PLUGINS = {"PNG": "Png", "WEBP": "WebP", "AVIF": "Avif", "GIF": "Gif", "BMP": "Bmp", "TIFF": "Tiff"}
# Pillow and the codec hold at most these bytes a pixel, even for deep colour. test_decode_memory.py checks them.
_SCRATCH = {"WEBP": 18, "AVIF": 18, "HEIC": 20, "GIF": 4, "BMP": 5, "TIFF": 12}
# A phone's usual HEIC has 8 bits and no alpha, so more of those fit in the memory budget at once.
_SHALLOW_HEIC_SCRATCH = 7
_SUBFILE_TYPE, _ORIENTATION, _TILE_WIDTH, _TILE_LENGTH, _SUBFILES = 254, 274, 322, 323, 330
_SMALLER_COPY_OR_MASK, _DNG_VERSION = 0b101, 50706
_HEIF_SIZE_BOX = re.compile(rb"\0\0\0\x14ispe\0\0\0\0(.{8})", re.DOTALL)
_UNREAD_LAYOUT = re.compile(r"unknown (pixel mode|data organization|raw mode)|Unsupported|Not implemented")


def read_other_header(data: bytes, max_pixels: int) -> Header:
    if raw.is_raw(data):
        return raw.read_raw_header(data, max_pixels)
    format = sniff(data)
    with _as_image_error(format, data, is_opening=True):
        # To open an animation of these two kinds, Pillow fills a whole canvas.
        if format == "PNG":
            return png.read_png_header(data, max_pixels)
        if format == "PNM":
            return read_netpbm_header(data)
        if sides := _gif_size(data) if format == "GIF" else webp.simple_size(data) if format == "WEBP" else None:
            return Header(format, *sides, scratch_bytes=_SCRATCH[format] * sides[0] * sides[1] + 2 * len(data))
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
            if format == "TIFF" and _ORIENTATION not in tags and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
                width, height = height, width  # Pillow will also follow XMP, but has not allowed for it yet.
            metadata = image.info if format in ("WEBP", "AVIF") else {}
            orientation = orientation_in(metadata.get("exif", b""), metadata.get("xmp", b""))
            is_shallow_heic = format == "HEIC" and image.mode == "RGB" and image.info.get("bit_depth") == 8
        bytes_a_pixel = _SHALLOW_HEIC_SCRATCH if is_shallow_heic else _SCRATCH[format]
        scratch = bytes_a_pixel * width * height + 8 * tile[0] * tile[1] + 2 * len(data)
        return Header(format, width, height, orientation, scratch_bytes=scratch)


def decode_other(
    data: bytes, header: Header, bit_depth: int | None, room: NDArray[np.uint8] | None
) -> NDArray[np.uint8]:
    with _as_image_error(header.format, data):
        if header.format == "PNM":
            values, white = read_netpbm(data)
            # Programs write 65,535 whatever the camera gives.
            return to_8_bits(values, white_of_16_bits(values.max(), None, bit_depth) if white == FULL_WHITE else white)
        if header.format == "WEBP" and (pixels := _decode_ordinary_webp(data, header, room)) is not None:
            return pixels
        picture = png.picture_only(data) if header.format == "PNG" else data
        with _open(picture, header.format, header.width * header.height) as image:
            tiff.guard_against_misreading(image)
            image.load()
            if image.size != (header.width, header.height):
                raise damaged(header.format, "its picture is not the size that its header gives")
            if header.format == "PNG":
                _finish_png(image, picture)
            if header.format == "BMP" and image.mode == "RGBA" and not image.getchannel("A").getbbox():
                image.putalpha(255)  # Browsers do so too, since Windows programs declare an alpha and leave it at zero.
            return _to_pixels(image, data, bit_depth)


def from_pillow(image: Image.Image, max_pixels: int, bit_depth: int | None) -> NDArray[np.uint8]:
    """Read an image that a program has opened or made, as its file would be read."""
    with _as_image_error(image.format or "image"):
        check_size(*image.size, max_pixels)
        data = _file_behind(image)
        tiff.guard_against_misreading(image)
        image.load()
        return turn_upright(_to_pixels(image, data, bit_depth), image.getexif().get(_ORIENTATION, 1))


def further_frames(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Yield one image again and again, moved to each frame but the one that is read as the photo."""
    for image in _opened_for_frames(data, max_pixels):
        with _as_image_error(image.format or "image"), suppress(EOFError):
            for number in filter(image.tell().__ne__, itertools.count()):
                image.seek(number)
                if not getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _SMALLER_COPY_OR_MASK:
                    yield image


def count_frames(data: bytes, max_pixels: int) -> int:
    """Return how many frames a file has, as far as it can be read. None of them is decoded."""
    count = 1
    with suppress(ImageError), _as_image_error("image"):
        if format_of(data) == "TIFF":  # Pillow's own count would include thumbnails and masks.
            for _ in further_frames(data, max_pixels):
                count += 1
        else:
            for image in _opened_for_frames(data, max_pixels):
                count += getattr(image, "is_animated", False)
                count = getattr(image, "n_frames", count)
    return count


def _opened_for_frames(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    if may_have_frames(data) and (header := read_other_header(data, max_pixels)).format != RAW:
        check_size(*header.upright_size, max_pixels)
        with _as_image_error(header.format), _open(data, header.format, max_pixels) as image:
            if header.format == "AVIF":
                keep_code_points(image, data)
            yield image


def _decode_ordinary_webp(data: bytes, header: Header, room: NDArray[np.uint8] | None) -> NDArray[np.uint8] | None:
    if not webp.simple_size(data):
        with _open(data, "WEBP", header.width * header.height) as image:
            if not webp.is_opaque_still(data, image.info.get("icc_profile")):
                return None
    return webp.decode_opaque(data, header, room)


def _file_behind(image: Image.Image) -> bytes:
    """Return the image's file where it holds more than Pillow reports, if it is still open or has a path."""
    if not (image.format in ("PNG", "AVIF") or (image.format == "TIFF" and has_deep_colour(image, b""))):
        return b""
    data, path = b"", getattr(image, "filename", "")
    # Loading drops `fp`. A PNG or a TIFF keeps the file as `_fp`, which raises ValueError once it is closed.
    with suppress(AttributeError, ValueError):
        file: Any = getattr(image, "fp", None) or vars(image).get("_fp")
        position = file.tell()
        file.seek(0)
        data = file.read()
        file.seek(position)
    if not data and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as saved:
            data = saved.read()
    return data if format_of(data) == image.format else b""


def _to_pixels(image: Image.Image, data: bytes, bit_depth: int | None) -> NDArray[np.uint8]:
    declared = read_declared(image, data)
    pixels = read_deep_colour(image, data, declared, bit_depth) if has_deep_colour(image, data) else None
    return flatten(image, declared, bit_depth) if pixels is None else pixels


def _open(data: bytes, format: str, max_pixels: int) -> Image.Image:
    _quieten_tiff()  # EXIF is TIFF too.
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
def _as_image_error(format: str, data: bytes = b"", *, is_opening: bool = False) -> Iterator[None]:
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(
            "too_large", "the image has too many pixels; scale it down, or raise limits.max_pixels"
        ) from None
    except Exception as error:  # On bad bytes Pillow's parsers raise nearly every built-in type.
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        is_unread = bool(_UNREAD_LAYOUT.search(cause))
        if format == "TIFF" and data:
            refusal = tiff.why_unread(data, is_layout_known=not (is_opening or is_unread))
            raise refusal or damaged(format, cause) from None
        if format in ("AVIF", "HEIC") and (codec := heif.foreign_codec(data)):
            cause, is_unread = f"it holds {codec}", True
        if is_unread:
            raise ImageError(
                "unsupported_format", f"this kind of {format} is not read ({cause}); convert it to PNG or JPEG"
            ) from None
        raise damaged(format, cause) from None


def _gif_size(data: bytes) -> tuple[int, int]:
    """Return the size of the canvas, grown to hold the first frame as Pillow grows it."""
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
    # This row is the last to be filled, since an interlaced file ends with its odd rows.
    row = image.height - 1 - (image.height % 2 if image.info.get("interlace") and image.height > 1 else 0)
    if not np.asarray(image.crop((0, row, image.width, row + 1))).any() and not png.has_every_row(data):
        raise damaged("PNG", "its last rows are missing")
    if "transparency" in image.info and image.mode in ("L", "RGB"):
        colour = png.transparent_colour(data)
        image.info["transparency"] = colour[0] if image.mode == "L" else colour[:3]


@cache
def _quieten_tiff() -> None:
    """Silence Pillow's and libtiff's complaints, which name no file. We do without the metadata or refuse the image."""
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin", append=True)
    logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)
    with suppress(OSError, AttributeError):  # libtiff's functions cannot be reached where it is linked statically.
        ctypes.CDLL(import_module("PIL._imaging").__file__).TIFFSetErrorHandler(None)
