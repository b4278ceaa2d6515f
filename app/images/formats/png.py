"""Reads a PNG's chunks. Pillow checks no checksum of the pixel data, and decodes it all to reach a late eXIf."""

import itertools
import struct
from collections.abc import Iterator
from contextlib import suppress

from zlib_ng import zlib_ng as zlib

from ...errors import ImageError
from .header import Header, check_size, damaged, orientation_in

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_MAX_CHUNKS = 250_000
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_HAS_COLOUR = 2
_INFLATE_STEP = 4096
_EXIF_AS_TEXT = b"Raw profile type exif\0"
_XMP_AS_TEXT = b"XML:com.adobe.xmp\0"
_MAX_TEXT_BYTES, _MAX_PROFILE_BYTES = 1 << 20, 1 << 24


def read_png_header(data: bytes, max_pixels: int) -> Header:
    if data[12:16] == b"CgBI":
        raise ImageError("unsupported_format", "this is Apple's own kind of PNG, from an iOS app; save it as plain PNG")
    if data[12:16] != b"IHDR" or len(data) < 33:
        raise damaged("PNG", "its header is invalid")
    width, height = struct.unpack_from(">II", data, 16)
    check_size(width, height, max_pixels)
    # Colour of 16 bits may be read a second time, by OpenCV.
    scratch = (12 if data[24] == 16 else 4) * width * height + len(data)
    return Header("PNG", width, height, _orientation(data), scratch_bytes=scratch)


def read_colour_chunks(data: bytes) -> tuple[bytes, tuple[int, int] | None, int | None]:
    """Return the ICC profile, the code points of the primaries and the transfer, and the white that sBIT implies."""
    before_pixels = itertools.takewhile(lambda chunk: chunk[0] != b"IDAT", _chunks(data))
    found = {kind: bytes(chunk[8:-4]) for kind, chunk in before_pixels if kind in (b"iCCP", b"cICP", b"sBIT")}
    profile = _inflate(found.get(b"iCCP", b"").partition(b"\0")[2][1:], _MAX_PROFILE_BYTES)
    points = found.get(b"cICP", b"")
    bits = max(found.get(b"sBIT", b"")[: 3 if data[25] & _HAS_COLOUR else 1], default=0)
    return profile, (points[0], points[1]) if len(points) == 4 else None, (1 << bits) - 1 if 0 < bits <= 16 else None


def is_animated(data: bytes) -> bool:
    for kind, _ in itertools.islice(_chunks(data), _MAX_CHUNKS):
        if kind in (b"acTL", b"IDAT"):
            return kind == b"acTL"
    return False


def picture_only(data: bytes) -> bytes:
    """Return the file with only its first picture's chunks, each checked, so that no metadata can get it refused."""
    return b"".join([SIGNATURE, *[chunk for _, chunk in checked_chunks(data)], _END_CHUNK])


def checked_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the kind and the bytes of each chunk of the first picture, or raise at a wrong checksum."""
    for kind, chunk in _chunks(data):
        if kind in _PICTURE_CHUNKS:
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise damaged("PNG", f"the checksum of its {kind.decode()} chunk is wrong")
            yield kind, chunk


def transparent_colour(data: bytes) -> tuple[int, ...]:
    """Return the tRNS colour of a grey or RGB image at 8 bits. Pillow converts the pixels to 8 bits but not this."""
    depth = data[24]
    key = next(chunk[8:-4] for kind, chunk in _chunks(data) if kind == b"tRNS")
    white = 2**depth - 1
    samples = [sample & white for (sample,) in struct.iter_unpack(">H", key)]
    return tuple(sample >> 8 if depth == 16 else sample * 255 // white for sample in samples)


def has_every_row(data: bytes) -> bool:
    """Return whether the data fills the picture. If it ends properly but early, Pillow silently leaves rows black."""
    width, height, depth, colour_type = struct.unpack_from(">IIBB", data, 16)
    # Interlacing only adds to this.
    missing: int = height * (1 + (width * depth * _CHANNELS[colour_type] + 7) // 8)
    stream = zlib.decompressobj()
    for kind, chunk in _chunks(data):
        if kind == b"IDAT":
            content = chunk[8:-4]
            for at in range(0, len(content), _INFLATE_STEP):
                missing -= len(stream.decompress(content[at : at + _INFLATE_STEP]))
                if missing <= 0 or stream.eof:
                    return missing <= 0
    return False


def _orientation(data: bytes) -> int:
    exif, texts = b"", {}
    for kind, chunk in _chunks(data):
        if kind == b"eXIf":
            exif = exif or bytes(chunk[8:-4])
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            for name in (_EXIF_AS_TEXT, _XMP_AS_TEXT):
                if chunk[8 : 8 + len(name)] == name:
                    texts[name] = kind, chunk[8 + len(name) : -4]
    found = {name: _text(kind, bytes(content[:_MAX_TEXT_BYTES])) for name, (kind, content) in texts.items()}
    with suppress(ValueError):
        # ImageMagick writes EXIF as hexadecimal text, after its name and length.
        exif = exif or bytes.fromhex(b"".join(found.get(_EXIF_AS_TEXT, b"").split()[2:]).decode())
    return orientation_in(exif, found.get(_XMP_AS_TEXT, b""))


def _text(kind: bytes, content: bytes) -> bytes:
    if kind == b"iTXt" and content.startswith(b"\1"):
        return _inflate(content[2:].split(b"\0", 2)[-1], _MAX_TEXT_BYTES)
    return _inflate(content[1:], _MAX_TEXT_BYTES) if kind == b"zTXt" else content


def _inflate(compressed: bytes, most_bytes: int) -> bytes:
    try:
        return zlib.decompressobj().decompress(compressed, most_bytes)
    except zlib.error:  # type: ignore[misc]
        return b""


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each whole chunk, from its length to its checksum."""
    view = memoryview(data)
    at = len(SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        kind, end = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        if kind == b"IEND" or end > len(data):
            return
        yield kind, view[at:end]
        at = end
    raise damaged("PNG", f"it has over {_MAX_CHUNKS:,} chunks")
