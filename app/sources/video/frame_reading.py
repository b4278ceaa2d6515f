"""Numbers and times a stream's frames, and decodes those that are wanted."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from .damage import FrameError
from .sampling import Moment, Wanted, rounded

if TYPE_CHECKING:
    from av.packet import Packet

Timed = tuple[Moment, VideoFrame]
Value = TypeVar("Value")

# No codec stores a frame more than 16 places from where it is shown.
_REORDER = 32
_HELD_BYTES = 16 << 20
_HELD_PACKETS = 4096


class Clock(Generic[Value]):
    """A clock counts frames, and gives each its seconds from the first. It never runs backwards."""

    def __init__(self, stream: VideoStream, wanted: Wanted) -> None:
        self._unit, self._wanted = float(stream.time_base or 0), wanted
        self._gap = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        self._origin: float | None = None
        self._refused: tuple[Moment, Value] | None = None
        self.count, self._time = 0, -self._gap

    def tick(self, stamp: int | None, frame: Value) -> Iterator[tuple[Moment, Value]]:
        """Yield this frame if it is wanted, after the one before if that is wanted for how long it was shown."""
        previous, self._time = self._time, self._time + self._gap
        if stamp is not None:
            seconds = stamp * self._unit
            if self._origin is None or seconds - self._origin < previous:  # Joined recordings each start afresh.
                self._origin = seconds - self._time
            self._time = seconds - self._origin
        moment = Moment(self.count, abs(rounded(self._time)), rounded(previous))
        refused, self._refused, self.count = self._refused, None, self.count + 1
        if refused and self._wanted(refused[0]._replace(following=moment.time)):
            yield refused
        if self._wanted(moment):
            yield moment, frame
        else:
            self._refused = moment, frame

    @property
    def end(self) -> float:
        """The last frame so far is shown until this time."""
        return rounded(self._time + self._gap)


def decode_all(stream: VideoStream, packets: Iterable[Packet[Any]], clock: Clock[VideoFrame]) -> Iterator[Timed]:
    """Decode every frame, and yield those wanted. The frames before a fault are yielded before it is raised."""
    # AVI has no times of showing, so its frames take the times of the packets in turn.
    in_turn: deque[int | None] | None = deque(maxlen=2 * _REORDER) if stream.container.format.name == "avi" else None
    # A recording that was split may begin with frames that depend on the part before.
    packets = itertools.dropwhile(lambda each: not each.is_keyframe, packets)
    for packet in itertools.chain(packets, [None]):
        if in_turn is not None and packet is not None:
            in_turn.append(packet.dts)
        for frame in stream.codec_context.decode(packet):
            if frame.is_corrupt:
                raise FrameError("a frame cannot be decoded")
            yield from clock.tick(in_turn.popleft() if in_turn else frame.pts, frame)


def decode_needed(stream: VideoStream, packets: Iterable[Packet[Any]], clock: Clock[int]) -> Iterator[Timed]:
    """Decode only from each wanted frame's key frame up to it. Each packet must be one frame, with its time."""
    decoder, chosen = stream.codec_context, dict[int | None, Moment]()
    held: list[Packet[Any]] = []
    held_bytes, is_running = 0, False

    def decode(packet: Packet[Any] | None) -> Iterator[Timed]:
        if packet is not None and decoder.name == "h264":
            decoder.skip_frame = "DEFAULT" if packet.pts in chosen else "NONREF"
        for frame in decoder.decode(packet):
            if frame.is_corrupt or (frame.pts in chosen and frame.pts != next(iter(chosen))):
                raise FrameError("a frame cannot be decoded")
            if frame.pts in chosen:
                yield chosen.pop(frame.pts), frame

    for packet, following in _looking_ahead(packets, clock, chosen):
        # In an open group of pictures, the frames shown just before a key frame need the group before it too.
        if packet.is_keyframe and held and not any(each.pts in chosen and each.pts < packet.pts for each in following):
            held, held_bytes = [], 0
            if is_running:
                yield from decode(None)
                decoder.flush_buffers()
                is_running = False
        held.append(packet)
        held_bytes += packet.size
        if packet.pts in chosen or held_bytes > _HELD_BYTES or len(held) > _HELD_PACKETS:
            for each in held:
                yield from decode(each)
            held, held_bytes, is_running = [], 0, True
    yield from decode(None)
    if chosen:
        raise FrameError("a frame cannot be decoded")


def _looking_ahead(
    packets: Iterable[Packet[Any]], clock: Clock[int], chosen: dict[int | None, Moment]
) -> Iterator[tuple[Any, deque[Any]]]:
    """Yield each packet with those after it, once `chosen` has the stamps of the wanted frames among them."""
    waiting: deque[Packet[Any]] = deque()
    stamps: list[int] = []
    last: int | None = None

    def judge_next() -> None:
        nonlocal last
        stamp = heapq.heappop(stamps)
        if last is not None and stamp <= last:
            raise FrameError("its frames are out of order")
        last = stamp
        chosen.update((each, moment) for moment, each in clock.tick(stamp, stamp))

    for packet in packets:
        if packet.pts is None:
            raise FrameError("a frame has no time")
        waiting.append(packet)
        if not packet.is_discard:  # An edit list hides these, though others may depend on them.
            heapq.heappush(stamps, packet.pts)
        if len(stamps) > _REORDER:
            judge_next()
        if len(waiting) > 3 * _REORDER:
            yield waiting.popleft(), waiting
    while stamps:
        judge_next()
    while waiting:
        yield waiting.popleft(), waiting
