"""Reads an ordinary PNG only as far as its filtered rows, for a GPU to finish. Pillow judges every other file."""

from zlib_ng import zlib_ng

from . import png
from .header import Header
from .profiles import space_of_code_points, space_of_profile

# IHDR ends in the depth, the colour type, and the methods of compression, filtering and interlacing.
_CHANNELS_OF_KIND = {b"\x08\2\0\0\0": 3, b"\x08\6\0\0\0": 4}
_HIGHEST_FILTER = 4


def plain_channels(data: bytes) -> int | None:
    """Return 3 for RGB or 4 for RGBA, if the PNG has 8 bits a sample and is not interlaced."""
    return _CHANNELS_OF_KIND.get(data[24:29]) if data.startswith(b"\0\0\0\x0d", 8) else None


def rows_bytes(header: Header, channels: int) -> int:
    return header.height * (1 + channels * header.width)


def inflate_rows(data: bytes, header: Header, channels: int) -> bytes | None:
    """Return the rows, each led by its filter's number, or None if anything about the file is unusual."""
    _, *chunks = png.checked_chunks(data)
    icc, code_points, _ = png.read_colour_chunks(data)
    if any(kind != b"IDAT" for kind, _ in chunks):
        return None
    if space_of_code_points(*code_points) if code_points else space_of_profile(icc):
        return None
    size, stream = rows_bytes(header, channels), zlib_ng.decompressobj()
    try:
        rows = stream.decompress(b"".join([chunk[8:-4] for _, chunk in chunks]), size + 1)
    except zlib_ng.error:  # type: ignore[misc]
        return None
    is_whole = len(rows) == size and stream.eof
    return rows if is_whole and max(rows[:: size // header.height]) <= _HIGHEST_FILTER else None
