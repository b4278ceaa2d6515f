"""The file behind `-o`: rows reach the disk as they come, and whatever stops a run, the next can finish it."""

import contextlib
import csv
import importlib.util
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Self

import msgspec
from filelock import FileLock, Timeout

from ...core.files import explain_os_error, remove_quietly, replacing
from ...errors import ConfigError, install_command
from ...sources.listing import Listing
from .columns import Columns
from .resume import EarlierRows, Record, Run
from .rows import CsvRows, FlatJsonRows, JsonRows, write_all

logger = logging.getLogger(__name__)

_SPREADSHEET_COLUMNS = 16_384


class OutputFile(contextlib.ExitStack):
    """Call `remaining`, `begin`, `write` and `finish` in that order, while holding it as a context manager.

    Nothing on disk changes before `begin`, so a run that cannot load its model leaves an earlier output alone.
    """

    def __init__(self, path: str, *, overwrite: bool, resume: bool) -> None:
        super().__init__()
        self.path = path
        self._suffix = os.path.splitext(path)[1].lower()
        self._parquet = self._suffix == ".parquet"
        # While a Parquet file's journal exists, it holds every row.
        self._rows_path = f"{path}.partial.jsonl" if self._parquet else path
        self._overwrite = overwrite
        self._resume = resume
        self._size = 0
        self.earlier = EarlierRows([])
        if self._suffix not in (".csv", ".jsonl", ".parquet"):
            raise ConfigError(f"cannot tell which format to write to {path}; end its name in .csv, .jsonl or .parquet")
        if self._parquet and importlib.util.find_spec("pyarrow") is None:
            raise ConfigError(f"writing {path} needs the parquet extra; run {install_command('parquet')}")
        self._refuse_to_overwrite()

    def __enter__(self) -> Self:
        lock = FileLock(f"{self.path}.lock")
        with contextlib.ExitStack() as cleanup, self._writing():
            try:
                cleanup.enter_context(lock.acquire(timeout=0))
            except Timeout:
                # filelock says the same of some folders that take no new file, and this brings out their error.
                tempfile.TemporaryFile(dir=os.path.dirname(self.path) or ".").close()
                raise ConfigError(f"another run is writing {self.path}; wait for it, or name another output") from None
            cleanup.callback(remove_quietly, lock.lock_file)
            self._refuse_to_overwrite()
            self.push(cleanup.pop_all())
        return self

    def remaining(self, listing: Listing) -> Listing:
        """The paths that have no row yet."""
        if not (self._resume and self._existing()):
            return listing
        with explain_os_error(f"cannot resume {self.path}"):
            self.earlier = EarlierRows(self._read_rows())
            if not self.earlier.count:
                return listing
        remaining = Listing(self.earlier.without_rows(listing))
        if (unclaimed := self.earlier.unclaimed) and (folder := self.record.folder) != os.getcwd():
            raise ConfigError(
                f"cannot resume {self.path} from here: {unclaimed:,} of its rows match none of the paths given, so "
                f"images might get a second row; run it from {folder}, as before"
            )
        if unclaimed:
            logger.warning(f"{self.path} keeps its rows for images that are no longer listed: {unclaimed:,}")
        return remaining

    def begin(self, run: Run) -> JsonRows | CsvRows:
        """Check or record `run`, from `describe_run`, and get ready for rows in the format returned."""
        self._columns = Columns.of(run)
        rows: JsonRows | CsvRows = JsonRows()
        if self._suffix != ".jsonl":
            rows = FlatJsonRows(self._columns) if self._parquet else CsvRows(self._columns)
            if (width := len(self._columns.types())) > _SPREADSHEET_COLUMNS:
                logger.warning(
                    f"{self.path} gets {width:,} columns, more than a spreadsheet opens; a smaller -k, such as 100, "
                    "or a .jsonl file is easier to work with"
                )
        with self._writing():
            if self.earlier.count:
                self.record.check(self.path, run)
                self._reopen()
            else:
                self._start_afresh(run, rows.header())
        return rows

    def write(self, rows: bytes) -> None:
        with self._writing():
            try:
                write_all(self._file, rows)
            except OSError:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._size)  # so that other programs can read what there is
                raise
        self._size += len(rows)

    def finish(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
            self._file.close()
            if self._parquet:
                from .parquet import write_parquet

                with open(self._rows_path, "rb") as journal, replacing(self.path) as target:
                    write_parquet(journal, target, self._columns)
                os.remove(self._rows_path)

    def _existing(self) -> str | None:
        return next(filter(os.path.lexists, (self._rows_path, self.path)), None)

    def _refuse_to_overwrite(self) -> None:
        if os.path.isdir(self.path):
            raise ConfigError(f"the output {self.path} is a folder; name a file")
        if not (self._overwrite or self._resume) and (existing := self._existing()):
            raise ConfigError(f"{existing} already exists; add --resume to continue it, or --overwrite to replace it")

    def _stored_lines(self) -> Iterator[bytes]:
        if os.path.lexists(self._rows_path):
            with open(self._rows_path, "rb") as file:
                yield from file
        else:
            from .parquet import journal_lines

            with open(self.path, "rb") as file:
                yield from journal_lines(file)

    def _read_rows(self) -> Iterator[tuple[str, bool]]:
        rows = CsvRows if self._suffix == ".csv" else JsonRows
        whole = 0
        try:
            if os.path.getsize(self._existing() or self.path):
                # Without a record it is refused, so someone else's file is never taken for a half-written row.
                self.record = Record.read(self.path)
                self._check_columns(Columns.of(self.record.settings))
            for row in rows.split(self._stored_lines()):
                if row.strip() and (decoded := rows.decode(row)):
                    yield decoded
                self._size += len(row)
                whole += 1
        except (ValueError, csv.Error, msgspec.DecodeError):
            raise ConfigError(
                f"cannot resume {self.path}: row {whole + 1:,} of {self._existing()} is damaged or was changed by "
                "another program; delete that row, or start again with --overwrite"
            ) from None

    def _check_columns(self, columns: Columns) -> None:
        """New rows would not line up with a table that a spreadsheet or pandas has reshaped."""
        if self._suffix == ".csv":
            with open(self.path, "rb") as file:
                same = CsvRows(columns).is_header(file.readline())
        elif self._parquet and not os.path.lexists(self._rows_path):
            from .parquet import has_columns

            with open(self.path, "rb") as file:
                same = has_columns(file, columns)
        else:
            return
        if not same:
            raise ConfigError(
                f"cannot resume {self.path}: its columns are damaged or were changed by another program; "
                "put them back as they were, or start again with --overwrite"
            )

    def _reopen(self) -> None:
        if not os.path.lexists(self._rows_path):
            with replacing(self._rows_path) as journal:
                journal.writelines(self._stored_lines())
        self._file = self.enter_context(open(self._rows_path, "ab", buffering=0))  # noqa: SIM115
        self._file.truncate(self._size)

    def _start_afresh(self, run: Run, header: bytes) -> None:
        # The old rows go first, so that the new record never vouches for them.
        self._file = self.enter_context(open(self._rows_path, "wb", buffering=0))  # noqa: SIM115
        if self._parquet and os.path.lexists(self.path):
            os.remove(self.path)
        Record(os.getcwd(), run).write(self.path)
        self._size = 0
        self.write(header)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return explain_os_error(f"cannot write {self.path}")
