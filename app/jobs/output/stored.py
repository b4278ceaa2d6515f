"""Finds the files of an output, reads back the rows of an earlier run, and refuses those that cannot be continued."""

import csv
import logging
import os
from collections.abc import Iterable, Iterator

import msgspec

from ...errors import ConfigError
from ...sources.listing import Listing
from .columns import Columns
from .earlier import NEVER, EarlierRows
from .resume import Move, Record
from .rows import CsvRows, JournalRows, JsonRows, Row, RowFormat
from .stamps import StampFile, Stamps
from .vectors import VectorFile

logger = logging.getLogger(__name__)


class StoredOutput:
    """Nothing here changes a file."""

    def __init__(self, path: str, move: Move | None) -> None:
        self.path, self.move = path, move
        self.suffix = os.path.splitext(path)[1].lower()
        self.is_parquet = self.suffix == ".parquet"
        # A link stays a link, and runs that come by either name find the same files beside it.
        is_device = os.path.exists(path) and not os.path.isfile(path)
        self.target = os.path.realpath(path) if os.path.islink(path) and not is_device else path
        # While a Parquet file's journal exists, it holds every row.
        self.rows_path = self.beside("partial.jsonl") if self.is_parquet else self.target
        self.record_path = self.beside("resume.json")
        self.stamps = StampFile(self.beside("resume.stamps"))
        self.whole_bytes = 0
        """`lines` sets this to the length of the rows that are whole."""
        self._first_source = ""

    def take_record(self, record: Record) -> None:
        self.record = record
        names = Columns.of(record.settings).vectors if record.single_precision else ()
        self.vector_files = {name: VectorFile(self.beside(f"partial.{name}")) for name in names}

    @property
    def is_packed(self) -> bool:
        """Say whether the rows are only in a finished Parquet file."""
        return not os.path.lexists(self.rows_path)

    def existing(self) -> str | None:
        return next(filter(os.path.lexists, (self.rows_path, self.target)), None)

    def beside(self, suffix: str) -> str:
        """Return the path of a companion file. It lies beside a link's target, unless a release left it by the link."""
        return next(filter(os.path.lexists, [f"{self.path}.{suffix}"]), f"{self.target}.{suffix}")

    def format(self, columns: Columns) -> RowFormat:
        if self.is_parquet:
            return JournalRows(columns, self.vector_files)
        return JsonRows() if self.suffix == ".jsonl" else CsvRows(columns)

    def remaining(self, stamped: Iterable[tuple[list[str], Stamps]], earlier: EarlierRows) -> Listing:
        """Return the paths that are still to do, unless photos might get a second row."""
        folder = self.record.folder
        # The dates of a job that has been copied elsewhere say nothing about its photos.
        dates = [os.stat(path).st_mtime_ns for path in (self.record_path, self.existing() or self.path)]
        remaining = Listing(earlier.without_rows(stamped, min(dates) if folder == os.getcwd() else NEVER))
        if (unclaimed := earlier.unclaimed) and folder != os.getcwd():
            raise ConfigError(
                f"cannot resume {self.path} from here: {unclaimed:,} of its rows match none of the paths given, so "
                f"images might get a second row; run it from {folder}, as before"
            )
        if earlier.none_claimed:
            remedy = "check --moved-from" if self.move else "if their folder was moved or renamed, add --moved-from OLD"
            raise ConfigError(
                f"cannot resume {self.path}: none of its rows, such as {self._first_source!r}, is for a path given, so "
                f"photos might get a second row; {remedy}. To add other photos, name the earlier ones too"
            )
        if unclaimed:
            logger.warning(f"{self.path} keeps its rows for images that are no longer listed: {unclaimed:,}")
        return remaining

    def rows(self) -> Iterator[Row]:
        return (row for _, row, _ in self.lines() if row)

    def lines(self) -> Iterator[tuple[bytes, Row | None, str]]:
        """Yield each whole row's bytes, its decoded form, and its source before any move."""
        whole = self.whole_bytes = 0
        try:
            if not os.path.getsize(self.existing() or self.path):
                return
            # Without a record it is refused, so someone else's file is never taken for a half-written row.
            if not hasattr(self, "record"):
                self.take_record(Record.read(self.path, self.record_path))
                for file in () if self.is_packed else self.vector_files.values():
                    file.load()
            columns = self.columns()
            rows = self.format(columns)
            for stored in rows.split(self._file_lines(columns)):
                self.whole_bytes += len(stored)
                row = rows.decode(stored) if stored.strip() else None
                source = row.source if row else ""
                self._first_source = self._first_source or source
                if row and self.move and (now := self.move.source_now(row.source, self.record.folder)) != row.source:
                    stored, row.source = rows.with_source(stored, now), now
                yield stored, row, source
                whole += 1
        except (ValueError, csv.Error, msgspec.DecodeError):
            raise ConfigError(
                f"cannot resume {self.path}: row {whole + 1:,} of {self.existing()} is damaged or was changed by "
                "another program; delete that row, or start again with --overwrite"
            ) from None

    def columns(self) -> Columns:
        """Return the table's columns. One that another program has reshaped is refused, as no row would line up.

        The record names new annotations before the table gains them, so after a kill the table may lack some.
        """
        columns = Columns.of(self.record.settings)
        if self.suffix == ".csv":
            with open(self.path, "rb") as file:
                header = file.readline()
            if not CsvRows(columns).is_header(header):
                columns = columns.annotated(header.decode(errors="replace").split(","))
                if not CsvRows(columns).is_header(header):
                    raise self.damaged("columns")
        elif self.is_packed:
            from .parquet import column_names, has_columns

            with open(self.path, "rb") as file:
                columns = columns.annotated(column_names(file))
                if not has_columns(file, columns, self.vector_files):
                    raise self.damaged("columns")
        return columns

    def damaged(self, parts: str) -> ConfigError:
        return ConfigError(
            f"cannot resume {self.path}: its {parts} are damaged or were changed by another program; "
            "put them back as they were, or start again with --overwrite"
        )

    def _file_lines(self, columns: Columns) -> Iterator[bytes]:
        files = self.vector_files
        if self.is_packed:
            from .parquet import journal_lines

            with open(self.path, "rb") as file:
                yield from journal_lines(file, files)
            return
        with open(self.rows_path, "rb") as file:
            yield from JournalRows(columns, files).while_vectors_last(file) if files else file
