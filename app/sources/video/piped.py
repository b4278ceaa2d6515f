"""Reads standard input, which may hold a photo, a recording or a live stream."""

import contextlib
import os
import re
import select
import stat
import threading
import time
from queue import Queue

from ...errors import ImageError
from ...images.formats.header import too_many_bytes
from ...images.formats.jpeg import SIGNATURE
from ...images.formats.sniff import SNIFF_BYTES
from ..files import unreadable
from .jpeg_stream import split_jpegs
from .video_kinds import container_of

_MULTIPART = re.compile(rb"(?is)\s*--.{0,300}?content-type: *image/jpeg")
# A phone puts a depth map, a gain map or a short video after its photo, and declares that in the photo.
_DECLARES_MORE = re.compile(rb"(?s)\xff\xe2..MPF\0|ns\.google\.com/photos/1\.0/(?:camera|container)")
_BETWEEN_JPEGS = re.compile(rb"(?s)[\0\xff\s]{0,4096}?(?:--[\s -~]{0,1024}?)?\xff\xd8\xff")
_BETWEEN_BYTES = 8192
_READ_BYTES, _WAITING_READS = 1 << 16, 1024
_INDEX_START_BYTES = 1 << 18
_Arrival = tuple[bytes | OSError, float, float]


class Pipe:
    """A pipe can be looked into before it is read, and knows how long it has kept its reader waiting."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._ahead = descriptor, bytearray()
        self.is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self.head, self.position = b"", 0
        """These are the first of the bytes that have been read, and the count of them all."""
        self.waited_seconds = 0.0
        """The writer had kept us waiting for this long in all, when the bytes that were read last arrived."""
        self.arrival = 0.0
        """Those bytes came this many seconds after `keep_reading`."""
        self._arrived: Queue[_Arrival] | None = None

    def seekable(self) -> bool:
        return False

    def read(self, size: int) -> bytes:
        data = self.peek(0, size)
        del self._ahead[: len(data)]
        self.head, self.position = (self.head + data[:SNIFF_BYTES])[:SNIFF_BYTES], self.position + len(data)
        return data

    def keep_reading(self) -> None:
        """Read on in the background, so that the writer's pace shows however slowly its frames are used."""
        self._arrived = Queue(_WAITING_READS)
        threading.Thread(None, self._pump, "classify-stdin", (self._arrived,), daemon=True).start()

    def peek(self, start: int, size: int, *, exactly: bool = False) -> bytes:
        """Return up to `size` of the unread bytes from `start`. It waits for one of them, or for all with `exactly`."""
        while len(self._ahead) < start + (size if exactly else 1) and (data := self._next()):
            self._ahead += data
        return bytes(self._ahead[start : start + size])

    def holds_video(self, max_bytes: int) -> bool:
        with contextlib.suppress(OSError, ImageError):
            start = self.peek(0, SNIFF_BYTES, exactly=True)
            if start.startswith(SIGNATURE):
                return self._has_second_jpeg(max_bytes)
            return bool(container_of(start) or _MULTIPART.match(start))
        return False

    def photo(self, max_bytes: int) -> bytes | ImageError:
        try:
            content = self.peek(0, max_bytes + 1, exactly=True)
        except OSError as error:
            return unreadable(error)
        self._ahead.clear()
        return content if len(content) <= max_bytes else too_many_bytes(max_bytes)

    def index_comes_last(self) -> bool:
        """Return whether an MP4's frames come before their index, so that it cannot be read as it arrives."""
        at = 0
        while at < _INDEX_START_BYTES and len(box := self.peek(at, 8, exactly=True)) == 8:
            if box[4:] == b"moov":
                return False
            if box[4:] == b"mdat" or int.from_bytes(box[:4]) < 8:
                break
            at += int.from_bytes(box[:4])
        return True

    def _next(self) -> bytes:
        if self._arrived is None:
            return os.read(self.descriptor, _READ_BYTES)
        data, self.waited_seconds, self.arrival = arrived = self._arrived.get()
        if not data or isinstance(data, OSError):
            self._arrived.put(arrived)  # The end stays, to be found again.
        if isinstance(data, OSError):
            raise data
        return data

    def _pump(self, arrived: Queue[_Arrival]) -> None:
        started, waited = time.monotonic(), 0.0
        data: bytes | OSError = b"?"
        while data and isinstance(data, bytes):
            try:
                # Waiting for the GIL must not count. Windows cannot tell whether a pipe is ready.
                is_ready = os.name == "posix" and select.select([self.descriptor], [], [], 0)[0]
                before, data = time.monotonic(), os.read(self.descriptor, _READ_BYTES)
                waited += 0 if is_ready else time.monotonic() - before
            except OSError as error:
                data = error
            arrived.put((data, waited, time.monotonic() - started))

    def _has_second_jpeg(self, max_bytes: int) -> bool:
        at = 0

        def look(size: int) -> bytes:
            nonlocal at
            at += len(data := self.peek(at, size))
            return data

        first = next(split_jpegs(look, max_bytes))
        if _DECLARES_MORE.search(first):
            return False
        after = b""
        while len(after) < _BETWEEN_BYTES and (more := self.peek(len(first) + len(after), _BETWEEN_BYTES)):
            if _BETWEEN_JPEGS.match(after := after + more):
                return True
        return False
