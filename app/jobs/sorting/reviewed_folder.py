"""Reads a person's labels from a sorted folder, in which they have moved, renamed, edited or deleted photos."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath

from ...core.folder_names import UNSURE, label_of
from ...core.safe_writing import explain_os_error
from ...core.user_text import path_of
from ...errors import ConfigError, ImageError
from ...sources.reader import AnyReader
from ..photo_keys import whole_path
from .placed import Identity, PlacedFiles, notes_path, original_of


def labels_in_folder(folder: str, sources: Iterable[str], max_bytes: int, cache_dir: Path) -> dict[str, str | None]:
    """Return the label that each source now lies under, or None if it is under none. One that is gone is left out."""
    spellings = defaultdict(list)
    for source in dict.fromkeys(sources):
        spellings[whole_path(path_of(source))].append(source)
    with (
        explain_os_error(f"cannot read the folder {folder}"),
        PlacedFiles(folder, notes_path(cache_dir, folder), read_only=True) as placed,
        contextlib.closing(AnyReader(max_bytes)) as reader,
    ):
        labels: dict[str, str | None] = {}
        for path, file in _find_files(spellings, placed, reader).items():
            places = {label: each for each in (file, *placed.spare_copies(file)) if (label := _label(each, folder))}
            if len(places) > 1:
                first, second, *_ = places.values()
                raise ConfigError(f"{first} and {second} are one photo under two labels; delete the wrong one")
            labels |= dict.fromkeys(spellings[path], next(iter(places), None))
    return labels


def _find_files(paths: Iterable[str], placed: PlacedFiles, reader: AnyReader) -> dict[str, str]:
    """Match photos with files. Every photo tries the firmer evidence before any tries the weaker."""
    found: dict[str, str] = {}
    missing: dict[str, Identity] = {}
    for path in paths:
        if not isinstance(original := original_of(path, reader), ImageError):
            missing[path], file = placed.recognise(path, original)
            if file:
                found[path] = file
                del missing[path]
    for path, photo in missing.items():
        if file := placed.claim_copy(photo):
            found[path] = file
    # An edited copy is known only by its name, which proves nothing if two missing copies had it.
    by_name = defaultdict(list)
    for path, photo in missing.items():
        if path not in found:
            by_name[placed.noted_name(photo.key)].append(path)
    for path, *rivals in by_name.values():
        if not rivals and (file := placed.claim_edited(missing[path].key)):
            found[path] = file
    return found


def _label(file: str, folder: str) -> str | None:
    top, *below = PurePath(file).relative_to(folder).parts
    return label_of(top) if below and top != UNSURE else None
