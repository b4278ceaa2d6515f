"""Writes the file behind `-o`. Rows reach the disk as they come, so the next run can finish one that was stopped."""

import contextlib
import copy
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, Self

from ...core.output_lock import OutputLock
from ...core.safe_writing import explain_os_error, remove_quietly, replacing
from ...core.spec import ModelSpec
from ...errors import ConfigError, require_extra
from ...sources.listing import Listing
from .columns import ANNOTATIONS, FIELD_TYPES, Columns
from .earlier import EarlierRows
from .merging import Annotations, annotation_settings, is_reviewed_anew, merged
from .resume import Move, Record, Run
from .rows import Row
from .set_aside import SetAsideLabels
from .stamps import Stamper
from .stored import StoredOutput
from .writer import Encode, write_all

if TYPE_CHECKING:
    from .parquet import ParquetDraft

logger = logging.getLogger(__name__)

_SPREADSHEET_COLUMNS = 16_384
_WIDER_THAN_FLOAT32 = ("float64", "int32", "uint32", "int64", "uint64")


class OutputFile(contextlib.ExitStack):
    """Call `remaining`, `begin`, `paths`, `write` and `finish` in that order, while holding it as a context manager.

    Nothing on disk changes before `begin`, so a run that cannot load its model leaves an earlier output alone.
    """

    def __init__(
        self, path: str, *, overwrite: bool, resume: bool, retry_failed: bool = False, move: Move | None = None
    ) -> None:
        super().__init__()
        self.path = path
        self._stored = stored = StoredOutput(path, move)
        self.is_table = stored.suffix != ".jsonl"
        self.annotations: Annotations | None = None
        self.keeps_best_guess = False
        self.stamper, self.set_aside, self.earlier = Stamper(), SetAsideLabels(path, stored.stamps), EarlierRows()
        self._overwrite, self._resume, self._retry_failed = overwrite, resume, retry_failed
        self._size = 0
        self._open_files = contextlib.ExitStack()
        self._draft: ParquetDraft | None = None
        if stored.suffix not in (".csv", ".jsonl", ".parquet"):
            raise ConfigError(f"cannot tell which format to write to {path}; end its name in .csv, .jsonl or .parquet")
        if stored.is_parquet:
            require_extra("parquet", "pyarrow", f"writing {path}")
        self._refuse_to_overwrite()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup, self._writing():
            self._lock = cleanup.enter_context(OutputLock(self.path))
            self._lock.hold_name(self._stored.target)
            self._lock.hold_file(self._stored.target)
            self._refuse_to_overwrite()
            self.push(cleanup.pop_all())
        self.push(self._open_files)
        self.push(self.stamper)
        self.callback(self.set_aside.warn)
        return self

    @property
    def record(self) -> Record:
        return self._stored.record

    def remaining(self, listing: Listing) -> Listing:
        """Return the paths that have no row yet, or whose photos have changed."""
        if self._resume and (stored := self._stored).existing():
            with explain_os_error(f"cannot resume {self.path}"):
                stamped = self.stamper.start(listing)
                rows = ((row, source) for _, row, source in stored.lines() if row)
                self.earlier = EarlierRows(rows, stored.stamps, retry_failed=self._retry_failed)
                if self.earlier.count:
                    listing = stored.remaining(stamped, self.earlier)
        with self._writing():
            self._to_do, self._stamped = len(listing), self.stamper.start(listing)
        return listing

    def begin(self, run: Run, spec: ModelSpec) -> Encode:
        """Record the run's settings, or check them against the earlier ones, and return the encoder for `write`."""
        stored = self._stored
        # A table that was begun without the best guess goes on so.
        earlier = self.record.settings if self.earlier.count else {"best_guess": self.keeps_best_guess or None}
        run = run | annotation_settings(self.annotations, earlier) | {"best_guess": earlier.get("best_guess")}
        self._columns = Columns.of(run)
        if self.is_table and (width := len(self._columns.types())) > _SPREADSHEET_COLUMNS:
            logger.warning(
                f"{self.path} gets {width:,} columns, more than a spreadsheet opens; a smaller -k, such as 100, "
                "or a .jsonl file is easier to work with"
            )
        with self._writing():
            if os.path.isfile(stored.target):
                open(stored.target, "r+b").close()  # A read-only file must be refused, and not replaced.
            if self.earlier.count:
                gained = {option: run[option] for option in ANNOTATIONS if run[option]}
                stored.record = self.record._replace(settings=self.record.settings | gained)
                self.record.check(self.path, run, retrying=self._retry_failed)
                self._reopen(run)
            else:
                self._start_afresh(run, spec)
            self._lock.hold_file(stored.rows_path)
            if stored.is_parquet and not stored.is_packed:
                from .parquet import ParquetDraft

                draft = ParquetDraft(stored.rows_path, stored.target, self._columns, stored.vector_files)
                self._draft = self.enter_context(contextlib.closing(draft))
                draft.advance(self._size)
        return stored.format(self._columns).encoder(spec)

    def paths(self) -> Iterator[str]:
        """Yield the paths that `remaining` found. Each path's stamp is stored just before the job reads it."""
        for paths, stamps in self._stamped:
            with self._writing():
                self._stored.stamps.add(stamps)
            yield from paths

    def earlier_rows(self) -> Iterator[Row]:
        """Yield the rows that the paths given have already. Call it between `begin` and the first `write`."""
        return filter(self.earlier.is_claimed, self._stored.rows() if self.earlier.count else ())

    def write(self, rows: bytes) -> None:
        with self._writing():
            for file in self._stored.vector_files.values():
                file.flush()
            try:
                write_all(self._file, rows)
            except OSError:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._size)  # Other programs can then read what there is.
                raise
            self._size += len(rows)
            if self._draft:
                self._draft.advance(self._size)

    def finish(self) -> None:
        with self._writing():
            if not self._stored.is_parquet:
                os.fsync(self._file.fileno())
            elif self._draft:
                self._draft.finish()
                self._open_files.close()
                os.remove(self._stored.rows_path)
                for name, kind in FIELD_TYPES.items():
                    if kind == "floats":
                        remove_quietly(self._stored.beside(f"partial.{name}"))
            self.set_aside.finish()

    def _open_vector_files(self, *, keep: bool) -> list[BinaryIO]:
        return [self._open_files.enter_context(file.open(keep=keep)) for file in self._stored.vector_files.values()]

    def _refuse_to_overwrite(self) -> None:
        if os.path.isdir(self.path):
            raise ConfigError(f"the output {self.path} is a folder; name a file")
        if not (self._overwrite or self._resume) and (existing := self._stored.existing()):
            raise ConfigError(f"{existing} already exists; add --resume to continue it, or --overwrite to replace it")

    def _reopen(self, run: Run) -> None:
        stored, earlier, annotator = self._stored, self.earlier, self.annotations
        self._size = stored.whole_bytes
        self._open_files.enter_context(stored.stamps.open(keep=True))
        stored.stamps.add(earlier.new_stamps())
        annotated = stored.columns().annotations
        if set(annotated) - set(self._columns.annotations):
            raise stored.damaged("columns")
        if annotates := bool(annotator) or annotated != self._columns.annotations:
            self.record.write(stored.record_path)
        packed, changed = stored.is_packed, bool(stored.move or earlier.any_redone or annotates)
        if packed and not (changed or self._to_do):
            return
        opened = self._open_vector_files(keep=not packed)
        if packed and opened:
            self._unpack_vectors(opened)
        if earlier.any_redone and self.record.settings.get("reviewed"):
            dropped = filter(copy.copy(earlier).drop_if_redone, stored.rows())  # Its counts are only to change once.
            unnamed = (row for row in dropped if not is_reviewed_anew(row, run, annotator))
            self.set_aside.save(unnamed, photos_changed=bool(earlier.changed))
        if packed or changed:
            # The file is replaced in one step. If the run is killed afterwards, the dropped rows are still to do.
            with replacing(stored.rows_path) as file:
                kept = ((line, row) for line, row, _ in stored.lines() if not (row and earlier.drop_if_redone(row)))
                file.writelines(
                    merged(kept, stored, run, annotator, self.set_aside) if annotates else (line for line, _ in kept)
                )
                self._size, stored.move = file.tell(), None
            folder = self.record.folder if earlier.unclaimed else os.getcwd()
            self.record._replace(folder=folder, settings=run).write(stored.record_path)
        self._file = self._open_files.enter_context(open(stored.rows_path, "ab", buffering=0))  # noqa: SIM115
        self._file.truncate(self._size)

    def _unpack_vectors(self, opened: list[BinaryIO]) -> None:
        from .parquet import unpack_vectors

        try:
            with open(self.path, "rb") as table:
                unpack_vectors(table, self._stored.vector_files)
        except ValueError:
            raise self._stored.damaged("vectors") from None
        for file in opened:
            os.fsync(file.fileno())

    def _start_afresh(self, run: Run, spec: ModelSpec) -> None:
        stored = self._stored
        # The old rows go first, so that the new record never vouches for them.
        self._file = self._open_files.enter_context(open(stored.rows_path, "wb", buffering=0))  # noqa: SIM115
        if stored.is_parquet and os.path.lexists(stored.target):
            os.remove(stored.target)
        self._open_files.enter_context(stored.stamps.open(keep=False))
        stored.take_record(Record(os.getcwd(), run, stored.is_parquet and spec.output.dtype not in _WIDER_THAN_FLOAT32))
        self.record.write(stored.record_path)
        self._open_vector_files(keep=False)
        self.write(stored.format(self._columns).header())

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return explain_os_error(f"cannot write {self.path}")
