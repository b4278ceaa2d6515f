"""PNG's chunk structure. Pillow checks no checksum of the pixel data, and decodes it all to reach a late eXIf."""

import struct
import zlib
from collections.abc import Iterator

from .header import Header, check_size, damaged, exif_orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_MAX_CHUNKS = 250_000
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_INFLATE_STEP = 4096
_EXIF_AS_TEXT = b"Raw profile type exif\0"
_MAX_EXIF_TEXT = 1 << 18


def read_png_header(data: bytes, max_pixels: int) -> Header:
    if data[12:16] != b"IHDR" or len(data) < 33:
        raise damaged("PNG", "its header is invalid")
    width, height = struct.unpack_from(">II", data, 16)
    check_size(width, height, max_pixels)
    return Header("PNG", width, height, exif_orientation(_exif(data)), scratch_bytes=4 * width * height + len(data))


def picture_only(data: bytes) -> bytes:
    """The file with just the chunks of its first picture, each checked, so that no metadata can get it refused."""
    kept: list[bytes | memoryview] = [SIGNATURE]
    for kind, chunk in _chunks(data):
        if kind in _PICTURE_CHUNKS:
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise damaged("PNG", f"the checksum of its {kind.decode()} chunk is wrong")
            kept.append(chunk)
    return b"".join([*kept, _END_CHUNK])


def transparent_colour(data: bytes) -> tuple[int, ...]:
    """The tRNS colour of a grey or RGB image at 8 bits. Pillow converts the pixels to 8 bits but not this."""
    depth = data[24]
    key = next(chunk[8:-4] for kind, chunk in _chunks(data) if kind == b"tRNS")
    white = 2**depth - 1
    samples = [sample & white for (sample,) in struct.iter_unpack(">H", key)]
    return tuple(sample >> 8 if depth == 16 else sample * 255 // white for sample in samples)


def has_every_row(data: bytes) -> bool:
    """Pillow leaves rows black, and says nothing, when the compressed stream ends properly but early."""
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


def _exif(data: bytes) -> bytes:
    """From the eXIf chunk, or else from the hexadecimal text that ImageMagick has written in its place."""
    text, compressed = memoryview(b""), False
    for kind, chunk in _chunks(data):
        if kind == b"eXIf":
            return bytes(chunk[8:-4])
        if kind in (b"tEXt", b"zTXt") and chunk[8 : 8 + len(_EXIF_AS_TEXT)] == _EXIF_AS_TEXT:
            text, compressed = chunk[8 + len(_EXIF_AS_TEXT) : -4][:_MAX_EXIF_TEXT], kind == b"zTXt"
    try:
        lines = zlib.decompressobj().decompress(text[1:], _MAX_EXIF_TEXT) if compressed else bytes(text)
        return bytes.fromhex(b"".join(lines.split()[2:]).decode())  # after its name and length
    except (zlib.error, ValueError):
        return b""


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each whole chunk, from its length to its checksum."""
    view = memoryview(data)
    at = len(SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        kind, end = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        if kind == b"IEND" or end > len(data):
            return
        yield kind, view[at:end]
        at = end
    raise damaged("PNG", f"it has over {_MAX_CHUNKS:,} chunks")
