"""A result as a row of each kind of file, and what `--resume` needs to read back from one."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import msgspec

from ...core.text import FORMULA, SURROGATE, csv_cell, valid_text
from ...results import Result

_to_json = msgspec.json.Encoder().encode


def write_all(file: BinaryIO, data: bytes) -> None:
    """An unbuffered file may take only part of what it is given."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def column_names(top_k: int, logits: bool) -> list[str]:
    ranked = [f"{field}_{rank}" for rank in range(1, top_k + 1) for field in ("label", "score", "index")]
    return ["source", *ranked, *(["logits"] if logits else []), "error"]


class _Stored(msgspec.Struct, gc=False):
    source: str
    error: object = None


_from_json = msgspec.json.Decoder(_Stored).decode


class JsonRows:
    """The result that every surface gives, one a line."""

    def header(self) -> bytes:
        return b""

    def encode(self, result: Result) -> bytes:
        fields = self._fields(result)
        try:
            return _to_json(fields) + b"\n"
        except UnicodeEncodeError:
            line = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
            return SURROGATE.sub(lambda match: f"\\{valid_text(match[0])}", line).encode() + b"\n"

    def _fields(self, result: Result) -> dict[str, object]:
        return result.to_dict()

    @staticmethod
    def split(lines: Iterable[bytes]) -> Iterator[bytes]:
        """The whole rows in a file's lines. A half-written last row is left out."""
        return (line for line in lines if line.endswith(b"\n"))

    @staticmethod
    def decode(row: bytes) -> tuple[str, bool] | None:
        """A row's source and whether it failed, or None for a header."""
        stored = _from_json(row)
        return stored.source, stored.error is not None


class FlatJsonRows(JsonRows):
    """A table's columns as JSON, which is how the rows of a Parquet file wait on disk."""

    def __init__(self, top_k: int) -> None:
        self._columns = column_names(top_k, logits=True)

    def _fields(self, result: Result) -> dict[str, object]:
        if result.error is not None:
            return {"source": result.source, "error": f"{result.error.code}: {result.error.message}"}
        values: list[object] = [result.source]
        for prediction in result.predictions:
            values += prediction.label, prediction.score, prediction.index
        if result.logits is not None:
            values.append(result.logits)
        return dict(zip(self._columns, values, strict=False))


class CsvRows:
    """CSV for Excel: a byte order mark, CRLF, and text that is always quoted and never a formula.

    Written by hand, since `csv.writer` takes twice as long, and a GPU gives 10,000 rows a second.
    """

    def __init__(self, top_k: int, logits: bool) -> None:
        self._columns = column_names(top_k, logits)
        self._label_cells: dict[str, str] = {}

    def header(self) -> bytes:
        return f"{','.join(self._columns)}\r\n".encode("utf-8-sig")

    def is_header(self, line: bytes) -> bool:
        """Whether `line` is the header, with any byte order mark and line end, or is the half-written start of it."""
        return line.decode("utf-8-sig", "replace").rstrip() == ",".join(self._columns) or self.header().startswith(line)

    def encode(self, result: Result) -> bytes:
        cells = [csv_cell(result.source or "")]
        if result.error is not None:
            cells += [""] * (len(self._columns) - 2)
            cells.append(csv_cell(f"{result.error.code}: {result.error.message}") + "\r\n")
            return ",".join(cells).encode()
        for prediction in result.predictions:
            if (label := self._label_cells.get(prediction.label)) is None:
                label = self._label_cells[prediction.label] = csv_cell(prediction.label)
            cells.append(f"{label},{_to_json(prediction.score).decode()},{prediction.index}")
        if result.logits is not None:
            cells.append(f'"{_to_json(result.logits).decode()}"')
        cells.append("\r\n")
        return ",".join(cells).encode()

    @staticmethod
    def split(lines: Iterable[bytes]) -> Iterator[bytes]:
        # A line ends a row unless it ends inside quotes. `csv.reader` cannot say at which byte that is.
        parts, quotes = [], 0
        for line in lines:
            parts.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(parts)
                parts.clear()

    @staticmethod
    def decode(row: bytes) -> tuple[str, bool] | None:
        text = row.decode("utf-8-sig")
        if text.startswith("source,label_1,"):
            return None
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell can hold every logit
        source, _label, _score, _index, *_, error = next(csv.reader(io.StringIO(text, newline=""), strict=True))
        return source.removeprefix("'") if FORMULA.match(source) else source, bool(error)
