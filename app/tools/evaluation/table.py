"""Reads a CSV of path and label, as people and spreadsheets save it."""

import contextlib
import csv
import difflib
import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from ...core.user_text import FORMULA, TableRow, count_of, csv_rows, guess_delimiter, heading_key, read_text
from ...errors import ConfigError
from ...jobs.fingerprints import check_same_photos
from ...sources.names import has_picture_suffix
from ...sources.video.named_frames import frame_path
from ...sources.video.video_kinds import has_video_suffix
from ...sources.walk import is_picture
from .labelled_photos import LabelledPhotos, split_named
from .photo_locator import Locator, NamesNoPhotos

logger = logging.getLogger(__name__)

_LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "category", "target"),
    *("classid", "classindex", "tags", "choice", "species"),
)
_FROM_LABEL_STUDIO = {"annotationid", "annotator", "createdat", "id", "image", "leadtime", "updatedat"}
_YES, _NO = {"1", "1.0", "true", "yes", "x"}, {"", "0", "0.0", "-1", "false", "no"}
_SPLIT_HEADINGS = ("split", "set", "subset")
_NO_SPLIT = {"", "UNASSIGNED"}
_ROWS_TO_INSPECT = 200


def read_table(path: Path) -> LabelledPhotos:
    """Return each photo's class names, and its split if a column names splits."""
    text = read_text(path, "CSV file")
    locator = Locator(path)

    def evidence(rows: Iterable[TableRow]) -> int:
        return max(_count_files(rows, locator).values(), default=0)

    # The files that exist are firmer evidence than any guess from the text.
    delimiter = guess_delimiter(text, evidence)
    with contextlib.suppress(csv.Error):
        if not evidence(csv_rows(text, delimiter)):
            locator.by_name = True
            delimiter = guess_delimiter(text, evidence)
    try:
        rows = list(csv_rows(text, delimiter))
    except csv.Error as error:
        raise ConfigError(f"{path} is not a valid CSV file ({error}); check its quotation marks") from None
    for row in rows:
        while not row.cells[-1]:  # A spreadsheet pads its rows with empty cells.
            row.cells.pop()
        row.cells[:] = [cell.removeprefix("'") if FORMULA.match(cell) else cell for cell in row.cells]
    if rows and rows[0].cells[:4] == ["path", "label", "source", "frame"]:
        rows = [rows[0], *_without_frames(rows[1:], path)]
    if not (files := _count_files(rows, locator)):
        raise NamesNoPhotos(path)
    [(path_column, _)] = files.most_common(1)

    def names_photo(row: TableRow) -> bool:
        cell = row.cell(path_column)
        return has_picture_suffix(cell) or has_video_suffix(cell) or locator.exists(cell)

    first = next(number for number, row in enumerate(rows) if names_photo(row))
    first = _first_misspelt(rows[:first], rows[first:], path_column)
    headings = [row for row in rows[:first] if row.cell(path_column) and sum(map(bool, row.cells)) > 1]
    header = headings[-1] if headings else None
    body = [row for row in rows[first:] if not header or row.cells != header.cells]
    split_column = _find_splits(header, body, path_column, path)
    labels_of = _find_labels(header, body, {path_column, split_column}, path)

    if header and "fingerprint" in header.cells:  # The gallery saved this table.
        at, used = header.cells.index("fingerprint"), filter(labels_of, body)
        check_same_photos(path, [(row.line, locator.locate(row.cell(path_column)), row.cell(at)) for row in used])

    labelled = LabelledPhotos(from_a_table=True)
    first_spelling: dict[str, str] = {}
    for row in body:
        cell, labels = row.cell(path_column), labels_of(row)
        label = ", ".join(labels)
        if not label and not names_photo(row):
            continue  # This row is a note under the table.
        if header and len(row.cells) > len(header.cells):
            raise ConfigError(
                f"{path}, line {row.line}: more cells than the header has; put quotes around a label "
                f"that contains {delimiter!r}"
            )
        if "\n" in cell + label or "\r" in cell + label:
            raise ConfigError(
                f"{path}, up to line {row.line}: a cell has a line break, or a quotation mark is never closed"
            )
        if not cell:
            raise ConfigError(f"{path}, line {row.line}: the label {label!r} has no path; add it or delete the line")
        photo = locator.locate(cell)
        photo = first_spelling.setdefault(os.path.abspath(photo), photo)
        photo = _labelled_part(photo, row, header, path) if has_video_suffix(photo) else photo
        labelled.photos[photo] = tuple(dict.fromkeys([*labelled.photos.get(photo, ()), *labels]))
        if split_column is not None and (split := split_named(row.cell(split_column))):
            labelled.splits[photo] = split
    return labelled


def _labelled_part(video: str, row: TableRow, header: TableRow | None, path: Path) -> str:
    """Return the frame that a row labels, or the whole video if it names none."""
    cells = {heading_key(heading): row.cell(column) for column, heading in enumerate(header.cells if header else ())}
    if (frame := cells.get("frame", "").removesuffix(".0")).isdecimal() and len(frame) < 10:
        return frame_path(video, int(frame))
    if frame or any(map(cells.get, ("time", "start", "end"))):
        raise ConfigError(
            f"{path}, line {row.line}: it labels a part of a video; give that frame's number in a column `frame`, "
            "or cut the part out as a clip"
        )
    return video


def _without_frames(corrections: list[TableRow], path: Path) -> list[TableRow]:
    """Leave out a gallery's corrections of a TIFF's or an animation's later frames, which do not label their file."""
    photos = [
        row
        for row in corrections
        if not row.cell(3) or has_video_suffix(row.cell(0)) or (row.cell(3) == "0" and is_picture(row.cell(0)))
    ]
    if corrections and not photos:
        raise ConfigError(f"{path} labels only later frames of files with several; save those frames as photos")
    if frames := len(corrections) - len(photos):
        logger.warning("passing over %s in %s, since only whole photos can be read", count_of(frames, "frame"), path)
    return photos


def _first_misspelt(above: list[TableRow], body: list[TableRow], path_column: int) -> int:
    """Return where the photos' rows begin, counting those above `body` that look like one but name no file."""
    folders = {os.path.dirname(row.cell(path_column).replace("\\", "/")) for row in body} - {""}
    values = {(column, cell) for row in body for column, cell in enumerate(row.cells) if column != path_column}
    suffixes = {os.path.splitext(row.cell(path_column))[1].lower() for row in body} - {""}
    below_header = False
    for number, row in enumerate(above):
        if not (photo := row.cell(path_column).replace("\\", "/")) or sum(map(bool, row.cells)) < 2:
            continue
        if row.cells == list(map(str, range(len(row.cells)))) or any(row.cells == other.cells for other in body):
            continue  # These are pandas' column numbers, or a heading that joined files repeat.
        others = [(column, cell) for column, cell in enumerate(row.cells) if column != path_column and cell]
        if any(heading_key(cell) in _LABEL_HEADINGS for _, cell in others):
            below_header = True
            continue
        labelled = all(each in values or (each[1].isdigit() and len(others) == 1) for each in others)
        like_a_photo = difflib.get_close_matches(os.path.splitext(photo)[1].lower(), suffixes)
        if below_header or labelled or like_a_photo or os.path.dirname(photo) in folders:
            return number
    return len(above)


def _count_files(rows: Iterable[TableRow], locator: Locator) -> Counter[int]:
    """Count, for each column, how many different files its first cells name."""
    cells = dict.fromkeys(each for row in itertools.islice(rows, _ROWS_TO_INSPECT) for each in enumerate(row.cells))
    # Row numbers match photos that are named 1.jpg and 2.jpg, so bare ids count only if no cell has a file's name.
    only_whole_names = locator.by_name and any(has_picture_suffix(cell) and locator.exists(cell) for _, cell in cells)
    named = ((column, cell) for column, cell in cells if not only_whole_names or has_picture_suffix(cell))
    return Counter(column for column, cell in named if locator.exists(cell))


def _find_splits(header: TableRow | None, body: list[TableRow], path_column: int, path: Path) -> int | None:
    """Return the column whose cells all name splits."""
    for column in range(max(len(row.cells) for row in body)):
        cells = {row.cell(column) for row in body} - _NO_SPLIT
        heading = heading_key(header.cell(column)) if header else ""
        if column == path_column or heading in _LABEL_HEADINGS or not any(map(split_named, cells)):
            continue
        if not (odd := {cell for cell in cells if not split_named(cell)}):
            return column
        if heading in _SPLIT_HEADINGS:
            row = next(row for row in body if row.cell(column) in odd)
            raise ConfigError(
                f"{path}, line {row.line}: {row.cell(column)!r} is no split; write train, valid or test, or rename the "
                "column to use every photo alike"
            )
    return None


def label_heading(headings: list[str]) -> str | None:
    """Return the heading of the labels, which in Label Studio's exports is whatever the user called the question."""
    own = [each for each in headings if each not in _FROM_LABEL_STUDIO] if "annotationid" in headings else []
    return next((each for each in (*_LABEL_HEADINGS, *own * (len(own) == 1)) if headings.count(each) == 1), None)


def _labels_in(cell: str) -> list[str]:
    """Label Studio writes a photo's several choices as JSON."""
    if cell.startswith('{"choices":'):
        with contextlib.suppress(ValueError, TypeError):
            return list(map(str, json.loads(cell)["choices"]))
    return [cell] if cell else []


def _find_labels(
    header: TableRow | None, body: list[TableRow], taken: set[int | None], path: Path
) -> Callable[[TableRow], list[str]]:
    def in_column(column: int) -> Callable[[TableRow], list[str]]:
        return lambda row: _labels_in(row.cell(column))

    headings = [heading_key(cell) for cell in header.cells] if header else []
    if heading := label_heading([heading for column, heading in enumerate(headings) if column not in taken]):
        return in_column(headings.index(heading))
    filled = {column for row in ([header] if header else body) for column, cell in enumerate(row.cells) if cell}
    others = {column for column in filled if column not in taken}
    if not others:
        raise ConfigError(f"{path} has paths but no labels; write each row as path,label")
    ticks = {row.cell(column).lower() for row in body for column in others}
    if len(others) > 1 and header and ticks <= _YES | _NO:  # Each class has a column of its own.
        return lambda row: [header.cells[column] for column in sorted(others) if row.cell(column).lower() in _YES]
    if len(others) > 1:
        raise ConfigError(
            f"{path} has {len(others)} columns beside the paths; write `label` above the one with the labels, "
            "and put quotes around labels that contain commas, or around a photo's several labels"
        )
    return in_column(others.pop())
