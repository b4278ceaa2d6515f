"""Names each photo in one way, however its path is spelt."""

import functools
import os
import unicodedata

from ..core.user_text import path_of, valid_text
from ..sources.object_store import SCHEMES

PhotoKey = tuple[str, str]
"""A key is a photo's real folder and its name."""


class PhotoKeys:
    def __init__(self) -> None:
        self._real_folder = functools.lru_cache(1024)(lambda folder: valid_text(os.path.realpath(path_of(folder))))

    def of(self, source: str) -> PhotoKey:
        if source.startswith(SCHEMES):  # A key is literal, so `a//b` and `a/b` are two objects.
            folder, _, name = source.rpartition("/")
            return folder, name
        folder, slash, name = source.replace(os.sep, "/").rpartition("/")
        return self._real_folder(folder or slash), valid_text(name)


def whole_path(path: str) -> str:
    """Return a path that works from any folder. A store's keys are literal."""
    return path if path == "-" or path.startswith(SCHEMES) else os.path.abspath(path)


def composed(key: PhotoKey) -> PhotoKey:
    """Return the key with its accents as keyboards type them, where macOS may have stored them apart."""
    return unicodedata.normalize("NFC", key[0]), unicodedata.normalize("NFC", key[1])
