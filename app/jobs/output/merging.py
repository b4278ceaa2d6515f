"""Merges this run's annotations, such as a person's labels, into the rows of an earlier run."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from .columns import ANNOTATIONS, Columns
from .resume import Run
from .rows import Row
from .set_aside import SetAsideLabels
from .stored import StoredOutput

logger = logging.getLogger(__name__)


class Annotations(Protocol):
    """Annotations are the fields that need no model, and so can be set in the rows of an earlier run too."""

    run: dict[str, object]
    """This says which of the options in `ANNOTATIONS` are on. A sorted folder is given by its real path."""

    def recall(self, row: Row) -> None: ...

    def names(self, source: str, frame: int | None, besides: str | None) -> bool: ...

    def is_unsorted(self, source: str) -> bool: ...

    def fields(self, source: str, frame: int | None, earlier: Row | None = None) -> dict[str, Any]: ...


def annotation_settings(annotator: Annotations | None, earlier: Mapping[str, object]) -> Run:
    """Return the options in `ANNOTATIONS`. `reviewed` names a sorted folder for as long as it is the only review."""
    settings = dict.fromkeys(ANNOTATIONS) | (annotator.run if annotator else {})
    reviews = {settings["reviewed"], earlier.get("reviewed")} - {None}
    return settings | {"reviewed": True if len(reviews) > 1 else next(iter(reviews), None)}


def is_reviewed_anew(row: Row, run: Run, annotator: Annotations | None) -> bool:
    """Say whether this run's review replaces the label of a row that is made again, as it would in `merged`."""
    if not annotator:
        return False
    upholds = isinstance(annotator.run.get("reviewed"), str) and not isinstance(run["reviewed"], str)
    return annotator.names(
        row.source, row.frame, row.label_1 if upholds and row.reviewed_label != row.label_1 else None
    )


def merged(
    lines: Iterable[tuple[bytes, Row | None]],
    stored: StoredOutput,
    run: Run,
    annotator: Annotations | None,
    set_aside: SetAsideLabels,
) -> Iterator[bytes]:
    """Yield the stored lines with the columns of `run`, and with the annotator's fields."""
    format, columns, upheld = stored.format(stored.columns()), Columns.of(run), 0
    if annotator and annotator.run["burst"]:
        for each in stored.rows():
            annotator.recall(each)
    from_folder = annotator and isinstance(annotator.run.get("reviewed"), str)
    is_only_review = isinstance(run["reviewed"], str)
    for line, row in lines:
        fields = {}
        if annotator and row and not row.error:
            before = row.reviewed_label
            # While all labels come from one sorted folder, a label that has been taken back there goes here too.
            if from_folder and is_only_review and annotator.is_unsorted(row.source):
                row.reviewed_label = None
            fields = annotator.fields(row.source, row.frame, row)
            # A photo that still lies where the model put it must not undo a correction that was made elsewhere.
            if from_folder and not is_only_review and fields["reviewed_label"] == row.label_1 is not None:
                upheld += row.reviewed_label not in (None, row.label_1)
                fields["reviewed_label"] = row.reviewed_label or row.label_1
            if (label := fields.get("reviewed_label", before)) != before:
                set_aside.note(row.source, row.frame, label)
        yield format.with_fields(line, fields, columns) if line.strip() else line
    if upheld:
        logger.warning(
            f"{stored.path} keeps its earlier corrections of photos that lie under the model's label: {upheld:,}; "
            "to change one, name its photo in a CSV file"
        )
