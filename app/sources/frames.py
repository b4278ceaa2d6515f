"""Yields the further pages of a TIFF and frames of an animation, which a decoder leaves unread."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

from ..errors import ImageError
from ..images.formats.jpeg import SIGNATURE
from ..images.formats.pillow import count_frames, from_pillow, further_frames
from .files import Source
from .objects import ImageLike, Loader
from .video.video_kinds import container_of

UNEXPECTED_VIDEO = "this is a video, where photos were expected; add --videos"


class Frame(str):
    """A frame is the path of a file with several frames, together with the number of one of them."""

    number: int
    fields: dict[str, float]
    """These go into its result: a video's `time`, `end` and `skipped`, or `frames` if no other frame is read."""

    def __new__(cls, path: str, number: int = 0, **fields: float) -> "Frame":
        frame = super().__new__(cls, path)
        frame.number, frame.fields = number, fields
        return frame


def with_frames(
    images: Iterable[ImageLike], loader: Loader, *, every: bool, on_video: str = UNEXPECTED_VIDEO
) -> Generator[Source, None, None]:
    """Yield the images, naming one with several frames by a `Frame`. With `every`, its further frames follow it."""
    with closing(loader):
        for image in images:
            source = image if type(image) is Source else loader.load(image)
            if source.header or type(content := source.content) is not bytes or content.startswith(SIGNATURE):
                yield source
            elif container_of(content):
                yield Source(source.name, ImageError("unsupported_format", on_video))
            elif every:
                yield from _frames(source.name, content, loader)
            elif (count := count_frames(content, loader.limits.max_pixels)) > 1:
                yield Source(Frame(source.name or "", frames=count), content)
            else:
                yield source


def _frames(given: str | None, content: bytes, loader: Loader) -> Iterator[Source]:
    name, limits, number = given or "", loader.limits, 0
    try:
        for number, frame in enumerate(further_frames(content, limits.max_pixels), 1):
            if number == 1:
                yield Source(Frame(name, 0), content)
            if number == limits.max_frames:
                message = f"only its first {number:,} frames are read; raise limits.max_frames"
                yield Source(Frame(name, number), ImageError("too_large", message))
                return
            try:
                yield Source(Frame(name, number), from_pillow(frame, limits.max_pixels, loader.bit_depth))
            except ImageError as error:
                yield Source(Frame(name, number), error)
                if frame.format not in ("TIFF", "HEIF"):  # An animation's frame is drawn over the one before.
                    return
    except ImageError as error:
        if number:
            yield Source(Frame(name, number + 1), error)
    if not number:
        yield Source(given, content)
