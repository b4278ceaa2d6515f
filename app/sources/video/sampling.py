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


class Moment(NamedTuple):
    """A moment is a frame's number and time, with the times of its neighbours as far as they are known."""

    number: int
    time: float
    previous: float
    following: float = 0


Wanted = Callable[[Moment], bool]
"""This is asked about each frame in order. A frame that it refuses may be offered again, with `following`."""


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

    def has_come(self, moment: Moment) -> bool:
        return moment.number >= self.number and moment.time >= self.time


START = Position()


def is_due(seconds: float, moment: Moment) -> bool:
    """Take the first frame at or after each multiple of `seconds`, and one that is shown until past the next two."""
    if not (seconds and moment.number):
        return True
    step, previous, following = ((time + _TOLERANCE_SECONDS) // seconds for time in moment[1:])
    return step > previous or following > step + 1


def rounded(seconds: float) -> float:
    return round(seconds, 4)
