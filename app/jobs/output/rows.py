"""A result as a row of each kind of file, and what `--resume` needs to read back from one."""

import codecs
import csv
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

import msgspec

from ...core.text import FORMULA, SURROGATE, csv_cell, valid_text
from ...results import Prediction, Result
from .columns import Columns

EncodeBest = Callable[[str, list[int], list[float]], bytes]
"""A row from its source, and the indices and scores of its best classes."""

_to_json = msgspec.json.Encoder().encode
_EMPTY = msgspec.Raw(b"")
_FIRST_CELL = re.compile(rb'"(?:[^"]|"")*"|[^,]*')
_PLAIN = re.compile(r"\w[\w.:/-]*")


def write_all(file: BinaryIO, data: bytes) -> None:
    """An unbuffered file may take only part of what it is given."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def _ranked(result: Result, columns: Columns) -> list[tuple[tuple[Prediction, ...], int]]:
    """Each list of predictions, with how many the table has room for. `--min-score` may leave fewer."""
    ranked = [(result.predictions, columns.top_k)]
    if heads := result.heads:
        ranked += [(heads[name], room) for name, room in columns.heads]
    return ranked


def _csv_line(cells: list[object]) -> bytes:
    """A JSON array less its brackets: `csv.writer` is too slow for a GPU's 20,000 rows a second."""
    return _to_json(cells)[1:-1] + b"\r\n"


def _text_cell(text: str) -> msgspec.Raw:
    return msgspec.Raw(csv_cell(text).encode())


def _value_cell(value: object) -> object:
    if value is None:
        return _EMPTY
    return msgspec.Raw(b'"%s"' % _to_json(value)) if isinstance(value, list) else value


class Row(msgspec.Struct, gc=False):
    """What is done with a result once it has been written: sorting it, showing it, and resuming."""

    source: str
    frame: int | None = None
    label_1: str | None = None
    score_1: float | None = None
    unknown: bool | None = None
    error: str | None = None

    @classmethod
    def of(cls, result: Result) -> "Row":
        return cls(result.source or "", result.frame, *_best(result.predictions), result.unknown, _error_text(result))


class _Stored(msgspec.Struct, gc=False):
    source: str
    frame: int | None = None
    predictions: list[Prediction] = []
    unknown: bool | None = None
    error: dict[str, str] | None = None


_from_json = msgspec.json.Decoder(_Stored).decode
_from_flat_json = msgspec.json.Decoder(Row).decode


def _best(predictions: Sequence[Prediction]) -> tuple[str | None, float | None]:
    return (predictions[0].label, predictions[0].score) if predictions else (None, None)


def _error_text(result: Result) -> str | None:
    return f"{result.error.code}: {result.error.message}" if result.error else None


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

    def short_cut(self, labels: Sequence[str] | None) -> EncodeBest | None:
        return None

    def _fields(self, result: Result) -> dict[str, object]:
        return result.to_dict()

    @staticmethod
    def split(lines: Iterable[bytes]) -> Iterator[bytes]:
        """The whole rows in a file's lines. A half-written last row is left out."""
        return (line for line in lines if line.endswith(b"\n"))

    def decode(self, row: bytes) -> Row | None:
        """None for a header."""
        source, frame, predictions, unknown, error = msgspec.structs.astuple(_from_json(row))
        return Row(
            source, frame, *_best(predictions), unknown, error and f"{error.get('code')}: {error.get('message')}"
        )

    def with_source(self, row: bytes, source: str) -> bytes:
        return _to_json(msgspec.json.decode(row) | {"source": source}) + b"\n"


class FlatJsonRows(JsonRows):
    """A table's columns as JSON, which is how the rows of a Parquet file wait on disk."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._names = list(columns.types())

    def _fields(self, result: Result) -> dict[str, object]:
        if result.error is not None:
            frame = {} if result.frame is None else {"frame": result.frame}
            return {"source": result.source, **frame, "error": _error_text(result)}
        fields: dict[str, object] = {"source": result.source}
        start = 1
        for predictions, room in _ranked(result, self._columns):
            values = [value for p in predictions for value in (p.label, p.score, p.index)]
            fields.update(zip(self._names[start : start + len(values)], values, strict=True))
            start += 3 * room
        return fields | {name: getattr(result, name) for name in self._columns.fields}

    def decode(self, row: bytes) -> Row | None:
        return _from_flat_json(row)


class CsvRows:
    """CSV for Excel: a byte order mark, CRLF, and text that is always quoted and never a formula."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._names = names = list(columns.types())
        self._places = {name: names.index(name) for name in Row.__struct_fields__ if name in names}
        # An output's name is a user's text.
        self._heading = ",".join(name if _PLAIN.fullmatch(name) else csv_cell(name) for name in names)
        self._label_cell = functools.cache(_text_cell)

    def header(self) -> bytes:
        return f"{self._heading}\r\n".encode("utf-8-sig")

    def is_header(self, line: bytes) -> bool:
        """Whether `line` is the header, with any byte order mark and line end, or is the half-written start of it."""
        return line.decode("utf-8-sig", "replace").rstrip() == self._heading or self.header().startswith(line)

    def encode(self, result: Result) -> bytes:
        cells: list[object] = [_text_cell(result.source or "")]
        if result.error is not None:
            cells += [_EMPTY] * (len(self._names) - len(self._columns.fields) - 2)
        else:
            label_cell = self._label_cell
            for predictions, room in _ranked(result, self._columns):
                for prediction in predictions:
                    cells += label_cell(prediction.label), prediction.score, prediction.index
                if missing := room - len(predictions):
                    cells += [_EMPTY] * 3 * missing
        for name in self._columns.fields:
            cells.append(_value_cell(getattr(result, name)))
        cells.append(_EMPTY if result.error is None else _text_cell(_error_text(result) or ""))
        return _csv_line(cells)

    def short_cut(self, labels: Sequence[str] | None) -> EncodeBest | None:
        """For a table of predictions alone: `encode`'s row with no `Result` between, in half the time."""
        if self._columns.fields or self._columns.heads:
            return None
        label_cell = functools.cache(lambda index: _text_cell(labels[index] if labels else str(index)))
        empty: list[object] = [_EMPTY] * len(self._names)

        def encode_best(source: str, indices: list[int], scores: list[float]) -> bytes:
            cells, end = empty.copy(), 3 * len(indices) + 1
            cells[0] = _text_cell(source)
            cells[1:end:3], cells[2:end:3], cells[3:end:3] = map(label_cell, indices), scores, indices
            return _csv_line(cells)

        return encode_best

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

    def decode(self, row: bytes) -> Row | None:
        if row.startswith((codecs.BOM_UTF8, b"source,")) and self.is_header(row):
            return None
        text = row.decode("utf-8-sig")
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell can hold every logit
        cells = next(csv.reader(io.StringIO(text, newline=""), strict=True))
        if len(cells) != len(self._names):
            raise ValueError("it has other columns")
        found = {name: cell for name, place in self._places.items() if (cell := cells[place])}
        for name in found.keys() & {"source", "label_1"}:
            found[name] = found[name].removeprefix("'") if FORMULA.match(found[name]) else found[name]
        # pandas writes whole numbers as 1.0 in a column that has empty cells, and msgspec reads that.
        return msgspec.convert(found, Row, strict=False)

    def with_source(self, row: bytes, source: str) -> bytes:
        return _FIRST_CELL.sub(lambda _: csv_cell(source).encode(), row, count=1)
