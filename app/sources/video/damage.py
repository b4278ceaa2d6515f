"""Finds where a video is cut or damaged. FFmpeg often steps over such a place, or takes it for a normal end."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from av.container import InputContainer
from av.video.stream import VideoStream

from .piped import Pipe

if TYPE_CHECKING:
    from av.packet import Packet

Packets = Iterator["Packet[Any]"]

_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
# Where two MTS recordings were joined, FFmpeg doubts this many packets before the second.
_DOUBTED_AT_A_JOIN = 4


class FrameError(Exception):
    """A frame is damaged or missing, though FFmpeg has raised no error."""


def sound_packets(file: BinaryIO | Pipe, container: str, stream: VideoStream) -> Packets:
    """Yield the packets up to the first fault, and then raise it. A pipe cannot be checked as closely as a file."""
    packets = _undoubted(_packets_of(stream))
    if isinstance(file, Pipe):
        yield from packets
        if _whole_size(container, file.head, file.position, stream) > file.position and not file.peek(0, 1):
            raise FrameError("it ends too early")
        return
    start, place, size = _read_at(file, 0, 256), file.tell(), file.seek(0, os.SEEK_END)
    file.seek(place)
    if container == "matroska":
        walk, reached = _element_starts(file, size), 0
        for packet in packets:
            # What follows a packet shows whether damage begins within it.
            while reached <= (packet.pos or 0) and (following := next(walk, None)) is not None:
                reached = following
            yield packet
        is_cut = max(walk, default=reached) > size
    elif container == "avi":
        for number, packet in enumerate(packets):
            if number < len(index := stream.index_entries) and (entry := index[number]).timestamp == packet.dts:  # noqa: SIM102
                if entry.size != packet.size and entry.pos + entry.size < (packet.pos or 0):
                    raise FrameError("a frame is missing")
            yield packet
        is_cut = size < (end := _whole_size(container, start, size, stream)) or _has_blank_chunk(file, end)
    elif container == "mpegts" and (is_cut := size < _whole_size(container, start, size, stream)):
        yield from (packet for packet, _ in itertools.pairwise(packets))  # Nothing says how long the last should be.
    else:
        yield from packets
        is_cut = container == "mov" and any(end > size for end in _box_ends(file, size))
    if is_cut:
        raise FrameError("it ends too early")


def _packets_of(stream: VideoStream) -> Packets:
    # After the last packet, PyAV may look up a track that began in mid-file, which it does not know.
    with contextlib.suppress(IndexError):
        yield from (packet for packet in cast(InputContainer, stream.container).demux(stream) if packet.size)


def _whole_size(container: str, head: bytes, size: int, stream: VideoStream) -> int:
    """Return the least size of the whole video, going by its first bytes or by the index that FFmpeg has read."""
    if container == "mpegts":
        return size + -size % (188 if head[0] == head[188] == ord("G") else 192)
    if container == "matroska":
        return max(_element_starts(io.BytesIO(head), len(head) - 12))
    if container == "avi":  # One that was written to a pipe has the largest length.
        return end if (end := int.from_bytes(head[4:8], "little") + 8) < 2**32 else 0
    indexes = [each.index_entries for each in stream.container.streams] if container == "mov" else []
    return max((index[-1].pos + index[-1].size for index in indexes if len(index)), default=0)


def _has_blank_chunk(file: BinaryIO, end: int) -> bool:
    """Return whether zeros stand in place of an AVI's index, as they do after a copy that was interrupted."""
    at = 12
    while at + 8 <= end and (header := _read_at(file, at, 8))[:4] != b"idx1":
        if not any(header):
            return True
        at += 8 + (length := int.from_bytes(header[4:], "little")) + length % 2
    return False


def _undoubted(packets: Packets) -> Packets:
    doubted: list[Packet[Any]] = []
    for packet in packets:
        if doubted and packet.is_keyframe and (packet.dts or 0) < (doubted[0].dts or 0):
            yield from doubted
            doubted = []
        elif doubted or packet.is_corrupt:
            doubted.append(packet)
            if len(doubted) > _DOUBTED_AT_A_JOIN:
                break
            continue
        yield packet
    if doubted:
        raise FrameError("a frame is incomplete")


def _element_starts(file: BinaryIO, size: int) -> Iterator[int]:
    """Yield the start of each Matroska element in the segment and its clusters, and last where they should end."""
    at, end = 0, 0
    while at < min(size, end or size):
        header = _read_at(file, at, 12).ljust(12, b"\xff")
        name_bytes = 9 - header[0].bit_length()
        if name_bytes > 4 or (length_bytes := 9 - header[name_bytes].bit_length()) > 8:
            raise FrameError("a part of it is missing")
        yield at
        name, unknown = int.from_bytes(header[:name_bytes]), (1 << 7 * length_bytes) - 1
        length = int.from_bytes(header[name_bytes : name_bytes + length_bytes]) & unknown
        at += name_bytes + length_bytes + (0 if name in (_SEGMENT, _CLUSTER) else length)
        if name == _SEGMENT and length != unknown:
            end = at + length
    yield max(at, end)


def _box_ends(file: BinaryIO, size: int) -> Iterator[int]:
    """Yield the end of each of an MP4's outer boxes, up to any trailer that a camera has added."""
    at, expects_fragment = 0, False
    while at + 16 <= size:
        length, kind, long_length = struct.unpack(">I4sQ", _read_at(file, at, 16))
        length = long_length if length == 1 else length
        if length < 8 or not (kind in (b"moov", b"moof", b"mdat") or at + length <= size):
            if expects_fragment and kind != b"mdat":  # FFmpeg stops here too, and passes over the later fragments.
                raise FrameError("a part of it is missing")
            return
        expects_fragment = kind == b"moof" or (expects_fragment and kind != b"mfra")
        yield (at := at + length)


def _read_at(file: BinaryIO, at: int, count: int) -> bytes:
    """Read without moving FFmpeg's place in the file."""
    place = file.tell()
    file.seek(at)
    data = file.read(count)
    file.seek(place)
    return data
