"""Tells which format some bytes are in, whatever the file is called."""

import re

from ...errors import ImageError
from .png import is_animated

SNIFF_BYTES = 512
_DICOM = rb".{128}DICM"
_READ = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "PNM": rb"P[1-6](?:\s|#[^\r\n]*[\r\n])+(?:\d+[\s#]|#)",
    # These match the major brand or any compatible one. `mif1` alone says only that it holds images.
    "AVIF": rb"....ftyp(?:....){0,8}?avi[fs]",
    "HEIC": rb"....ftyp(?:....){0,8}?(?:he[iv][cxms]|m[is]f1)",
}
_MISTAKEN_FOR_PHOTOS = {
    "an SVG drawing": rb"\W*<(?:svg|\?xml.*<svg|!DOCTYPE svg)",
    "a web page, perhaps from a download that failed": rb"(?i)\W*<(?:!doctype html|html)",
    "a Git LFS pointer; `git lfs pull` fetches the image itself": rb"version https://git-lfs",
    "an image as base64 text, not as bytes": rb"data:image/|/9j/|iVBORw0KGgo",
    "a PDF document": rb"%PDF",
    "a JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000 image": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "a DICOM scan": _DICOM,
    "a Photoshop document": rb"8BPS",
    "an OpenEXR image": rb"v/1\x01",
    "a video": rb"....ftyp|RIFF....AVI |\x1a\x45\xdf\xa3",
    "a ZIP archive": rb"PK\x03\x04",
}
# Looking for these near the start spares opening every still picture twice.
_SIGNS_OF_FRAMES = {"WEBP": b"ANIM", "AVIF": b"avis", "GIF": b"", "TIFF": b"", "HEIC": b""}
_SIGNS_BYTES = 1 << 18


def format_of(data: bytes) -> str | None:
    return _first_match(_READ, data)


def may_have_frames(data: bytes) -> bool:
    if (format := format_of(data)) == "PNG":
        return is_animated(data)
    sign = _SIGNS_OF_FRAMES.get(format or "")
    return sign is not None and data.find(sign, 0, _SIGNS_BYTES) >= 0


def sniff(data: bytes) -> str:
    """Return the format's name, or raise an error that says what the file is instead."""
    if format := format_of(data):
        return format
    if not data:
        raise ImageError("unsupported_format", "the file is empty; get a whole copy of it")
    raise unread_kind(data)


def is_dicom(data: bytes) -> bool:
    """Return whether it is DICOM, whose first 128 bytes are free and often look like a TIFF's."""
    return bool(re.match(_DICOM, data, re.DOTALL))


def unread_kind(data: bytes) -> ImageError:
    kind = _first_match(_MISTAKEN_FOR_PHOTOS, data) or "not an image in a known format"
    return ImageError("unsupported_format", f"this is {kind}; use JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF, PPM or HEIC")


def _first_match(patterns: dict[str, bytes], data: bytes) -> str | None:
    start = data[:SNIFF_BYTES]
    return next((name for name, pattern in patterns.items() if re.match(pattern, start, re.DOTALL)), None)
