"""Joins a video's frames into stretches that each have one label."""

import math
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

from ..engine.items import Answer, Outcome
from ..sources.frames import Frame

FrameOutcome = tuple[Frame, Outcome]


@dataclass
class _Stretch:
    first: Frame
    best: Answer
    """Of the frames that have the stretch's label, this one scored highest."""
    label: int | None
    length: int = 1

    def extend(self, later: "_Stretch") -> None:
        self.best = max(self.best, later.best, key=lambda answer: answer.values["predictions"][1][:1])
        self.length += later.length

    def row(self, end: float | None) -> FrameOutcome:
        time = self.first.fields["time"]
        return Frame(self.first, self.first.number, time=time, end=max(time, end or 0)), self.best


def as_segments(
    frames: Iterable[FrameOutcome], end: Callable[[], float | None], min_score: float | None, lasting: float = math.inf
) -> Generator[FrameOutcome, None, None]:
    """Yield each stretch as soon as the next is certain. `end` is asked for the video's end after the last frame.

    A label needs two frames in a row to begin a stretch, and a lone frame beside a stretch is part of it. Nothing
    before a stretch's start affects it, so a job can be resumed there. A frame that is shown for `lasting` seconds
    counts as two.
    """
    current: _Stretch | None = None
    odd: _Stretch | None = None

    def rest(until: float | None) -> Iterable[FrameOutcome]:
        if current and odd and current.length == 1:
            return current.row(odd.first.fields["time"]), odd.row(until)
        return (current.row(until),) if current else ()

    for frame, outcome in _lasting_twice(frames, lasting):
        if not isinstance(outcome, Answer):
            yield from rest(frame.fields.get("time", end()))
            yield frame, outcome
            current = odd = None
            continue
        indices, scores = outcome.values["predictions"]
        is_sure = indices and not outcome.values.get("unknown") and (min_score is None or scores[0] >= min_score)
        new = _Stretch(frame, outcome, indices[0] if is_sure else None)
        if current is None:
            current = new
        elif new.label == current.label:
            current.extend(new)
            odd = None
        elif odd is None:
            odd = new
        elif new.label == odd.label:
            odd.extend(new)
            if current.length == 1:
                odd.first = current.first
            else:
                yield current.row(odd.first.fields["time"])
            current, odd = odd, None
        else:
            yield current.row(odd.first.fields["time"])
            current, odd = odd, new
    yield from rest(end())


def _lasting_twice(frames: Iterable[FrameOutcome], lasting: float) -> Iterable[FrameOutcome]:
    last: FrameOutcome | None = None
    for each in frames:
        if last and each[0].fields.get("time", 0) - last[0].fields["time"] >= lasting:
            yield last
        yield each
        last = each if isinstance(each[1], Answer) else None
