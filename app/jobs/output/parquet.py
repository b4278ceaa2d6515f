"""Parquet is unreadable until its footer is written, so its rows wait in a JSON Lines journal until the end."""

import io
from collections.abc import Iterator
from typing import BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from .rows import column_names

_GROUP_BYTES = 4 * 1024 * 1024


def write_parquet(journal: BinaryIO, target: BinaryIO, top_k: int, logits: bool) -> None:
    schema = _schema(top_k, logits)
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
    with pq.ParquetWriter(target, schema, compression="zstd") as writer:
        while group := journal.read(_GROUP_BYTES) + journal.readline():
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(group) + 1)
            writer.write_table(pyarrow.json.read_json(io.BytesIO(group), reading, parsing))


def has_columns(table: BinaryIO, top_k: int, logits: bool) -> bool:
    return bool(pq.read_schema(table).equals(_schema(top_k, logits)))


def _schema(top_k: int, logits: bool) -> pa.Schema:
    types = {"score": pa.float64(), "index": pa.int64(), "logits": pa.list_(pa.float64())}
    return pa.schema((name, types.get(name.partition("_")[0], pa.string())) for name in column_names(top_k, logits))


def journal_lines(table: BinaryIO) -> Iterator[bytes]:
    """The journal that a finished file was made from."""
    with pq.ParquetFile(table) as file:
        for group in range(file.num_row_groups):
            for batch in file.read_row_group(group, use_threads=False).to_batches(1024):
                for row in batch.to_pylist():
                    yield msgspec.json.encode(row) + b"\n"
