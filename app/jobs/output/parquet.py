"""Parquet is unreadable until its footer is written, so its rows wait in a JSON Lines journal until the end."""

import io
from collections.abc import Iterator
from typing import BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from .columns import Columns

_GROUP_BYTES = 4 * 1024 * 1024
# With `-k all --min-score`, short lines stand for rows of thousands of empty cells, which take memory all the same.
_GROUP_CELLS = 16_000_000
_TYPES = {
    "text": pa.string(),
    "float": pa.float64(),
    "int": pa.int64(),
    "bool": pa.bool_(),
    "floats": pa.list_(pa.float64()),
}


def write_parquet(journal: BinaryIO, target: BinaryIO, columns: Columns) -> None:
    schema = _schema(columns)
    most_rows = max(1, _GROUP_CELLS // len(schema))
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
    with pq.ParquetWriter(target, schema, compression="zstd") as writer:
        while lines := journal.readlines(_GROUP_BYTES):
            for start in range(0, len(lines), most_rows):
                group = b"".join(lines[start : start + most_rows])
                reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(group) + 1)
                writer.write_table(pyarrow.json.read_json(io.BytesIO(group), reading, parsing))


def has_columns(table: BinaryIO, columns: Columns) -> bool:
    return bool(pq.read_schema(table).equals(_schema(columns)))


def _schema(columns: Columns) -> pa.Schema:
    return pa.schema((name, _TYPES[kind]) for name, kind in columns.types().items())


def journal_lines(table: BinaryIO) -> Iterator[bytes]:
    """The journal that a finished file was made from."""
    with pq.ParquetFile(table) as file:
        for group in range(file.num_row_groups):
            for batch in file.read_row_group(group, use_threads=False).to_batches(1024):
                for row in batch.to_pylist():
                    yield msgspec.json.encode({name: value for name, value in row.items() if value is not None}) + b"\n"
