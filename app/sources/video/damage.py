"""Finds where a video is cut or damaged. FFmpeg often steps over such a place, or takes it for a normal end."""

from __future__ import annotations

import io
import itertools
import os
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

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


def sound_packets(file: BinaryIO | Pipe, container: str, stream: VideoStream, packets: Packets) -> Packets:
    """Yield the packets up to the first fault, and then raise it. A pipe cannot be checked as closely as a file."""
    packets = _undoubted(packet for packet in packets if packet.size)
    if isinstance(file, Pipe):
        yield from packets
        if container == "matroska" and max(_element_starts(io.BytesIO(file.head), len(file.head) - 12)) > file.position:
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
        is_cut = size < int.from_bytes(start[4:8], "little") + 8 < 2**32
    elif container == "mpegts" and (is_cut := bool(size % (188 if start[0] == start[188] == ord("G") else 192))):
        yield from (packet for packet, _ in itertools.pairwise(packets))  # Nothing says how long the last should be.
    else:
        yield from packets
        is_cut = container == "mov" and any(end > size for end in _box_ends(file, size))
    if is_cut:
        raise FrameError("it ends too early")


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
    at = 0
    while at + 16 <= size:
        length, kind, long_length = struct.unpack(">I4sQ", _read_at(file, at, 16))
        length = long_length if length == 1 else length
        if length < 8 or not (kind in (b"moov", b"moof", b"mdat") or at + length <= size):
            return
        yield (at := at + length)


def _read_at(file: BinaryIO, at: int, count: int) -> bytes:
    """Read without moving FFmpeg's place in the file."""
    place = file.tell()
    file.seek(at)
    data = file.read(count)
    file.seek(place)
    return data
