"""Saves a person's labels from the rows that `--resume` drops, since nothing else may hold them."""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Iterable

import numpy as np

from ...core.safe_writing import explain_os_error, remove_quietly, replacing
from ...core.user_text import count_of, csv_cell, path_of
from ..fingerprints import fingerprints
from ..photo_keys import PhotoKey, PhotoKeys
from .rows import Row
from .stamping import ABSENT, source_hash
from .stamps import FIELDS, StampFile

logger = logging.getLogger(__name__)


class SetAsideLabels:
    """The labels wait in a corrections file. Those whose photos are the same go into the new rows, and leave it.

    A file's times also change when only its owner or permissions do, so each label is tied to its photo's content.
    The tie is a stamp that has a picture's hash as `source`, and its latest label's as `changed`. No path finds it.
    """

    def __init__(self, output: str, stamps: StampFile) -> None:
        self._output, self._stamps, self._path, self._saved = output, stamps, "", 0
        self._waiting: dict[tuple[PhotoKey, int], Row] = {}
        self.returning: set[tuple[PhotoKey, int]] = set()
        self._photo = PhotoKeys().of
        self._digest_of = functools.lru_cache(maxsize=1)(_digest_of)  # The frames of one file come together.

    def note(self, source: str, frame: int | None, label: str | None) -> None:
        """Record that a person gave this label to the photo as it is now, or took its label back."""
        if picture := self._picture(source, frame):
            with explain_os_error(f"cannot write {self._output}"):
                self._stamps.add(np.array([(picture, _mark(label), ABSENT, 0)], FIELDS))

    def save(self, dropped: Iterable[Row], *, photos_changed: bool) -> None:
        """Call this before the rows go. A photo that has changed may be another one, so its label must wait."""
        self._waiting = {(self._photo(row.source), row.frame or 0): row for row in dropped if row.reviewed_label}
        if not self._waiting:
            return
        names = (f"{self._output}.reviewed-{number}.csv" for number in itertools.count(1))
        self._path = next(itertools.filterfalse(os.path.lexists, names))
        self._write()
        self.returning = set(self._waiting)
        if photos_changed:
            rows = self._waiting.values()
            noted = self._stamps.read(np.array([self._picture(row.source, row.frame) for row in rows], np.uint64))
            holds = noted["changed"] == np.array([_mark(row.reviewed_label) for row in rows])
            self.returning = set(itertools.compress(self._waiting, holds))

    def take(self, source: str, frame: int | None) -> str | None:
        if (photo := (self._photo(source), frame or 0)) not in self.returning:
            return None
        self.returning.remove(photo)
        return self._waiting.pop(photo).reviewed_label

    def finish(self) -> None:
        """Call this once the new rows are on disk."""
        if self._waiting:
            self._write()
        elif self._path:
            remove_quietly(self._path)
            self._saved = 0

    def warn(self) -> None:
        """Call this however the run ends."""
        if self._saved:
            logger.warning(
                f"{count_of(self._saved, 'reviewed label')} moved to {self._path}, since the rows are made again; "
                f"if the photos still show the same, run again with --reviewed {self._path}"
            )

    def _write(self) -> None:
        found = fingerprints(path_of(row.source) for row in self._waiting.values())
        lines = [
            f"{csv_cell('/'.join(photo))},{csv_cell(row.reviewed_label or '')},"
            f"{'' if row.frame is None else row.frame},{found[path_of(row.source)]}\r\n"
            for (photo, _), row in self._waiting.items()
        ]
        with replacing(self._path) as file:
            file.write("".join(["path,label,frame,fingerprint\r\n", *lines]).encode("utf-8-sig"))
        self._saved = len(lines)

    def _picture(self, source: str, frame: int | None) -> int:
        """Return a hash of the file's content and the frame's number, or 0 if the photo is no plain file."""
        return source_hash(f"{digest}\0{frame or 0}") if (digest := self._digest_of(path_of(source))) else 0


def _mark(label: str | None) -> int:
    return source_hash(label or "") >> 1


def _digest_of(path: str) -> str | None:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None
