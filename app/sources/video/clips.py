"""Opens a video from a path, from bytes or from a pipe, as whichever kind it is."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Generator, Iterator
from typing import IO, Any

from ...config.settings import MIB, Limits
from ...errors import ImageError
from ...images.formats.jpeg import SIGNATURE
from ...images.formats.sniff import SNIFF_BYTES
from ..files import unreadable
from .jpeg_stream import split_jpegs
from .piped import Pipe
from .sampling import START, Moment, Position, Sample, Sampling, Wanted, is_due, rounded
from .video_kinds import container_of, require_pyav

_UNKNOWN = "this is not a video in a known format; use MP4, MOV, MKV, WebM, AVI or MTS"


class Clip(contextlib.ExitStack):
    """A clip is an open video. Opening and reading it raise an `ImageError` for any fault of the video."""

    _arrival: float | None = None

    def __init__(self, name: str, content: str | bytes | Pipe, limits: Limits) -> None:
        super().__init__()
        self._max_bytes, self.recording = limits.max_bytes, None
        """A stream of JPEGs has no `recording`, and only a pipe gives it times, which are those of arrival."""
        self.memory_bytes = len(content) if isinstance(content, bytes) else 0
        try:
            self._file, start = self._open(content)
            if container := container_of(start):
                require_pyav(name)
                from .recording import Recording

                self.recording = self.enter_context(contextlib.closing(Recording(self._file, container, limits)))
                self.memory_bytes += self.recording.memory_bytes
            elif not (start.startswith(SIGNATURE) or start.lstrip().startswith(b"--")):
                raise ImageError("unsupported_format", _UNKNOWN if start else "the file is empty; get a whole copy")
        except BaseException as error:
            self.close()
            raise unreadable(error) if isinstance(error, OSError) else error from None

    @property
    def end(self) -> float | None:
        """The frames that have been read reach to this time."""
        return self.recording.end if self.recording else self._arrival

    def samples(self, sampling: Sampling, start: Position = START, threads: int = 0) -> Generator[Sample, None, None]:
        if not (self.recording or isinstance(self._file, Pipe)) and (sampling.every or sampling.segments):
            message = "a file of JPEGs has no times; leave out --every and --segments, or put it into an AVI"
            raise ImageError("unsupported_format", message)
        seconds = sampling.seconds if self.recording else sampling.every or 0
        yield from self.chosen(lambda moment: is_due(seconds, moment) and start.has_come(moment), threads)

    def chosen(self, wanted: Wanted, threads: int = 0) -> Generator[Sample, None, None]:
        try:
            yield from self.recording.samples(wanted, threads) if self.recording else self._jpegs(wanted)
        except OSError as error:
            raise unreadable(error) from None

    def _jpegs(self, wanted: Wanted) -> Iterator[Sample]:
        number = -1
        for number, jpeg in enumerate(split_jpegs(self._file.read, self._max_bytes)):
            previous, self._arrival = (
                self._arrival,
                rounded(self._file.arrival) if isinstance(self._file, Pipe) else None,
            )
            if wanted(Moment(number, self._arrival or 0, previous or 0)):
                yield Sample(number, self._arrival, functools.partial(bytes, jpeg))
        if number < 0:
            raise ImageError("unsupported_format", "it holds no JPEG; get a whole copy of it")

    def _open(self, content: str | bytes | Pipe) -> tuple[Any, bytes]:
        """Return a file, or a pipe that can be read as it arrives, and its first bytes."""
        file: IO[bytes]
        if not isinstance(content, Pipe):
            file = io.BytesIO(content) if isinstance(content, bytes) else self.enter_context(open(content, "rb"))  # noqa: SIM115
        elif content.is_file:
            file = self.enter_context(open(content.descriptor, "rb", closefd=False))  # noqa: SIM115
        elif container_of(start := content.peek(0, SNIFF_BYTES, exactly=True)) == "mov" and content.index_comes_last():
            file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            file.writelines(iter(lambda: content.read(MIB), b""))
        else:
            return content, start
        file.seek(0)
        start = file.read(SNIFF_BYTES)
        file.seek(0)
        return file, start
