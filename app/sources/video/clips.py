"""Opens a video from a path, from bytes or from a pipe, as whichever kind it is."""

import contextlib
import io
import tempfile
from collections.abc import Generator
from typing import IO, Any, Protocol

from ...config.settings import MIB, Limits
from ...errors import ImageError
from ...images.formats.jpeg import SIGNATURE
from ...images.formats.sniff import SNIFF_BYTES
from ..files import unreadable
from .jpeg_stream import JpegStream
from .piped import Pipe
from .sampling import START, Position, Sample, Sampling, Wanted, is_due
from .video_kinds import container_of, require_pyav

_FORMATS = "use MP4, MOV, MKV, WebM, AVI or MTS"


class _Frames(Protocol):
    memory_bytes: int
    end: float | None

    def samples(self, wanted: Wanted, threads: int = 0) -> Generator[Sample, None, None]: ...

    def close(self) -> None: ...


class Clip(contextlib.ExitStack):
    """A clip is an open video. Opening and reading it raise an `ImageError` for any fault of the video."""

    def __init__(self, name: str, content: str | bytes | Pipe, limits: Limits) -> None:
        super().__init__()
        try:
            self._frames = self._open(name, content, limits)
        except BaseException as error:
            self.close()
            raise unreadable(error) if isinstance(error, OSError) else error from None
        self.callback(self._frames.close)
        self.memory_bytes = self._frames.memory_bytes + (len(content) if isinstance(content, bytes) else 0)
        self.has_own_clock = not isinstance(self._frames, JpegStream)

    @property
    def end(self) -> float | None:
        """The frames that have been read reach to this time."""
        return self._frames.end

    def samples(self, sampling: Sampling, start: Position = START, threads: int = 0) -> Generator[Sample, None, None]:
        seconds = sampling.seconds
        if isinstance(self._frames, JpegStream):
            seconds = sampling.every or 0
            if not self._frames.has_clock and (sampling.every or sampling.segments):
                message = "a file of JPEGs has no times; leave out --every and --segments, or put it into an AVI"
                raise ImageError("unsupported_format", message)
        return self.chosen(lambda moment: is_due(seconds, moment) and start.has_come(moment), threads)

    def chosen(self, wanted: Wanted, threads: int = 0) -> Generator[Sample, None, None]:
        try:
            yield from self._frames.samples(wanted, threads)
        except OSError as error:
            raise unreadable(error) from None

    def _open(self, name: str, content: str | bytes | Pipe, limits: Limits) -> _Frames:
        file: Any
        if isinstance(content, Pipe):
            start = content.peek(0, SNIFF_BYTES, exactly=True)
            file = self._file_of(content, start)
        else:
            file = io.BytesIO(content) if isinstance(content, bytes) else self.enter_context(open(content, "rb"))  # noqa: SIM115
            start = file.read(SNIFF_BYTES)
            file.seek(0)
        if container := container_of(start):
            require_pyav(name)
            from .recording import Recording

            return Recording(file, container, limits)
        if start.startswith(SIGNATURE) or start.lstrip().startswith(b"--"):
            return JpegStream(file, limits.max_bytes)
        cause = f"this is not a video in a known format; {_FORMATS}" if start else "the file is empty; get a whole copy"
        raise ImageError("unsupported_format", cause)

    def _file_of(self, pipe: Pipe, start: bytes) -> Any:
        file: IO[bytes]
        if pipe.is_file:
            file = self.enter_context(open(pipe.descriptor, "rb", closefd=False))  # noqa: SIM115
        elif container_of(start) == "mov" and pipe.index_comes_last():
            file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            file.writelines(iter(lambda: pipe.read(MIB), b""))
        else:
            return pipe
        file.seek(0)
        return file
