"""Turns what a user names into the paths of pictures, whether they lie in folders, archives or a store."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import ConfigError
from .names import has_archive_suffix, has_picture_suffix
from .object_store import SCHEMES, NoteVersion, walk_store
from .video.video_kinds import JPEG_STREAM_SUFFIXES, VIDEOS, has_video_suffix, is_live, is_video_file, without_secrets
from .walk import Walker, is_picture


def is_archive(path: str) -> bool:
    return has_archive_suffix(path) and os.path.isfile(path) and not is_picture(path)


def is_collection(path: str) -> bool:
    return os.path.isdir(path) or path.startswith(SCHEMES) or is_archive(path)


def describe_counts(counts: Counter[str], verb: str = "") -> str:
    """Return a total with its parts, such as `3 (excluded: 1, hidden: 2)`."""
    return f"{counts.total():,}{verb} ({', '.join(f'{name}: {count:,}' for name, count in sorted(counts.items()))})"


@dataclass
class Finder(Walker):
    """A finder also reads stores and the archives that are named. With `archives`, it opens those in folders too."""

    note: NoteVersion | None = None
    found_video: bool = False
    needs_pyav: bool = False
    """These are true once a video has been named, and not merely found in a folder."""
    live: int = 0
    """This counts the live streams."""

    def pictures(self, path: str) -> Iterator[str]:
        # A list or a shell's glob may name the files of a folder that is to be excluded.
        if reason := self.names.excludes(path) or self.names.excludes_folder_of(path):
            self.passed_over[reason] += 1
        elif path.startswith(SCHEMES):
            self._notice(path, has_video_suffix(path))
            yield from walk_store(path, self.passed_over, self.names, self.note, videos=self.videos)
        elif ":" in path and is_live(path):
            self.live += 1
            self.needs_pyav |= "://" in path
            yield path
        elif ":/" in path and (shown := without_secrets(path)) != path and not os.path.lexists(path):
            yield shown  # It gets an error row, which must not show a password.
        else:
            if not has_picture_suffix(path) and path != "-":
                self._notice(path, is_video_file(path) or (has_video_suffix(path) and not os.path.exists(path)))
            for found in self.walk(path):
                if (self.archives or found == path) and is_archive(found):
                    yield from self._members(found)
                else:
                    yield found

    def nothing_found(self, paths: Sequence[str], files_from: str | None) -> ConfigError:
        where = ", ".join([*map(without_secrets, paths), *([f"the list {files_from}"] if files_from else [])])
        besides = f"; passed over {describe_counts(self.passed_over)}" if self.passed_over else ""
        return ConfigError(f"found no pictures in {where}{besides}")

    def _notice(self, path: str, is_video: bool) -> None:
        self.found_video |= is_video
        self.needs_pyav |= is_video and not path.lower().endswith(JPEG_STREAM_SUFFIXES)

    def _members(self, path: str) -> Iterator[str]:
        from .archives.archive import Archive

        try:
            archive = Archive(path)
        except OSError:
            yield path  # Reading it will give the error.
            return
        with archive:
            self.passed_over.update(archive.passed_over)
            for name in archive.names():
                if has_video_suffix(name) and not self.videos:
                    self.passed_over[VIDEOS] += 1
                elif name and (reason := self.names.passes_over_key(path, name)):
                    self.passed_over[reason] += 1
                else:
                    if self.note and (version := archive.version_of(name)):
                        self.note(f"{path}/{name}", *version)
                    yield f"{path}/{name}"
