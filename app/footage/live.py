"""Classifies live streams. Each has one frame with the model at a time, and always sends its newest."""

import itertools
import logging
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

from ..config.settings import MIB
from ..core.user_text import count_of
from ..errors import ImageError
from ..sources.frames import Frame
from ..sources.video.cameras import watch
from ..sources.video.clips import Clip
from ..sources.video.piped import Pipe
from ..sources.video.sampling import Sample
from ..sources.video.video_kinds import without_secrets
from .recorded import VideoTask, frame_of
from .relay import Relay
from .segments import FrameOutcome, as_segments

logger = logging.getLogger(__name__)

_WAITING_BYTES = 128 * MIB
# A pipe is live while it has kept us waiting about as long as its frames play, and a second besides its longest pause.
_PACE_SECONDS = 1.0
_FASTEST_CLOCK = 1.25
_BACKLOG_SECONDS = 2.0
_MOST_JPEGS_PER_SECOND = 60


def classify_live(
    task: VideoTask, streams: Sequence[str | Pipe], stop: threading.Event
) -> Generator[FrameOutcome, None, None]:
    """Yield outcomes as they come, until every stream has ended or `stop` is set. Leaving early sets `stop`."""
    if len(streams) == 1:  # The newest frame is then chosen only when its result is wanted.
        yield from _Feed(task, streams[0], stop).outcomes()
        return
    with closing(Relay[FrameOutcome](len(streams))) as merged:
        try:
            for stream in streams:
                merged.feed(_Feed(task, stream, stop).outcomes())
            yield from merged
        except BaseException:
            stop.set()
            raise


class _Feed:
    def __init__(self, task: VideoTask, stream: str | Pipe, stop: threading.Event) -> None:
        self._task, self._stream, self._stop = task, stream, stop
        self._name = without_secrets(stream) if isinstance(stream, str) else "-"
        self._is_live = isinstance(stream, str)
        self._frame_bytes = MIB
        self._end: float | None = None
        self._next_number = self._skipped = 0

    def outcomes(self) -> Generator[FrameOutcome, None, None]:
        if isinstance(self._stream, str):
            samples = watch(self._stream, self._task.sampling.seconds, self._task.limits, self._stop)
        else:
            samples = self._piped(self._stream)
        # A pipe's frames may pile up until it proves to be live, or a slow model would put that proof off.
        with closing(Relay[tuple[int, Sample]](_WAITING_BYTES, lambda _: self._frame_bytes)) as newest:
            newest.feed(_counted(samples), lambda: self._is_live)
            frames = self._classified(newest.until(self._stop))
            try:
                if self._task.sampling.segments:
                    yield from self._segments(frames)
                else:
                    yield from (outcome for _, outcome in frames)
            except GeneratorExit:
                self._stop.set()
                raise
        if self._skipped:
            logger.info(f"{self._name}: skipped {count_of(self._skipped, 'frame')}, since the model was busy")

    def _classified(self, samples: Iterable[tuple[int, Sample]]) -> Generator[tuple[int, FrameOutcome], None, None]:
        """Yield each outcome with the number of the connection that its frame came over."""
        expected = connection = 0
        try:
            for count, sample in samples:
                frame, connection = frame_of(self._name, sample), sample.connection
                frame.fields["skipped"], self._skipped = count - expected, self._skipped + count - expected
                expected, self._next_number = count + 1, sample.number + 1
                yield connection, (frame, self._task.submit([sample.image()])[0].result())
        except ImageError as error:
            yield connection, (Frame(self._name, self._next_number), error.with_traceback(None))

    def _segments(self, frames: Iterable[tuple[int, FrameOutcome]]) -> Iterable[FrameOutcome]:
        """Yield the stretches of each connection, since nobody knows what happened between two of them."""
        latest = 0.0

        def noted(part: Iterable[tuple[int, FrameOutcome]]) -> Iterable[FrameOutcome]:
            nonlocal latest
            for _, outcome in part:
                latest = outcome[0].fields.get("time", latest)
                yield outcome

        for _, part in itertools.groupby(frames, lambda each: each[0]):
            yield from as_segments(noted(part), lambda: self._end or latest, self._task.min_score)

    def _piped(self, pipe: Pipe) -> Generator[Sample, None, None]:
        """Yield a pipe's frames. They may be skipped only while it proves to be live, and not a recording."""
        waited = longest = 0.0
        with Clip(self._name, pipe, self._task.limits) as clip:
            self._frame_bytes = max(MIB, clip.memory_bytes // 16)
            with closing(clip.samples(self._task.sampling)) as samples:
                for sample in samples:
                    played = (sample.time or 0) if clip.recording else sample.number / _MOST_JPEGS_PER_SECOND
                    longest, waited = max(longest, pipe.waited_seconds - waited), pipe.waited_seconds
                    keeps_pace = waited >= (played - _BACKLOG_SECONDS) / _FASTEST_CLOCK
                    self._is_live = keeps_pace and waited - longest >= _PACE_SECONDS
                    yield sample
            self._end = clip.end


def _counted(samples: Generator[Sample, None, None]) -> Generator[tuple[int, Sample], None, None]:
    with closing(samples):
        yield from enumerate(samples)
