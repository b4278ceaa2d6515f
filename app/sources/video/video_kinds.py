"""Tells videos and live streams from other sources, without importing PyAV."""

import os
import re

from ...errors import require_extra
from ...images.formats.sniff import SNIFF_BYTES, format_of

VIDEOS = "videos, which --videos reads"
LIVE_PREFIXES = ("rtsp://", "rtsps://", "camera:")
JPEG_STREAM_SUFFIXES = (".mjpeg", ".mjpg")
# `.ts` is not here, since it more often names a program's source. Such a video is known by its first bytes.
_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv")
# These are FFmpeg's names. It never chooses for itself, since some of its formats are lists of other files to open.
_CONTAINERS = {
    "mov": rb"....ftyp(?!M4[ABP] |crx )|\0...(?:moov|mdat|wide|free|skip)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "mpegts": rb"(?:G[\0\x40\x41\x47\x50\x1f\x01].{186}){2}G|....(?:G[\0\x40\x41\x47\x50\x1f\x01].{190}){2}G",
    "mpeg": rb"\0\0\x01\xba",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "flv": rb"FLV\x01",
}
_CAMERA = re.compile(r"camera:\d{1,4}")
# A password may hold any character, even `@` or `/`, so all up to the last `@` goes. `pathlib` makes `//` one.
_CREDENTIALS = re.compile(r"(?s)(\w\w://?).*@")
_SECRET_PARAMETER = re.compile(r"(?i)((?:pass(?:word|wd)?|pwd|pas|token|key|secret|auth|sig(?:nature)?)=)[^&]*")


def container_of(data: bytes) -> str | None:
    """Return the name of the video container that these first bytes begin, or None."""
    start = data[:SNIFF_BYTES]
    found = next((name for name, pattern in _CONTAINERS.items() if re.match(pattern, start, re.DOTALL)), None)
    return None if found and format_of(start) else found


def has_video_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES + JPEG_STREAM_SUFFIXES)


def is_video_file(path: str) -> bool:
    """Return whether a regular file is a video, going by its first bytes, or by its name where they say nothing."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            return is_video(path, file.read(SNIFF_BYTES))
    except OSError:
        return has_video_suffix(path)


def is_video(name: str, start: bytes) -> bool:
    if format := format_of(start):
        return format == "JPEG" and name.lower().endswith(JPEG_STREAM_SUFFIXES)
    return has_video_suffix(name) or bool(container_of(start))


def is_live(path: str) -> bool:
    return path.startswith(LIVE_PREFIXES) and (not path.startswith("camera:") or bool(_CAMERA.fullmatch(path)))


def without_secrets(address: str) -> str:
    """Return an address with no user name or password, for rows and messages."""
    return _SECRET_PARAMETER.sub(r"\1***", _CREDENTIALS.sub(r"\1", address)) if ":/" in address else address


def require_pyav(name: str) -> None:
    require_extra("video", "av", f"reading {name}")
