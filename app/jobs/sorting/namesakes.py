"""Names sorted photos, so that those that share a name show which folder each came from."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from ...core.folder_names import safe_name
from ..photo_keys import whole_path

_BRACKETS = re.compile(r" \(.*\)(?=(?:\.[^.]*)?\Z)")
_MOST_FOLDERS_AS_GIVEN = 4


def possible_names(path: str) -> list[str]:
    """Return the names that sorting may have given to this photo, from the most telling to its own."""
    folders = _folders(path)
    return [_name(path, folders[start:]) for start in range(len(folders) + 1)]


@dataclass(slots=True)
class _Family:
    """These photos of one run have the same name."""

    shared_folders: tuple[str, ...]
    is_shared: bool = False
    copies: list[tuple[str, str, str]] = field(default_factory=list)


class Namesakes:
    """A photo keeps its name until another has it too. Then `siteA/IMG_4.JPG` is called `IMG_4 (siteA).JPG`."""

    def __init__(self, earlier_names: Iterable[str]) -> None:
        self._earlier = {_BRACKETS.sub("", name).casefold() for name in earlier_names}
        self._families: dict[str, _Family] = {}

    def meet(self, path: str) -> list[tuple[str, str, str]]:
        """Count a photo in. Return and forget the recorded copies whose names may no longer tell them from it."""
        folders = _folders(path)
        if not (family := self._families.get(_key(path))):
            self._families[_key(path)] = _Family(folders)
            return []
        shared = tuple(os.path.commonprefix([family.shared_folders, folders]))  # noqa: RUF071 (These are tuples of names.)
        if family.is_shared and shared == family.shared_folders:
            return []
        self._families[_key(path)] = _Family(shared, is_shared=True)
        return family.copies

    def record(self, path: str, key: str, copy: str) -> None:
        """Remember a copy that this run made. Those of earlier runs are never renamed."""
        self._families[_key(path)].copies.append((path, key, copy))

    def name(self, path: str) -> str:
        family = self._families[_key(path)]
        if family.is_shared:
            return _name(path, _folders(path)[len(family.shared_folders) :])
        if safe_name(os.path.basename(path)).casefold() in self._earlier:
            # Where the earlier namesake came from is not known, so the path as given has to tell them apart.
            given = [part for part in PurePath(path).parts[:-1] if part != ".."]
            return _name(path, _folders(path)[-min(len(given) or 1, _MOST_FOLDERS_AS_GIVEN) :])
        return _name(path, ())


def _key(path: str) -> str:
    return os.path.basename(path).casefold()


def _folders(path: str) -> tuple[str, ...]:
    return PurePath(whole_path(path)).parts[1:-1]


def _name(path: str, folders: Sequence[str]) -> str:
    stem, suffix = os.path.splitext(os.path.basename(path))
    return safe_name(f"{stem} ({' - '.join(folders)}){suffix}" if folders else stem + suffix)
