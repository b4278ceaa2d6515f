"""Chooses which of a video's frames are classified."""

import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

from ...errors import ConfigError
from ...images.planes import Planes
from ...preprocess import Pixels

# Matroska rounds its times to milliseconds, so a frame that is due may be dated just before.
_TOLERANCE_SECONDS = 0.00051

Wanted = Callable[[int, float], bool]
"""This is asked once about each frame, in order, with its number and its time."""


class Sample(NamedTuple):
    """A sample is a chosen frame. It is turned into an image only on demand, since a live one may be skipped."""

    number: int
    time: float | None
    """It is None in a recorded stream of JPEGs, which has no clock."""
    image: Callable[[], bytes | Pixels | Planes]
    connection: int = 0
    """This counts how often a live stream has been joined again."""


class Sampling(NamedTuple):
    every: float | None = None
    """By default this is one second, or every image of a stream of JPEGs."""
    all_frames: bool = False
    segments: bool = False

    def check(self, spelt: Callable[[str], str]) -> None:
        """Refuse settings that make no sense. `spelt` gives an option's name as the user writes it."""
        if self.every is None:
            return
        if not (isinstance(self.every, numbers.Real) and 0.001 <= float(self.every) < math.inf):
            raise ConfigError(f"{spelt('every')} must be a number of seconds, at least 0.001 (got {self.every!r})")
        if self.all_frames:
            raise ConfigError(f"{spelt('all_frames')} takes each frame and {spelt('every')} only some; choose one")

    @property
    def seconds(self) -> float:
        return 0 if self.all_frames else self.every or 1


class Position(NamedTuple):
    """A video is continued at the first frame that has at least this number and this time."""

    number: int = 0
    time: float = 0


START = Position()


class Sampler:
    """A sampler is asked about every frame in turn, and takes the first at or after each multiple of `seconds`."""

    def __init__(self, seconds: float, start: Position = START) -> None:
        self._seconds, self._start, self._step = seconds, start, -1

    def __call__(self, number: int, time: float) -> bool:
        if self._seconds:
            step = math.floor((time + _TOLERANCE_SECONDS) / self._seconds)
            if step <= self._step:
                return False
            self._step = step
        return number >= self._start.number and time >= self._start.time


def rounded(seconds: float) -> float:
    return round(seconds, 4)
