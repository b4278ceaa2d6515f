"""Opens a video's container safely, and finds its picture stream."""

import os
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from ...errors import ImageError
from ...images.formats.header import check_size, damaged

_INT_MAX = 2**31 - 1
_SEGMENT = re.compile(rb"\x18\x53\x80\x67(.{8})", re.DOTALL)
_MOST_BOXES = 1_000_000


def open_container(file: Any, container: str, max_pixels: int) -> InputContainer:
    """Open a file object as the named container. FFmpeg is allowed no protocol, so it can open nothing else."""
    try:
        options = {"protocol_whitelist": "none", **decoder_options(max_pixels)}
        opened: InputContainer = av.open(file, "r", container, options, metadata_errors="replace", buffer_size=1 << 18)
    except av.FFmpegError as error:
        raise as_damage(error) from None
    return opened


def decoder_options(max_pixels: int) -> dict[str, str]:
    # The decoder counts its padding too. The exact limit is applied to each stream and frame.
    return {"max_pixels": str(min(2 * max_pixels + 2**14, _INT_MAX))}


def picture_stream(container: InputContainer, max_pixels: int) -> VideoStream:
    """Return the main video stream, held to the limit. A cover picture is not one."""
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise ImageError("unsupported_format", "it has no video track; name a video or a photo")
    stream = next((each for each in streams if each.disposition & Disposition.default), streams[0])
    if stream.codec_context is None:
        raise ImageError("unsupported_format", "FFmpeg has no decoder for its codec; convert it to H.264")
    if stream.width and stream.height:
        check_size(stream.width, stream.height, max_pixels)
    stream.codec_context.options = dict(decoder_options(max_pixels))
    return stream


def as_damage(error: av.FFmpegError) -> ImageError:
    return damaged("video", error.strerror or "it cannot be decoded")


def is_cut(file: BinaryIO, container: str) -> bool:
    """Return whether the file is shorter than it declares. FFmpeg often takes such an end for a normal one."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(256)
    if container == "mov":
        return any(end > size for _, end in _boxes(file, size))
    if container == "avi":
        return size < int.from_bytes(start[4:8], "little") + 8 < 2**32
    if container == "mpegts":
        return bool(size % (188 if start[0] == start[188] == ord("G") else 192))
    if container == "matroska" and (found := _SEGMENT.search(start)) and found[1][0]:
        length = 9 - found[1][0].bit_length()
        unknown = (1 << 7 * length) - 1
        declared = int.from_bytes(found[1][:length]) & unknown
        return declared != unknown and found.start(1) + length + declared > size
    return False


def _boxes(file: BinaryIO, size: int) -> Iterator[tuple[bytes, int]]:
    """Yield the kind and the end of each of an MP4's outer boxes, up to any trailer that a camera has added."""
    at = 0
    for _ in range(_MOST_BOXES):
        if at + 16 > size:
            return
        file.seek(at)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        if length < 8 or not (kind in (b"moov", b"moof", b"mdat") or at + length <= size):
            return
        yield kind, (at := at + length)
