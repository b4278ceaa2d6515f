"""Finds the pictures under folders, in a fixed order."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..images.formats.sniff import SNIFF_BYTES, format_of
from .names import NOT_PICTURES, Filter, has_archive_suffix, has_picture_suffix, is_hidden
from .video.video_kinds import VIDEOS, has_video_suffix, is_video_file

LEFT_OUT = "folders that this run writes"
REPEATED = "links to folders searched already"
_ARCHIVES = "archives, which --archives opens"


@dataclass
class Walker:
    """A walker holds what a search is to take, and counts what it skips, by reason."""

    names: Filter = field(default_factory=Filter)
    leave_out: Sequence[str] = ()
    """These subfolders are not entered."""
    archives: bool = False
    videos: bool = False
    passed_over: Counter[str] = field(default_factory=Counter)

    def walk(self, root: str) -> Iterator[str]:
        """Yield what is wanted under a folder, depth first and sorted by name. Archives are not opened.

        A file is passed on unchecked, and so is a folder that cannot be listed, since reading it then gives the error.
        """
        if root == "-" or not os.path.isdir(root):
            yield root
            return
        real_root = os.path.realpath(root)
        real_leave_out = set(map(os.path.realpath, self.leave_out)) - {real_root}
        visited: set[str] = set()
        # This is a stack, with the next path last, since folders can nest deeper than Python recurses.
        pending, folders = [root], {root}
        while pending:
            path = pending.pop()
            if path not in folders:
                yield path
                continue
            folders.remove(path)
            if (real := os.path.realpath(path)) in real_leave_out:
                self.passed_over[LEFT_OUT] += 1
            elif real in visited or (path != root and _links_back(path, real, real_root)):
                self.passed_over[REPEATED] += 1
            else:
                visited.add(real)
                try:
                    pending += sorted(self._scan(path, folders), reverse=True)
                except OSError:
                    yield path

    def _scan(self, folder: str, folders: set[str]) -> Iterator[str]:
        """Yield the pictures and subfolders of `folder`, and add the subfolders to `folders`."""
        with os.scandir(folder) as entries:
            for entry in entries:
                is_ordinary = self.names.is_sure_to_take(name := entry.name)
                if not is_ordinary and (reason := self.names.passes_over(entry.path, name)):
                    self.passed_over[reason] += 1
                    continue
                try:
                    if entry.is_file():
                        wanted = is_ordinary or is_picture(entry.path) or (self.archives and has_archive_suffix(name))
                        wanted = wanted or (self.videos and is_video_file(entry.path))
                    elif wanted := entry.is_dir():
                        folders.add(entry.path)
                    else:
                        # A picture's broken link is worth an error. A pipe or a device could block for ever.
                        wanted = has_picture_suffix(name) and not os.path.exists(entry.path)
                except OSError:
                    wanted = has_picture_suffix(name)
                if wanted:
                    yield entry.path
                elif has_video_suffix(name) and not self.videos:
                    self.passed_over[VIDEOS] += 1
                else:
                    self.passed_over[_ARCHIVES if has_archive_suffix(name) else NOT_PICTURES] += 1


def walk(paths: Iterable[str], *, videos: bool = False) -> Iterator[str]:
    """Yield `paths` in turn, with each folder replaced by the pictures under it."""
    for path in paths:
        yield from Walker(videos=videos).walk(path)


def is_picture(path: str) -> bool:
    """Return whether a file is a picture, going by its name or else by its first bytes."""
    if has_picture_suffix(path):
        return True
    try:
        with open(path, "rb", buffering=0) as file:
            return bool(format_of(file.read(SNIFF_BYTES)))
    except OSError:
        return True  # It may be a picture, so it gets an error row.


def _links_back(path: str, real: str, real_root: str) -> bool:
    """Return whether `path` links to a folder above the root, or to one that the walk reaches by its own name."""
    if not os.path.islink(path):
        return False
    target, root = os.path.join(real, ""), os.path.join(real_root, "")
    if root.startswith(target):
        return True
    return target.startswith(root) and not any(map(is_hidden, target[len(root) :].split(os.sep)))
