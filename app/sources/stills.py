"""Fetches frames by their numbers, from a video or from any other file."""

import contextlib
from collections.abc import Collection, Iterator

import numpy as np

from ..errors import ImageError
from ..preprocess import Pixels
from .files import Source
from .frames import with_frames
from .objects import Loader
from .reader import Reader
from .video.clips import Clip
from .video.video_kinds import is_video, is_video_file


def stills(path: str, numbers: Collection[int], reader: Reader, loader: Loader) -> Iterator[tuple[int, bytes | Pixels]]:
    """Yield each of the frames that can be read, with its number. A photo is its own frame 0."""
    content = path if is_video_file(path) else reader.read(path)
    if isinstance(content, str) or (isinstance(content, bytes) and is_video(path, content)):
        last = max(numbers)
        with contextlib.suppress(ImageError), Clip(path, content, loader.limits) as clip:
            for sample in clip.chosen(lambda moment: moment.number in numbers):
                yield sample.number, image if isinstance(image := sample.image(), bytes) else np.asarray(image)
                if sample.number == last:
                    return
        return
    for number, frame in enumerate(with_frames([Source(path, content)], loader, every=any(numbers))):
        if number in numbers and isinstance(frame.content, bytes | np.ndarray):
            yield number, frame.content
