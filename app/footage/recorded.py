"""Classifies recorded videos. Several are decoded at once, and their outcomes are given in order."""

import pickle
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from typing import NamedTuple

from msgspec import structs

from ..config.settings import MIB, Limits
from ..core.host import available_cpus
from ..engine.future import Future
from ..engine.items import Item
from ..engine.protocol import Engine
from ..errors import ImageError
from ..images.planes import Planes
from ..preprocess import Pixels
from ..sources.frames import Frame
from ..sources.video.clips import Clip
from ..sources.video.piped import Pipe
from ..sources.video.sampling import START, Position, Sample, Sampling
from .relay import Relay
from .segments import FrameOutcome, as_segments

_MOST_AT_ONCE = 16
# Two groups of a video's frames are under way at once. These bytes count them as RGB.
_GROUP_FRAMES, _GPU_GROUP_BYTES, _CPU_GROUP_BYTES = 16, 48 * MIB, 12 * MIB
# A later video's outcomes wait for the earlier ones. Pickled, some 60,000 plain ones fit into this.
_WAITING_BYTES = 16 * MIB


class Video(NamedTuple):
    name: str
    content: str | bytes | Pipe | ImageError
    """This is a path, the video itself, or the reason why it could not be fetched."""
    start: Position = START


class VideoTask(NamedTuple):
    """A task says how videos are sampled, and what is asked of each frame."""

    engine: Engine
    like: Item
    sampling: Sampling
    limits: Limits
    min_score: float | None
    """For segments, a frame that scores less than this has no label."""

    def submit(self, images: Iterable[bytes | Pixels | Planes]) -> list[Future]:
        return self.engine.submit([structs.replace(self.like, image=image) for image in images])


def frame_of(name: str, sample: Sample) -> Frame:
    return Frame(name, sample.number) if sample.time is None else Frame(name, sample.number, time=sample.time)


def classify_recorded(task: VideoTask, videos: Iterable[Video]) -> Generator[FrameOutcome, None, None]:
    cpus, budget = available_cpus(), task.limits.host_decode_bytes
    running: deque[tuple[Relay[bytes], int]] = deque()
    group_bytes = _GPU_GROUP_BYTES if task.engine.status().on_gpu else _CPU_GROUP_BYTES

    def finish_oldest() -> Iterable[FrameOutcome]:
        yield from map(pickle.loads, running[0][0])
        running.popleft()

    try:
        for video, following in _with_count_following(videos):
            with ExitStack() as unless_started:
                try:
                    if isinstance(video.content, ImageError):
                        raise video.content
                    clip = unless_started.enter_context(Clip(video.name, video.content, task.limits))
                except ImageError as error:
                    failure = Frame(video.name, video.start.number), error.with_traceback(None)
                    outcomes, share = (pickle.dumps(each) for each in [failure]), budget // _MOST_AT_ONCE
                else:
                    # A video takes its share of the memory, or one core's if that is more.
                    size = clip.memory_bytes + min(2 * group_bytes, 5 * clip.memory_bytes)
                    share = max(size, budget // min(cpus, _MOST_AT_ONCE))
                    at_once = max(1, min(budget // share, len(running) + 1 + following))
                    # Threads that share a video wait for each other, so they pay only where cores would be idle.
                    threads = 1 if at_once >= cpus else 2 * cpus // at_once
                    outcomes = _classify(task, video, clip, threads, group_bytes)
                while running and share + sum(held for _, held in running) > budget:
                    yield from finish_oldest()
                running.append((Relay(_WAITING_BYTES, len), share))
                running[-1][0].feed(outcomes)
                unless_started.pop_all()
        while running:
            yield from finish_oldest()
    finally:
        for relay, _ in running:
            relay.close()


def _with_count_following(videos: Iterable[Video]) -> Iterable[tuple[Video, int]]:
    """Yield each video with a count of those known to follow it. Only one that is held in memory is read ahead."""
    ahead: deque[Video] = deque()
    for video in videos:
        ahead.append(video)
        while len(ahead) > (_MOST_AT_ONCE if isinstance(video.content, str) else 1):
            yield ahead.popleft(), len(ahead)
    while ahead:
        yield ahead.popleft(), len(ahead)


def _classify(
    task: VideoTask, video: Video, clip: Clip, threads: int, group_bytes: int
) -> Generator[bytes, None, None]:
    samples = clip.samples(task.sampling, video.start, threads)
    with clip, closing(samples), closing(_each_frame(task, video, samples, group_bytes)) as frames:
        lasting = 2 * max(task.sampling.seconds, 1)  # Only a varying frame rate leaves such a gap.
        rows = as_segments(frames, lambda: clip.end, task.min_score, lasting) if task.sampling.segments else frames
        yield from map(pickle.dumps, rows)


def _each_frame(
    task: VideoTask, video: Video, samples: Iterable[Sample], group_bytes: int
) -> Generator[FrameOutcome, None, None]:
    """Send frames in groups, since waking the engine's threads for each costs more than the rest of its Python."""
    pending: deque[tuple[Frame, Future]] = deque()
    group: list[tuple[Frame, bytes | Pixels | Planes]] = []
    next_number, fault = video.start.number, None

    def send(kept: int) -> Iterable[FrameOutcome]:
        frames, images = [frame for frame, _ in group], [image for _, image in group]
        pending.extend(zip(frames, task.submit(images), strict=True))
        group.clear()
        while len(pending) > kept:
            yield pending[0][0], pending[0][1].result()
            pending.popleft()

    try:
        try:
            for sample in samples:
                group.append((frame_of(video.name, sample), image := sample.image()))
                next_number, size = sample.number + 1, len(image) if isinstance(image, bytes) else image.nbytes
                if len(group) >= min(_GROUP_FRAMES, group_bytes // size):
                    yield from send(len(group))
        except ImageError as error:
            fault = error.with_traceback(None)
        yield from send(0)
        if fault:
            yield Frame(video.name, next_number), fault
    finally:
        for _, future in pending:
            future.cancel()
