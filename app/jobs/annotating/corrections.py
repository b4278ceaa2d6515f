"""Reads a person's labels from a CSV file, such as the gallery saves, and matches them with a job's photos."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ...core.user_text import FORMULA, TableRow, count_of, csv_rows, guess_delimiter, heading_key, read_text
from ...errors import ConfigError
from ...sources.object_store import SCHEMES
from ..fingerprints import check_same_photos
from ..photo_keys import PhotoKey, PhotoKeys, composed

Labels = dict[tuple[PhotoKey, int | None], str | None]
"""This gives the label of a photo, or of one frame of it. None takes an earlier label away."""

_PATH_HEADINGS = ("path", "source", "filepath", "file", "filename", "photo", "image")
_LABEL_HEADINGS = ("reviewedlabel", "label", "class", "category", "species")
_FRAME = re.compile(r"(\d{1,9})(?:[.,]0+)?")  # pandas writes 1.0 in a column that has empty cells.


class _Correction(NamedTuple):
    line: int
    photo: str
    frame: int | None
    label: str
    source: str
    """The gallery gives the path as the job spelt it too, which still holds once the photos have moved."""
    fingerprint: str


def read_corrections(path: str, keys: PhotoKeys, photos: Mapping[PhotoKey, str], note: Callable[[str], None]) -> Labels:
    """Return the file's labels. As for `learn`, relative paths start at its folder, unless more match from here."""
    corrections = list(_read(path))

    def located(cells: list[str], folder: str) -> list[PhotoKey]:
        def key(photo: str) -> PhotoKey:
            return composed(keys.of(photo if photo.startswith(SCHEMES) else os.path.join(folder, photo)))

        # A list from Windows has backslashes.
        return [found if (found := key(cell)) in photos else key(cell.replace("\\", "/")) for cell in cells]

    paths = [each.photo for each in corrections]
    readings = [located(paths, os.path.dirname(path)), located(paths, "")]
    # While its photos are still there, the file is about them, and not about their namesakes on another card.
    if all(each.source for each in corrections) and not any(map(os.path.exists, paths)):
        readings.append(located([each.source for each in corrections], ""))
    best = max(readings, key=lambda reading: sum(key in photos for key in reading))
    found = list(zip(best, corrections, strict=True))
    check_same_photos(path, [(each.line, photos[key], each.fingerprint) for key, each in found if key in photos])
    labelled = [(key, each) for key, each in found if each.label]
    labels: Labels = {}
    lines: dict[tuple[PhotoKey, int | None], int] = {}
    for key, each in labelled:
        first = lines.setdefault((key, each.frame), each.line)
        if (label := labels.setdefault((key, each.frame), each.label)) != each.label:
            raise ConfigError(
                f"{path} labels {each.photo} as {label!r} on line {first} and as {each.label!r} on line {each.line}; "
                "keep one of them"
            )
    if strays := [each for key, each in labelled if key not in photos]:
        example = f"{strays[0].photo!r} on line {strays[0].line}"
        if len(strays) == len(labelled):
            raise ConfigError(
                f"{path} names none of the photos given, but others such as {example}; a relative path starts at "
                "that file's folder, or at the current one"
            )
        note(f"{path} has {count_of(len(strays), 'label')} for photos that were not given, such as {example}.")
    return {(key, each.frame): None for key, each in found} | labels


def _read(path: str) -> Iterator[_Correction]:
    text = read_text(Path(path), "the corrections file")
    delimiter = guess_delimiter(text, lambda rows: _find_header(rows) is not None)
    try:
        rows = list(csv_rows(text, delimiter))
    except csv.Error as error:
        raise ConfigError(f"{path} is not a valid CSV file ({error}); check its quotation marks") from None
    if not (header := _find_header(rows)):
        raise ConfigError(f"{path} has no headings for the photos and their labels; start it with the line path,label")
    headings = list(map(heading_key, header.cells))
    photo_at, label_at = (_column(headings, names) or 0 for names in (_PATH_HEADINGS, _LABEL_HEADINGS))
    optional = [_column(headings, [name]) for name in ("frame", "source", "fingerprint")]
    if headings.count(headings[label_at]) > 1:
        raise ConfigError(f"{path} has several columns called {header.cells[label_at]}; keep one of them")
    width = max(at for at, heading in enumerate(header.cells) if heading) + 1
    for row in rows:
        if row.line <= header.line or row.cells == header.cells:  # Joined files repeat their headings.
            continue
        photo, label = _unguarded(row.cell(photo_at)), _unguarded(row.cell(label_at)).replace("\xa0", " ")
        frame, source, fingerprint = ("" if at is None else row.cell(at) for at in optional)
        source, where = _unguarded(source), f"{path}, line {row.line}"
        if "\0" in photo + source + label:
            raise ConfigError(f"{where}: a cell has a NUL character; save the file as CSV in UTF-8")
        if re.search(r"[\r\n]", label) or ("\n" in photo and not label):
            raise ConfigError(f"{where}: a cell has a line break, or a quotation mark is never closed")
        # In a copy of the results, an empty cell is a row that nobody has looked at, and takes no label back.
        if not label and (not photo or headings[label_at] == "reviewedlabel"):
            continue
        if any(row.cells[width:]):
            raise ConfigError(f"{where}: more cells than the header has; put quotes around a cell with {delimiter!r}")
        if not photo:
            raise ConfigError(f"{where}: the label {label!r} has no path; add it or delete the line")
        if frame and not _FRAME.fullmatch(frame):
            raise ConfigError(f"{where}: the frame {frame!r} is not a whole number")
        yield _Correction(row.line, photo, int(_FRAME.sub(r"\1", frame)) if frame else None, label, source, fingerprint)


def _find_header(rows: Iterable[TableRow]) -> TableRow | None:
    for row in rows:
        headings = set(map(heading_key, row.cells))
        if headings.intersection(_PATH_HEADINGS) and headings.intersection(_LABEL_HEADINGS):
            return row
    return None


def _column(headings: list[str], names: Iterable[str]) -> int | None:
    return next((headings.index(name) for name in names if name in headings), None)


def _unguarded(cell: str) -> str:
    """Take off the apostrophe that keeps a spreadsheet from reading a formula."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell
