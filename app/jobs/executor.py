"""Runs a job's paths through a classifier in this process."""

import itertools
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Protocol, cast

from ..classifier import Classifier
from ..config.settings import Settings
from ..core.spec import ModelSpec
from ..engine.local import MANY_IMAGES
from ..engine.stream import NamedOutcome, Stream
from ..errors import ImageError
from ..footage.recorded import Video, VideoTask, classify_recorded
from ..sources.files import Source
from ..sources.frames import UNEXPECTED_VIDEO, with_frames
from ..sources.names import has_picture_suffix
from ..sources.object_store import download_ahead
from ..sources.objects import ImageLike
from ..sources.video.piped import Pipe
from ..sources.video.sampling import START, Position
from ..sources.video.video_kinds import is_video, is_video_file
from .job_options import JobOptions
from .video_plan import VideoPlan


class Executor(Protocol):
    """An executor classifies a job's paths, in this process or on a cluster."""

    spec: ModelSpec
    classes: int

    def run(self, paths: Iterable[str], count: int) -> Generator[NamedOutcome, None, None]:
        """Yield each of the `count` paths with its outcome, in order. A file with frames is named by a `Frame`."""

    def finished(self) -> Iterable[NamedOutcome]:
        """Hand another thread the outcomes that are ready while `run` waits for a file. `run` then skips them."""
        return ()


class LocalExecutor:
    def __init__(self, settings: Settings, images: int, options: JobOptions, plan: VideoPlan) -> None:
        is_brief = images < MANY_IMAGES and not (plan.has_videos and options.all_frames)
        self._classifier = Classifier.from_settings(settings, workload="few" if is_brief else "many")
        self._max_bytes, self._plan = settings.limits.max_bytes, plan
        self._keep_picture, self._all_frames = bool(options.save_input), options.all_frames
        self._stream: Stream | None = None
        self.spec = self._classifier.spec
        self.classes = self._classifier.engine.status().classes

    def run(
        self, paths: Iterable[str], count: int, start: Position | None = None
    ) -> Generator[NamedOutcome, None, None]:
        """`start` replaces the plan's, for a part of a job."""
        plan = self._plan
        if plan.stop:
            from ..footage.live import classify_live

            streams = [plan.stdin if plan.stdin and path == "-" else path for path in paths]
            yield from classify_live(self._video_task(), streams, plan.stop)
            return
        # Reading ahead comes first, so that files already read never wait for a download or for standard input.
        images = self._fetched(self._classifier.read_ahead(paths, count))
        if not plan.has_videos:
            yield from self._photos(cast(Iterator[ImageLike], images))
            return
        with closing(self._told_apart(images, start or plan.start)) as both:
            for kind, group in itertools.groupby(both, type):
                if kind is Video:
                    yield from classify_recorded(self._video_task(), cast(Iterator[Video], group))
                else:
                    yield from self._photos(cast(Iterator[Source], group))

    def finished(self) -> Iterable[NamedOutcome]:
        return self._stream.finished() if self._stream else ()

    def close(self) -> None:
        self._classifier.close()

    def _video_task(self) -> VideoTask:
        return self._classifier.video_task(self._plan.sampling, self._plan.min_score, keep_picture=self._keep_picture)

    def _told_apart(
        self, images: Iterable[ImageLike | Video], start: Position
    ) -> Generator[Source | Video, None, None]:
        """Yield a `Video` for each video. One that is a plain file is not read here, and may have any size."""
        with closing(self._classifier.loader()) as loader:
            for image in images:
                if type(image) is Video:
                    yield image
                elif type(image) is str and not has_picture_suffix(image) and is_video_file(image):
                    yield Video(image, image, start)
                else:
                    name, content = (source := loader.load(image)).name or "", source.content
                    if type(content) is bytes and not source.header and is_video(name, content):
                        yield Video(name, content, start)
                    elif isinstance(content, ImageError) and is_video_file(name):
                        yield Video(name, name, start)
                    else:
                        yield source
                start = START

    def _photos(self, images: Iterable[ImageLike]) -> Iterator[NamedOutcome]:
        frames = with_frames(images, self._classifier.loader(), every=self._all_frames)
        self._stream = self._classifier.outcomes(frames, keep_picture=self._keep_picture)
        with closing(frames):
            yield from self._stream

    def _fetched(self, images: Iterable[ImageLike]) -> Iterator[ImageLike | Video]:
        for image in download_ahead(images, self._max_bytes):
            yield self._standard_input() if type(image) is str and image == "-" else image

    def _standard_input(self) -> Source | Video:
        if not sys.stdin:
            return Source("-", ImageError("unreadable", "standard input is closed; pipe a photo in, or name a file"))
        pipe = self._plan.stdin or Pipe(sys.stdin.fileno())
        if not pipe.holds_video(self._max_bytes):
            return Source("-", pipe.photo(self._max_bytes))
        if not self._plan.has_videos:
            return Source("-", ImageError("unsupported_format", UNEXPECTED_VIDEO))
        if not pipe.is_file:
            pipe.keep_reading()
        return Video("-", pipe)
