"""Opens a video's container safely, and finds its picture stream."""

from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from ...errors import ImageError
from ...images.formats.header import check_size, damaged

_INT_MAX = 2**31 - 1
# Cameras write tags that are not UTF-8. PyAV 18, the last for Python 3.11, must be told to take them.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "surrogateescape"} if av.__version__.startswith("18.") else {}


def open_container(file: Any, container: str, max_pixels: int) -> InputContainer:
    """Open a file object as the named container. FFmpeg is allowed no protocol, so it can open nothing else."""
    try:
        options = {"protocol_whitelist": "none", **decoder_options(max_pixels)}
        if container == "mov":  # Its index says all that FFmpeg would otherwise decode several frames to learn.
            options["skip_frame"] = "all"
        opened: InputContainer = av.open(file, "r", container, options, buffer_size=1 << 18, **ANY_TAGS)
    except av.FFmpegError as error:
        raise as_damage(error) from None
    return opened


def decoder_options(max_pixels: int) -> dict[str, str]:
    # The decoder counts its padding too. The exact limit is applied to each stream and frame.
    return {"max_pixels": str(min(2 * max_pixels + 2**14, _INT_MAX))}


def picture_stream(container: InputContainer, max_pixels: int) -> VideoStream:
    """Return the main video stream, held to the limit. A cover picture is not one."""
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise ImageError("unsupported_format", "it has no video track; name a video or a photo")
    stream = next((each for each in streams if each.disposition & Disposition.default), streams[0])
    if (decoder := stream.codec_context) is None:
        raise ImageError("unsupported_format", "FFmpeg has no decoder for its codec; convert it to H.264")
    if decoder.width and decoder.height:
        check_size(decoder.width, decoder.height, max_pixels)
    decoder.options = dict(decoder_options(max_pixels))
    return stream


def as_damage(error: Exception) -> ImageError:
    return damaged(
        "video", (error.strerror or "it cannot be decoded") if isinstance(error, av.FFmpegError) else str(error)
    )
