"""Reads the chosen frames of a recorded video."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

import av

from ...config.settings import Limits
from ...core.host import available_cpus
from ...errors import ImageError
from .containers import as_damage, open_container, picture_stream
from .damage import FrameError, Packets, sound_packets
from .frame_pixels import FrameConverter
from .frame_reading import Clock, Timed, decode_all, decode_needed
from .sampling import Sample, Wanted

# In these containers a packet is one frame, and has the time at which it is shown.
_SKIPPABLE = ("mov", "matroska")
_MOST_THREADS = 8
# A decoder keeps several frames to refer to, and one more is being converted.
_BYTES_PER_PIXEL = 20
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
        self._pixels = max(1, stream.codec_context.width * stream.codec_context.height)
        self.memory_bytes = self._pixels * (_BYTES_PER_PIXEL + _BYTES_PER_PIXEL_AND_THREAD)
        self.tags = self._opened.metadata
        self.end: float | None = None

    def samples(self, wanted: Wanted, threads: int = 0) -> Generator[Sample, None, None]:
        """Yield the frames that are wanted, and then raise an `ImageError` if the video has a fault."""
        spare = self._limits.host_decode_bytes // self._pixels - _BYTES_PER_PIXEL
        threads = max(1, min(threads or available_cpus(), _MOST_THREADS, spare // _BYTES_PER_PIXEL_AND_THREAD))
        done = -1
        if self._file.seekable():
            with contextlib.suppress(av.FFmpegError, FrameError):
                for sample in self._read(
                    decode_needed if self._container in _SKIPPABLE else decode_all, wanted, threads
                ):
                    done = sample.number
                    yield sample
                return
            # Skipping and threads both blur where decoding failed, so the verdict comes from a reading with neither.
            self.close()
            self._file.seek(0)
            self._opened = open_container(self._file, self._container, self._limits.max_pixels)
        try:
            yield from (sample for sample in self._read(decode_all, wanted, 1) if sample.number > done)
        except (av.FFmpegError, FrameError) as error:
            raise as_damage(error) from None

    def close(self) -> None:
        self._opened.close()

    def _read(self, decode: Callable[..., Iterator[Timed]], wanted: Wanted, threads: int) -> Iterator[Sample]:
        stream = picture_stream(self._opened, self._limits.max_pixels)
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads
        converter: FrameConverter | None = None
        clock, faults = Clock[Any](stream, wanted), list[ImageError]()

        def packets() -> Packets:
            """A fault of the container ends the packets, so that the frames before it still leave the decoder."""
            try:
                yield from sound_packets(self._file, self._container, stream)
            except (av.FFmpegError, FrameError) as error:
                faults.append(as_damage(error))

        for moment, frame in decode(stream, packets(), clock):
            if not converter:  # Where the container gives no shape for the pixels, the first frame may.
                shape = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio
                converter = FrameConverter(shape, self._limits.max_pixels)
            self.end = moment.time
            yield Sample(moment.number, moment.time, functools.partial(converter.pixels, frame))
        self.end = clock.end
        if faults:
            raise faults.pop()
        if not clock.count:
            raise FrameError("it has no frame that can be decoded")
