"""Reads the bytes behind a path, which may lead into an archive or name a frame of a video."""

import os
from typing import TYPE_CHECKING

from ..config.settings import Limits
from ..errors import ImageError
from .files import read_file, unreadable
from .names import archive_of
from .object_store import SCHEMES, download

if TYPE_CHECKING:
    from .archives.archive import Archive
    from .video.named_frames import FrameReader


class Reader:
    """A reader serves one thread. It keeps the last archive open, since members come one after another."""

    def __init__(self, max_bytes: int, video_limits: Limits | None = None) -> None:
        self._max_bytes, self._video_limits = max_bytes, video_limits
        self._frames: FrameReader | None = None
        self._archive: Archive | None = None
        self._prefix = ""

    def read(self, path: str) -> bytes | ImageError:
        if not (self._archive and path.startswith(self._prefix)):
            content = read_file(path, self._max_bytes)
            if not isinstance(content, ImageError):
                return content
            if not (holder := archive_of(path)):
                return self._frame_or(path, content)
            from .archives.archive import Archive

            self.close()
            try:
                self._archive, self._prefix = Archive(holder), f"{holder}/"
            except OSError as error:
                return unreadable(error)
        content = self._archive.read(path[len(self._prefix) :], self._max_bytes)
        return self._frame_or(path, content) if isinstance(content, ImageError) else content

    def _frame_or(self, path: str, error: ImageError) -> bytes | ImageError:
        """Return the frame of a video that `path` names, or else `error`, which reading it as a file has given."""
        from .video.named_frames import FrameReader, split_frame_path

        if not (named := split_frame_path(path)):
            return error
        video, number = named
        if not (self._frames and self._frames.name == video):
            if isinstance(content := video if os.path.isfile(video) else self.read(video), ImageError):
                return content
            self._close_frames()
            self._frames = FrameReader(video, content, self._video_limits or Limits(max_bytes=self._max_bytes))
        return self._frames.read(number)

    def _close_frames(self) -> None:
        if self._frames:
            self._frames.close()
            self._frames = None

    def close(self) -> None:
        self._close_frames()
        if self._archive:
            self._archive.close()
            self._archive = None


class AnyReader(Reader):
    """This reader also downloads addresses in object stores, which a job's paths may be."""

    def read(self, path: str) -> bytes | ImageError:
        return download(path, self._max_bytes) if path.startswith(SCHEMES) else super().read(path)
