"""Gives a video's frames paths of their own, such as `clip.mp4#frame=30`, so that they can be treated as photos."""

import contextlib
import re
from collections.abc import Generator

import numpy as np

from ...config.settings import Limits
from ...errors import ImageError
from .clips import Clip
from .sampling import Moment, Sample, is_due
from .video_kinds import has_video_suffix

_FRAME_PATH = re.compile(r"(?s)(.*)#frame=(\d{1,9})")


def frame_path(video: str, number: int) -> str:
    return f"{video}#frame={number}"


def split_frame_path(path: str) -> tuple[str, int] | None:
    found = _FRAME_PATH.fullmatch(path)
    return (found[1], int(found[2])) if found and has_video_suffix(found[1]) else None


def frame_paths(name: str, content: str | bytes, limits: Limits) -> list[str]:
    """Return a path for a frame of each second. A fault adds a last path, and reading that one gives the error."""
    numbers: set[int] = set()
    count = 0

    def note(moment: Moment) -> bool:
        nonlocal count
        count = moment.number + 1
        if is_due(bool(clip.recording), moment):
            numbers.add(moment.number)
        return False

    try:
        with Clip(name, content, limits) as clip:
            list(clip.chosen(note))
    except ImageError:
        numbers.add(count)
    return [frame_path(name, number) for number in sorted(numbers) if number <= count]


class FrameReader:
    """It reads one video's frames as image files. Those of `frame_paths` come quickly, if asked for in order."""

    def __init__(self, name: str, content: str | bytes, limits: Limits) -> None:
        self.name, self._content, self._limits = name, content, limits
        self._samples: Generator[Sample, None, None] | None = None

    def read(self, number: int) -> bytes | ImageError:
        try:
            if not (sample := self._advance_to(number)):
                self.close()
                self._samples = self._from(number)
                sample = self._advance_to(number)
            if not sample:
                return ImageError("unreadable", f"the video has no frame {number}; frames are counted from 0")
            image = sample.image()
        except ImageError as error:
            return error.with_traceback(None)
        if isinstance(image, bytes):
            return image
        return b"P6 %d %d 255\n" % (image.shape[1], image.shape[0]) + np.asarray(image).tobytes()

    def close(self) -> None:
        if self._samples:
            self._samples.close()

    def _advance_to(self, number: int) -> Sample | None:
        found = next((sample for sample in self._samples or () if sample.number >= number), None)
        return found if found and found.number == number else None

    def _from(self, first: int) -> Generator[Sample, None, None]:
        def wanted(moment: Moment) -> bool:
            return moment.number == first or (moment.number > first and is_due(bool(clip.recording), moment))

        with Clip(self.name, self._content, self._limits) as clip, contextlib.closing(clip.chosen(wanted)) as samples:
            yield from samples
