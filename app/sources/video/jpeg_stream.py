"""Splits a stream of JPEGs, as a camera or `cat` gives it, into its files."""

import re
from collections.abc import Callable, Iterator

from ...images.formats.header import too_many_bytes
from ...images.formats.jpeg import EOI, SIGNATURE

_READ_BYTES = 1 << 16
# Within a scan, 0xFF is followed by zero or by a restart marker.
_MARKER = re.compile(rb"\xff[^\0\1\xd0-\xd7\xff]")
_SOI = 0xD8


def split_jpegs(read: Callable[[int], bytes], max_bytes: int) -> Iterator[bytes]:
    """Yield each JPEG, even one that is cut short, and pass over what lies between, such as multipart boundaries."""
    buffer = bytearray()

    def fill() -> bool:
        buffer.extend(data := read(_READ_BYTES))
        return bool(data)

    def length() -> int:
        """Follow the file's segments, since a thumbnail inside one has a start and an end of its own."""
        at = 2
        while not ((found := _MARKER.search(buffer, at)) and found[0][1] in (_SOI, EOI)):
            if found and found.end() + 2 <= len(buffer):
                at = found.end() + int.from_bytes(buffer[found.end() : found.end() + 2])
                continue
            at = found.start() if found else max(at, len(buffer) - 1)
            if len(buffer) > max_bytes:
                raise too_many_bytes(max_bytes)
            if not fill():
                return len(buffer)
        return found.end() if found[0][1] == EOI else found.start()

    while True:
        while (start := buffer.find(SIGNATURE)) < 0:
            del buffer[:-2]
            if not fill():
                return
        del buffer[:start]
        yield bytes(buffer[: (end := length())])
        del buffer[:end]
