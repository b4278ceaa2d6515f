"""Reads a JPEG's markers. Every request passes through here under the GIL, so the common path is kept short."""

import itertools
import re
import struct
from collections.abc import Iterator
from functools import lru_cache

from ...errors import ImageError
from .header import Header, check_size, damaged, orientation_in
from .profiles import space_of_profile

START, END = b"\xff\xd8", b"\xff\xd9"
SIGNATURE = START + b"\xff"
SOF0, SOF1, SOF2, DHT, EOI, SOS, DQT, DRI = 0xC0, 0xC1, 0xC2, 0xC4, 0xD9, 0xDA, 0xDB, 0xDD
APP0, APP1, APP2, APP14, COM = 0xE0, 0xE1, 0xE2, 0xEE, 0xFE
FRAMES = frozenset(range(0xC0, 0xD0)) - {DHT, 0xC8, 0xCC}
PROGRESSIVE_FRAMES = frozenset({SOF2, 0xCA})
_READABLE_FRAMES = PROGRESSIVE_FRAMES | {SOF0, SOF1, 0xC9}
# These begin a hierarchical JPEG and a JPEG-LS.
_FOREIGN_FRAMES = (0xDE, 0xF7)
_HEIGHT_AFTER_SCAN = b"\xff\xdc\0\4"
_XMP, _ICC = b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0"

# Real files have a few dozen segments, or about a thousand when a depth map or video is spread over them.
_MAX_SEGMENTS = 10_000
_USUAL_HEADER_BYTES = 256 * 1024
# Stuffed zeros, restart markers and fill bytes do not begin a segment.
_NEXT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_NOT_SEGMENTS = frozenset({0x00, 0x01, *range(0xD0, 0xD8), 0xFF})
_unpack_segment = struct.Struct(">BBH").unpack_from
_PLAIN_LUMA_SAMPLING = (0x11, 0x21, 0x22, 0x12)
# A GPU reads one progressive file no faster than a core does, so it gains only where many fit its memory at once.
_MOST_PROGRESSIVE_BYTES, _MOST_PROGRESSIVE_PIXELS = 1 << 20, 4_200_000


def read_jpeg_header(data: bytes, file_size: int = 0) -> Header:
    """Read the segments before the first scan. With `file_size`, `data` may be only the start of the file."""
    frame = quantisation = exif = xmp = b""
    kind = 0
    profile: list[bytes] = []
    huffman: list[int] = []
    tidy = True
    at = 2
    try:
        for _ in range(_MAX_SEGMENTS):
            prefix, marker, length = _unpack_segment(data, at)
            if prefix != 0xFF or marker in _NOT_SEGMENTS:
                tidy = False
                at = _next_marker(data, at)
                continue
            start = at + 4
            at += 2 + length
            if marker == DHT:
                huffman.append(start)
            elif marker == DQT:
                quantisation = quantisation[:8] + data[start:at:65]
                tidy &= length % 65 == 2  # Any other length means 16-bit tables.
            elif marker == SOS:
                break
            elif marker in FRAMES:
                if frame:
                    raise damaged("JPEG", "it has two frame headers")
                kind, frame = marker, data[start:at]
            elif marker == APP1:
                if not exif and data.startswith(b"Exif\0", start):
                    exif = data[start:at]
                elif data.startswith(_XMP, start):
                    xmp = data[start:at]
            elif marker == APP2:
                if data.startswith(_ICC, start):
                    profile.append(data[start:at])
            elif marker == APP14:
                # Adobe's transform 0 means that three components are RGB.
                tidy &= not data.startswith(b"Adobe", start) or data[start + 11] == 1
            elif marker == EOI:
                raise damaged("JPEG", "it holds no picture")
            elif marker in _FOREIGN_FRAMES:
                raise specialist_jpeg()
            elif not (APP0 <= marker <= 0xEF or marker in (DRI, COM)):
                tidy = False
        else:
            raise damaged("JPEG", f"it has over {_MAX_SEGMENTS:,} segments")
        scan = data[start:at]
        height, width, components = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4], frame[5]
        one_pass = scan[0] == components and kind not in PROGRESSIVE_FRAMES
    except (IndexError, struct.error):
        raise damaged("JPEG", "its header is incomplete") from None

    if not width or len(frame) != 6 + 3 * components or not (height or _HEIGHT_AFTER_SCAN in data):
        raise damaged("JPEG", "its frame header is invalid")
    if kind not in _READABLE_FRAMES or frame[0] != 8 or components not in (1, 3, 4) or not height:
        raise specialist_jpeg()
    far_from_srgb = bool(profile and space_of_profile(_join_profile(profile)))
    coded_bytes, pixels = (file_size or len(data)) - at, width * height
    # Every block takes two bits at least.
    plain = tidy and not far_from_srgb and coded_bytes * 256 >= pixels
    if kind == SOF2:
        is_small = coded_bytes <= _MOST_PROGRESSIVE_BYTES and pixels <= _MOST_PROGRESSIVE_PIXELS
        plain = plain and is_small and _is_plain_frame(frame[6:], quantisation[:12])
    else:
        plain = plain and kind == SOF0 and one_pass
        plain = plain and _is_plain_scan(frame[6:], scan, quantisation[:12], _huffman_tables(data, huffman))
    # With several scans libjpeg keeps every coefficient, at two bytes each, until the last.
    scratch = 0 if one_pass else 2 * components * (width + 31) * (height + 31)
    subsampling = (frame[7] >> 4) * (frame[7] & 15) if plain else 1
    orientation = orientation_in(exif, xmp) if exif or xmp else 1
    return Header("JPEG", width, height, orientation, plain, scratch, "", subsampling, far_from_srgb, kind == SOF2)


def specialist_jpeg() -> ImageError:
    return ImageError(
        "unsupported_format",
        "lossless, 12-bit and other specialist JPEGs are not read; convert it to PNG or to an ordinary JPEG",
    )


def read_profile(data: bytes) -> bytes:
    header = itertools.takewhile(lambda segment: segment[0] != SOS, segments(data))
    return _join_profile([payload for marker, payload, _ in header if marker == APP2 and payload.startswith(_ICC)])


def _join_profile(pieces: list[bytes]) -> bytes:
    """Join the pieces in the order of their numbers, which follow their name and precede their count."""
    return b"".join([piece[len(_ICC) + 2 :] for piece in sorted(pieces)])


def plain_header(data: bytes | memoryview, max_pixels: int, start_bytes: int = _USUAL_HEADER_BYTES) -> Header | None:
    """Return the header of a JPEG that a GPU may take, or None. Whatever is wrong with another file, the CPU will say.

    Only the start of a memoryview is copied and read, which keeps this quick.
    """
    start = data if isinstance(data, bytes) else bytes(data[:start_bytes])
    if not start.startswith(SIGNATURE):
        return None
    try:
        header = read_jpeg_header(start, len(data))
        check_size(header.width, header.height, max_pixels)
    except Exception:
        return None
    return header if header.plain_jpeg else None


def _huffman_tables(data: bytes, starts: list[int]) -> bytes:
    """Return the ids of the tables in the segments at `starts`."""
    if len(starts) == 4:  # Usually each segment holds one table.
        return bytes((data[starts[0]], data[starts[1]], data[starts[2]], data[starts[3]]))
    ids = bytearray()
    for at in starts[:4]:
        end = at - 2 + (data[at - 2] << 8 | data[at - 1])
        while at < end and len(ids) < 8:
            ids.append(data[at])
            at += 17 + sum(data[at + 1 : at + 17])
    return bytes(ids)


@lru_cache(maxsize=64)
def _is_plain_frame(components: bytes, quantisation: bytes) -> bool:
    """Return whether the frame is grey or commonly sampled YCbCr, and has its tables."""
    ids, sampling = components[::3], components[1::3]
    if len(ids) == 1:
        known = sampling == b"\x11"
    else:
        known = ids in (b"\1\2\3", b"\0\1\2") and sampling[0] in _PLAIN_LUMA_SAMPLING and sampling[1:] == b"\x11\x11"
    return known and all(table < 4 and table in quantisation for table in components[2::3])


@lru_cache(maxsize=64)
def _is_plain_scan(components: bytes, scan: bytes, quantisation: bytes, huffman: bytes) -> bool:
    """Return whether the scan holds all of a plain frame, in its order, and has its tables."""
    if not _is_plain_frame(components, quantisation) or scan[1:-3:2] != components[::3] or scan[-3:] != b"\0\x3f\0":
        return False
    # Baseline allows two DC tables, 0x00 and 0x01, and two AC tables, 0x10 and 0x11.
    return all(not pair & 0xEE and pair >> 4 in huffman and 0x10 | pair & 1 in huffman for pair in scan[2:-3:2])


def _next_marker(data: bytes, at: int) -> int:
    found = _NEXT_MARKER.search(data, at)
    return found.start() if found else len(data)


def segments(data: bytes) -> Iterator[tuple[int, bytes, memoryview]]:
    """Yield the first picture's markers, each with its payload and the bytes from there to the next marker."""
    at = _next_marker(data, 2)
    for _ in range(_MAX_SEGMENTS):
        if at >= len(data):
            return
        marker = data[at + 1]
        if marker == EOI:
            yield marker, b"", memoryview(b"")
            return
        end = at + 2 + max(2, int.from_bytes(data[at + 2 : at + 4]))
        following = _next_marker(data, end)
        yield marker, data[at + 4 : end], memoryview(data)[end:following]
        at = following
    raise damaged("JPEG", f"it has over {_MAX_SEGMENTS:,} segments")
