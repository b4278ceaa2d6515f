"""Reads a network camera or an attached one for as long as it is wanted, and joins it again when it drops."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Generator

import cv2
import numpy as np

from ...config.settings import Limits
from ...errors import ImageError
from ...images.formats.header import check_size
from ...images.planes import Planes
from ...preprocess import Pixels
from .sampling import Moment, Sample, is_due, rounded
from .video_kinds import without_secrets

logger = logging.getLogger(__name__)

_OPEN_SECONDS = 10.0
_STALL_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4.0

_Connection = Generator[tuple[float, Callable[[], Pixels | Planes]], None, None]
"""A connection yields each frame's seconds on a clock of its own, with a function that gives its pixels."""


def watch(address: str, seconds: float, limits: Limits, stop: threading.Event) -> Generator[Sample, None, None]:
    """Yield a frame every so many seconds. A camera that never gave one raises, since its address may be wrong."""
    name = without_secrets(address)
    connect = _attached if address.startswith("camera:") else _over_rtsp
    number = connection = 0
    started, latest, pause = None, 0.0, _FIRST_PAUSE_SECONDS
    while not stop.is_set():
        offset, cause = None, "it ended"
        try:
            with contextlib.closing(connect(address, limits)) as frames:
                for stamp, pixels in frames:
                    if stop.is_set():
                        return
                    if offset is None:
                        if started is not None:
                            logger.info(f"{name} is back")
                        started, pause = started or time.monotonic(), _FIRST_PAUSE_SECONDS
                        offset = (max(latest, time.monotonic() - started) if number else 0) - stamp
                    previous, latest = latest, rounded(stamp + offset)
                    if is_due(seconds, Moment(number, latest, previous)):
                        yield Sample(number, latest, pixels, connection)
                    number += 1
        except ImageError as error:
            if error.code != "unreadable":
                raise
            cause = error.message
        if started is None:
            raise ImageError("unreadable", f"it gave no picture ({cause}); check the address, and any password")
        if offset is not None and not stop.is_set():
            connection += 1
            logger.warning(f"lost {name} ({cause}); reconnecting until it answers")
        stop.wait(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _over_rtsp(address: str, limits: Limits) -> _Connection:
    import av

    from .containers import ANY_TAGS, decoder_options, picture_stream
    from .frame_pixels import FrameConverter
    from .frame_reading import Clock

    # Over UDP, a busy host loses packets and with them parts of pictures.
    options = {
        "rtsp_transport": "tcp",
        "allowed_media_types": "video",
        "analyzeduration": "200000",
        "fpsprobesize": "0",
    }
    options |= decoder_options(limits.max_pixels)
    try:
        timeout = (_OPEN_SECONDS, _STALL_SECONDS)
        with av.open(address, "r", "rtsp", options, timeout=timeout, **ANY_TAGS) as container:
            stream = picture_stream(container, limits.max_pixels)
            stream.codec_context.thread_type = "SLICE"  # Threads that each take a frame would hold frames back.
            converter = FrameConverter(stream.sample_aspect_ratio, limits.max_pixels)
            clock, is_whole = Clock[av.VideoFrame](stream, lambda _: True), False
            for packet in container.demux(stream):
                # After a fault, each picture is smeared until the next key frame.
                is_whole = is_whole or packet.is_keyframe
                try:
                    frames = stream.codec_context.decode(packet)
                except av.InvalidDataError:
                    frames, is_whole = [], False
                for frame in frames:
                    if is_whole := is_whole and not frame.is_corrupt:
                        [(moment, _)] = clock.tick(frame.pts, frame)
                        yield moment.time, functools.partial(converter.pixels, frame)
    except av.FFmpegError as error:
        # The error's own text holds the address, password and all.
        cause = "it stalled" if isinstance(error, av.ExitError) else error.strerror
        raise ImageError("unreadable", cause or "it failed") from None


def _attached(address: str, limits: Limits) -> _Connection:
    level = cv2.utils.logging.setLogLevel(0)  # OpenCV would complain at each try.
    camera = cv2.VideoCapture(int(address.partition(":")[2]))
    cv2.utils.logging.setLogLevel(level)
    try:
        while (grabbed := camera.read())[0]:
            check_size(grabbed[1].shape[1], grabbed[1].shape[0], limits.max_pixels)
            yield time.monotonic(), functools.partial(np.ascontiguousarray, grabbed[1][..., ::-1])
        raise ImageError("unreadable", "the camera is absent or in use")
    finally:
        camera.release()
