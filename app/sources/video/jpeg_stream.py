"""Splits a stream of JPEGs, as a camera or `cat` gives it, into its files."""

import re
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from ...errors import ImageError
from ...images.formats.header import too_many_bytes
from ...images.formats.jpeg import SIGNATURE
from .sampling import Moment, Sample, Wanted, rounded

_READ_BYTES = 1 << 16
# Within a scan, 0xFF is followed by zero or by a restart marker.
_MARKER = re.compile(rb"\xff[^\0\1\xd0-\xd7\xff]")
_START, _END = 0xD8, 0xD9


class JpegSplitter:
    """It follows each file's segments, since a thumbnail inside one has a start and an end of its own."""

    def __init__(self, read: Callable[[int], bytes], max_bytes: int) -> None:
        self._read, self._max_bytes, self._buffer = read, max_bytes, bytearray()

    def has_more(self) -> bool:
        """Pass over whatever lies before the next JPEG, such as a multipart boundary, and say if there is one."""
        while (start := self._buffer.find(SIGNATURE)) < 0:
            del self._buffer[:-2]
            if not self._fill():
                return False
        del self._buffer[:start]
        return True

    def take(self) -> bytes:
        """Return the JPEG that `has_more` found. One that is cut short is returned too, for the decoder to judge."""
        buffer, at = self._buffer, 2
        while True:
            found = _MARKER.search(buffer, at)
            if found and found[0][1] in (_START, _END):
                at = found.end() if found[0][1] == _END else found.start()
                break
            if found and found.end() + 2 <= len(buffer):
                at = found.end() + int.from_bytes(buffer[found.end() : found.end() + 2])
                continue
            at = found.start() if found else max(at, len(buffer) - 1)
            if len(buffer) > self._max_bytes:
                raise too_many_bytes(self._max_bytes)
            if not self._fill():
                at = len(buffer)
                break
        jpeg = bytes(buffer[:at])
        del buffer[:at]
        return jpeg

    def _fill(self) -> bool:
        self._buffer += (data := self._read(_READ_BYTES))
        return bool(data)


class JpegStream:
    """The JPEGs go to the usual decoders as they are. Only a pipe gives them times, which are those of arrival."""

    memory_bytes = 0

    def __init__(self, file: Any, max_bytes: int) -> None:
        self._file, self._splitter = file, JpegSplitter(file.read, max_bytes)
        self.has_clock = not file.seekable()
        self.end: float | None = None

    def samples(self, wanted: Wanted, threads: int = 0) -> Generator[Sample, None, None]:
        number = 0
        while self._splitter.has_more():
            jpeg, previous = self._splitter.take(), self.end
            self.end = rounded(self._file.arrival) if self.has_clock else None
            if wanted(Moment(number, self.end or 0, previous or 0)):
                yield Sample(number, self.end, partial(bytes, jpeg))
            number += 1
        if not number:
            raise ImageError("unsupported_format", "it holds no JPEG; get a whole copy of it")

    def close(self) -> None:
        """The file is its opener's to close."""
