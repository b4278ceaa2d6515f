"""Keeps what a job writes out of the paths that it is given, as a shell's glob or `find` would put it there."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..sources.own_pictures import OWN_PICTURES, is_own_picture
from .job_options import JobOptions


def thumbnail_folder(gallery: Path) -> str:
    """Return the folder's path from the page."""
    return f"{gallery.stem}_files/thumbnails/"


def without_own_files(paths: Iterable[str], options: JobOptions, passed_over: Counter[str]) -> Iterator[str]:
    gallery = options.gallery
    thumbnails = gallery and os.path.join(os.path.dirname(gallery), thumbnail_folder(Path(gallery)))
    own_folders = tuple(os.path.join(os.path.realpath(each), "") for each in (options.sort_into, thumbnails) if each)
    real_folder, saves_pictures = functools.lru_cache(maxsize=1024)(os.path.realpath), options.picture_folders

    def lies_in_own_folder(path: str) -> bool:
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if name in (".", "..") else os.path.join(real_folder(folder), name)
        return os.path.join(real, "").startswith(own_folders)

    for path in paths:
        if saves_pictures and is_own_picture(path):
            passed_over[OWN_PICTURES] += 1
        elif own_folders and lies_in_own_folder(path):
            passed_over["in folders that this run writes"] += 1
        else:
            yield path
