"""Reads when, where and with what a photo was taken."""

import contextlib
import io
import re
import warnings
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from ...config.settings import Limits
from .decode import read_header
from .header import RAW
from .raw import read_preview

_Tags = Mapping[int, Any]
# `DateTime` is not among these, since editors set it to the time of saving.
_TIMES = (
    (Base.DateTimeOriginal, Base.SubsecTimeOriginal, Base.OffsetTimeOriginal),
    (Base.DateTimeDigitized, Base.SubsecTimeDigitized, Base.OffsetTimeDigitized),
)
_TIME = re.compile(r"(\d{4})[:/-](\d\d)[:/-](\d\d)[ T](\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]\d\d:\d\d)?")
_OFFSET = re.compile(r"[+-](?:0\d|1[0-4]):[0-5]\d")
# Olympus and Panasonic write TIFFs under signatures of their own.
_LIKE_TIFF = re.compile(rb"II(?:\*\0|R[OS]|U\0)|MM(?:\0\*|OR)")
_CR3_START = 1 << 18
_EXIF_IN_PNG = re.compile(rb"eXIf|Raw profile type exif")

# Pillow warns of each odd tag, and reads the others all the same.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


class Capture(NamedTuple):
    """These are `Result`'s fields of the same names, as None where the file does not say. The size is upright."""

    taken: str | None = None
    latitude: float | None = None
    longitude: float | None = None
    camera: str | None = None
    width: int | None = None
    height: int | None = None


def read_capture(data: bytes, limits: Limits) -> Capture:
    header = read_header(data, limits)
    size = _raw_size(data) if header.format == RAW else header.upright_size
    tags: _Tags = {}
    place: _Tags = {}
    with contextlib.suppress(Exception):  # On bad bytes Pillow's parsers raise nearly every built-in type.
        tags, place = _raw_tags(data) if header.format == RAW else _tags(data, header.format)
    return Capture(
        _taken(tags), *_place(place), camera_name(_text(tags.get(Base.Make)), _text(tags.get(Base.Model))), *size
    )


def _tags(data: bytes, format: str) -> tuple[_Tags, _Tags]:
    if format == "HEIC":
        from pillow_heif import open_heif

        return _directories(_exif(open_heif(io.BytesIO(data)).info.get("exif") or b""))
    if format == "PNG" and not _EXIF_IN_PNG.search(data):  # Pillow would decode the picture to look behind it.
        return {}, {}
    if format == "JPEG":
        from PIL.JpegImagePlugin import JpegImageFile

        return _directories(JpegImageFile(io.BytesIO(data)).getexif())  # `Image.open` has a lower limit on pixels.
    with Image.open(io.BytesIO(data)) as image:
        return _directories(image.getexif())


def _raw_tags(data: bytes) -> tuple[_Tags, _Tags]:
    if _LIKE_TIFF.match(data):
        return _directories(_exif((b"II*\0" if data.startswith(b"II") else b"MM\0*") + data[4:]))
    if data.startswith(b"ftypcrx ", 4):
        return {**_cr3_box(data, b"CMT1"), **_cr3_box(data, b"CMT2")}, _cr3_box(data, b"CMT4")
    return _tags(read_preview(data)[0], "JPEG")


def _cr3_box(data: bytes, name: bytes) -> _Tags:
    """Return one directory of a CR3, which keeps each as a TIFF in a box of its own."""
    at = data.find(name, 4, _CR3_START)
    return _exif(data[at + 4 : at - 4 + int.from_bytes(data[at - 4 : at])]) if at > 0 else {}


def _raw_size(data: bytes) -> tuple[int, int]:
    """Return the size of the raw picture, which the preview may lack."""
    import rawpy

    with rawpy.imread(io.BytesIO(data)) as photo:
        sizes = photo.sizes
    width, height = sizes.crop_width or sizes.width, sizes.crop_height or sizes.height
    return (height, width) if sizes.flip & 4 else (width, height)


def _exif(tiff: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(tiff)
    return exif


def _directories(exif: Image.Exif) -> tuple[_Tags, _Tags]:
    first: _Tags = {tag: exif[tag] for tag in (Base.Make, Base.Model, Base.DateTimeOriginal) if tag in exif}
    return {**first, **exif.get_ifd(IFD.Exif)}, exif.get_ifd(IFD.GPSInfo)


def _text(value: object) -> str:
    # Pillow reads text as Latin-1, while cameras write ASCII or UTF-8.
    stored = value.encode("latin-1", "replace") if isinstance(value, str) else value
    return stored.partition(b"\0")[0].decode(errors="replace").strip() if isinstance(stored, bytes) else ""


def _taken(tags: _Tags) -> str | None:
    for time_tag, fraction_tag, offset_tag in _TIMES:
        if found := _TIME.fullmatch(_text(tags.get(time_tag))):
            digits, offset = _text(tags.get(fraction_tag)), _text(tags.get(offset_tag))
            fraction = found[5] or (f".{digits}" if digits.isdecimal() else "")
            offset = found[6] or (offset if _OFFSET.fullmatch(offset) else "")
            with contextlib.suppress(ValueError):  # A camera whose clock is not set writes zeros.
                return datetime.fromisoformat(found.expand(r"\1-\2-\3T\4") + fraction + offset).isoformat()
    return None


def _place(tags: _Tags) -> tuple[float | None, float | None]:
    latitude = _degrees(tags.get(GPS.GPSLatitude), tags.get(GPS.GPSLatitudeRef), {"N": 1, "S": -1}, 90)
    longitude = _degrees(tags.get(GPS.GPSLongitude), tags.get(GPS.GPSLongitudeRef), {"E": 1, "W": -1}, 180)
    # A receiver that has no fix writes zeros, or marks its last place as void.
    if latitude is None or longitude is None or not (latitude or longitude) or _text(tags.get(GPS.GPSStatus)) == "V":
        return None, None
    return latitude, longitude


def _degrees(parts: Any, side: object, signs: Mapping[str, int], most: int) -> float | None:
    try:
        value = sum(float(part) / 60**place for place, part in enumerate(parts))
        return round(signs[_text(side)[:1].upper()] * value, 7) if 0 <= value <= most else None
    except (TypeError, ValueError, KeyError, OverflowError):
        return None


def camera_name(make: str, model: str) -> str | None:
    repeats_make = model.casefold().startswith(make.casefold().partition(" ")[0])
    return (model if repeats_make else f"{make} {model}".strip()) or None
