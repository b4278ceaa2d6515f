"""Parquet is unreadable until its footer is written, so its rows wait in a journal until the end.

A thread makes the Parquet file from the journal while the job runs, almost wholly off the GIL.
"""

import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from queue import SimpleQueue
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from ...core.safe_writing import replacing
from .columns import Columns
from .vectors import FLOAT32, VectorFile

_GROUP_BYTES = 4 * 1024 * 1024
_GROUP_VECTOR_BYTES = 32 * 1024 * 1024
# With `-k all --min-score`, short lines stand for rows of thousands of empty cells, which take memory all the same.
_GROUP_CELLS = 16_000_000
_TYPES = {
    "text": pa.string(),
    "float": pa.float64(),
    "int": pa.int64(),
    "bool": pa.bool_(),
    "floats": pa.list_(pa.float64()),
}
_SINGLES = pa.list_(pa.float32())


class ParquetDraft:
    """A draft converts the journal to Parquet as it grows. Only `finish` replaces the target."""

    def __init__(self, journal: str, target: str, columns: Columns, files: Mapping[str, VectorFile]) -> None:
        self._journal, self._target, self._columns, self._files = journal, target, columns, files
        self._schema = _schema(columns, dict.fromkeys(files, _SINGLES))
        self._parsing = pyarrow.json.ParseOptions(explicit_schema=_schema(columns, dict.fromkeys(files, pa.int64())))
        self._buffers = {name: np.empty(0, FLOAT32) for name in files}
        self._sizes: SimpleQueue[float] = SimpleQueue()
        """The journal has grown to each of these sizes. Infinity says that no more rows will come."""
        self._size, self._abandoned = 0.0, False
        self._pool = ThreadPoolExecutor(1, "classify-parquet")
        self._written = self._pool.submit(self._write)

    def advance(self, size: int) -> None:
        """Say that the journal's first `size` bytes are whole rows, whose vectors have been written."""
        if self._written.done():
            self._written.result()
        self._sizes.put(size)

    def finish(self) -> None:
        self._sizes.put(math.inf)
        self._written.result()

    def close(self) -> None:
        self._abandoned = True
        self._sizes.put(math.inf)
        self._pool.shutdown()

    def _write(self) -> None:
        # Vectors hardly compress and never repeat, so they are stored as they are.
        plain = [name for name in self._schema.names if name not in self._columns.vectors]
        options = {"compression": dict.fromkeys(plain, "zstd"), "use_dictionary": plain, "write_statistics": plain}
        most_rows = max(1, _GROUP_CELLS // len(self._schema))
        with (
            open(self._journal, "rb", buffering=_GROUP_BYTES) as journal,
            replacing(self._target) as draft,
            pa.OSFile(os.fsencode(draft.name), "wb") as sink,  # Writing to a Python file would take the GIL.
            pq.ParquetWriter(sink, self._schema, write_batch_size=65_536, **options) as writer,
        ):
            while lines := self._next_lines(journal):
                row_bytes = sum(file.width * FLOAT32.itemsize for file in self._files.values())
                step = max(1, min(most_rows, _GROUP_VECTOR_BYTES // max(row_bytes, 1)))
                for start in range(0, len(lines), step):
                    writer.write_table(self._table(b"".join(lines[start : start + step])))
                if hasattr(os, "posix_fadvise"):  # This starts the writing to disk, which the end must wait for.
                    os.posix_fadvise(draft.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _next_lines(self, journal: BinaryIO) -> list[bytes]:
        """Wait for enough rows to fill a group, or for the last ones."""
        wanted, start = _GROUP_BYTES // (4 if self._files else 1), journal.tell()
        while self._size <= start + wanted:
            self._size = self._sizes.get()
        if self._abandoned:
            raise CancelledError
        return journal.readlines(wanted)

    def _table(self, lines: bytes) -> pa.Table:
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(lines), reading, self._parsing)
        for name in self._files:
            vectors = self._vectors(name, table[name].combine_chunks())
            table = table.set_column(self._schema.get_field_index(name), name, vectors)
        return table

    def _vectors(self, name: str, numbers: pa.Array) -> pa.Array:
        """Fetch the vectors that have these numbers. A failed image has none."""
        file, (validity, data) = self._files[name], numbers.buffers()
        # Working on the buffers avoids the import of pandas, which pyarrow's conversions would start.
        present = np.ones(len(numbers), np.uint8)
        if numbers.null_count:
            present = np.unpackbits(np.frombuffer(validity, np.uint8), count=len(numbers), bitorder="little")
        offsets = np.zeros(len(numbers) + 1, np.int32)
        offsets[1:] = np.cumsum(present) * file.width
        if (size := int(offsets[-1])) > len(self._buffers[name]):
            self._buffers[name] = np.empty(size, FLOAT32)
        values = self._buffers[name][:size]
        if size:
            file.read(np.frombuffer(data, np.int64, len(numbers))[present == 1], values.reshape(-1, file.width))
        flat = pa.Array.from_buffers(pa.float32(), size, [None, pa.py_buffer(values)])
        return pa.Array.from_buffers(_SINGLES, len(numbers), [validity, pa.py_buffer(offsets)], children=[flat])


def column_names(table: BinaryIO) -> list[str]:
    return list(pq.read_schema(table).names)


def has_columns(table: BinaryIO, columns: Columns, files: Mapping[str, VectorFile]) -> bool:
    return bool(pq.read_schema(table).equals(_schema(columns, dict.fromkeys(files, _SINGLES))))


def _schema(columns: Columns, types: Mapping[str, pa.DataType]) -> pa.Schema:
    return pa.schema((name, types.get(name, _TYPES[kind])) for name, kind in columns.types().items())


def journal_lines(table: BinaryIO, files: Mapping[str, VectorFile]) -> Iterator[bytes]:
    """Yield the journal that a finished file was made from, numbering its vectors as `unpack_vectors` does."""
    with pq.ParquetFile(table) as file:
        names, number = [name for name in file.schema_arrow.names if name not in files], 0
        for group in range(file.num_row_groups):
            for batch in file.read_row_group(group, names, use_threads=False).to_batches(1024):
                for row in batch.to_pylist():
                    cells = {name: value for name, value in row.items() if value is not None}
                    if files and not cells.get("error"):
                        cells |= dict.fromkeys(files, number)
                        number += 1
                    yield msgspec.json.encode(cells) + b"\n"


def unpack_vectors(table: BinaryIO, files: Mapping[str, VectorFile]) -> None:
    """Copy the vectors of a finished file into `files`, which are open and empty."""
    with pq.ParquetFile(table) as file:
        for batch in file.iter_batches(1024, columns=[*files, "error"], use_threads=False):
            errors = batch["error"].to_pylist()
            for name, vector_file in files.items():
                values = batch[name].values.to_numpy(zero_copy_only=False)
                offsets = batch[name].offsets.to_pylist()
                vector_file.add([values[offsets[at] : offsets[at + 1]] for at, error in enumerate(errors) if not error])
                vector_file.flush()
