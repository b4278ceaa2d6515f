"""Short videos whose frames are plain colours."""

from fractions import Fraction

import av
import numpy as np

from .support import BLUE, GREEN, RED

COLOURS = {"r": RED, "g": GREEN, "b": BLUE}
_QUICK = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:frame-threads=1"},
    "libvpx-vp9": {"deadline": "realtime"},
    "libsvtav1": {"preset": "12", "svtav1-params": "lp=1"},
}


def painted(letters, repeat=1, size=(64, 64)):
    """Each letter of `r`, `g` and `b` gives `repeat` frames of its colour."""
    return [np.full((size[1], size[0], 3), COLOURS[letter], np.uint8) for letter in letters for _ in range(repeat)]


def write_video(
    path, pictures, codec="libx264", *, rate=10, times=None, options=None, muxing=None, prepare=None, **conversion
):
    """`times` are in milliseconds. `prepare` may change the stream, and `conversion` goes to each frame's reformat."""
    conversion.setdefault("format", "yuvj420p" if codec == "mjpeg" else "yuv420p")
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, rate, {**_QUICK.get(codec, {}), "g": "10", **(options or {})})
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        stream.codec_context.pix_fmt = conversion["format"]
        stream.codec_context.time_base = unit = Fraction(1, 1000) if times else 1 / Fraction(rate)
        if prepare:
            prepare(stream)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(**conversion)
            frame.pts, frame.time_base = times[number] if times else number, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
