"""Reads the chosen frames of a recorded video."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

import av

from ...config.settings import Limits
from ...core.host import available_cpus
from ...errors import ImageError
from ...images.formats.header import damaged
from .containers import as_damage, is_cut, open_container, picture_stream
from .frame_pixels import FrameConverter
from .frame_reading import Clock, FrameError, decode_all, decode_needed
from .sampling import Sample, Wanted

# In these containers a packet is one frame, and has the time at which it is shown.
_SKIPPABLE = ("mov", "matroska")
_MOST_THREADS = 8
# A decoder keeps several frames to refer to, and a few more wait for the model as RGB.
_BYTES_PER_PIXEL = 24
_BYTES_PER_PIXEL_AND_THREAD = 3


class Recording:
    """A recording is a video in a container. Its file may be a pipe, which is then read only once."""

    def __init__(self, file: BinaryIO | Any, container: str, limits: Limits) -> None:
        self._file, self._container, self._limits = file, container, limits
        self._opened = open_container(file, container, limits.max_pixels)
        try:
            stream = picture_stream(self._opened, limits.max_pixels)
        except ImageError:
            self._opened.close()
            raise
        self._pixels = max(1, stream.width * stream.height)
        self.memory_bytes = self._pixels * (_BYTES_PER_PIXEL + _BYTES_PER_PIXEL_AND_THREAD)
        self.end: float | None = None

    def samples(self, sampler: Callable[[], Wanted], threads: int = 0) -> Generator[Sample, None, None]:
        """Yield the frames that a new `sampler` wants, and then raise an `ImageError` if the video has a fault."""
        spare = self._limits.host_decode_bytes // self._pixels - _BYTES_PER_PIXEL
        threads = max(1, min(threads or available_cpus(), _MOST_THREADS, spare // _BYTES_PER_PIXEL_AND_THREAD))
        done = -1
        if self._file.seekable():
            with contextlib.suppress(av.FFmpegError, FrameError):
                decode = decode_needed if self._container in _SKIPPABLE else decode_all
                for sample in self._read(decode, sampler(), threads):
                    done = sample.number
                    yield sample
                self._check_length()
                return
            # Skipping and threads both blur where a fault lies, so the verdict comes from a reading with neither.
            self.close()
            self._file.seek(0)
            self._opened = open_container(self._file, self._container, self._limits.max_pixels)
        try:
            yield from (sample for sample in self._read(decode_all, sampler(), 1) if sample.number > done)
        except av.FFmpegError as error:
            raise as_damage(error) from None
        except FrameError as error:
            raise damaged("video", str(error)) from None
        if self._file.seekable():
            self._check_length()

    def close(self) -> None:
        self._opened.close()

    def _read(self, decode: Callable[..., Iterator[Any]], wanted: Wanted, threads: int) -> Iterator[Sample]:
        stream = picture_stream(self._opened, self._limits.max_pixels)
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads
        converter, clock = FrameConverter(stream.sample_aspect_ratio, self._limits.max_pixels), Clock(stream)
        for number, time, frame in decode(stream, self._opened.demux(stream), clock, wanted):
            self.end = time
            yield Sample(number, time, functools.partial(converter.pixels, frame))
        if not clock.count:
            raise FrameError("it has no frame that can be decoded")
        self.end = clock.end

    def _check_length(self) -> None:
        if is_cut(self._file, self._container):
            raise damaged("video", "it ends too early")
