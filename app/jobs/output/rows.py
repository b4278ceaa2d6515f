"""A result as a row of each kind of file, and what `--resume` needs to read back from one."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, Protocol

import msgspec

from ...results import Result

_to_json = msgspec.json.Encoder().encode
# Marks are counted in, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*[\t\r\n]|'*\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class RowFormat(Protocol):
    def header(self) -> bytes: ...

    def encode(self, result: Result) -> bytes: ...

    @staticmethod
    def split(lines: Iterable[bytes]) -> Iterator[bytes]:
        """The whole rows in a file's lines, the header included. A half-written last row is left out."""

    @staticmethod
    def decode(row: bytes) -> tuple[str, bool] | None:
        """A row's source and whether it failed, or None for the header. Raises ValueError if it is damaged."""


def write_all(file: BinaryIO, data: bytes) -> None:
    """An unbuffered file may take only part of what it is given."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def valid_text(text: str) -> str:
    r"""`text` with each byte of a file name that is not UTF-8 spelt like `\xe9`, since strict readers refuse it."""
    return text if text.isascii() else _SURROGATE.sub(_spell_surrogate, text)


def _spell_surrogate(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"


def column_names(top_k: int, logits: bool) -> list[str]:
    ranked = [f"{field}_{rank}" for rank in range(1, top_k + 1) for field in ("label", "score", "index")]
    return ["source", *ranked, *(["logits"] if logits else []), "error"]


class _Stored(msgspec.Struct, gc=False):
    source: str
    error: Any = None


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
            return _to_json(_with_valid_text(fields)) + b"\n"

    def _fields(self, result: Result) -> dict[str, Any]:
        return result.to_dict()

    @staticmethod
    def split(lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.endswith(b"\n"))

    @staticmethod
    def decode(row: bytes) -> tuple[str, bool] | None:
        try:
            stored = _from_json(row)
        except msgspec.DecodeError as error:
            raise ValueError(error) from None
        return stored.source, stored.error is not None


class FlatJsonRows(JsonRows):
    """A table's columns as JSON, which is how the rows of a Parquet file wait on disk."""

    def __init__(self, top_k: int) -> None:
        self._columns = column_names(top_k, logits=True)

    def _fields(self, result: Result) -> dict[str, Any]:
        if result.error is not None:
            return {"source": result.source, "error": f"{result.error.code}: {result.error.message}"}
        values: list[Any] = [result.source]
        for prediction in result.predictions:
            values += prediction.label, prediction.score, prediction.index
        if result.logits is not None:
            values.append(result.logits)
        return dict(zip(self._columns, values, strict=False))


def _with_valid_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_valid_text(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_valid_text(part) for part in value]
    return valid_text(value) if isinstance(value, str) else value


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
        columns = line.removeprefix(codecs.BOM_UTF8).rstrip()
        return columns == ",".join(self._columns).encode() or self.header().startswith(line)

    def encode(self, result: Result) -> bytes:
        cells = [_text_cell(result.source or "")]
        if result.error is not None:
            cells += [""] * (len(self._columns) - 2)
            cells.append(_text_cell(f"{result.error.code}: {result.error.message}") + "\r\n")
            return ",".join(cells).encode()
        for prediction in result.predictions:
            if (label := self._label_cells.get(prediction.label)) is None:
                label = self._label_cells[prediction.label] = _text_cell(prediction.label)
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
        text = row.decode().removeprefix("\ufeff")
        if text.startswith("source,label_1,"):
            return None
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell can hold every logit
        try:
            source, _label, _score, _index, *_, error = next(csv.reader(io.StringIO(text, newline=""), strict=True))
        except csv.Error as fault:
            raise ValueError(fault) from None
        return source.removeprefix("'") if _FORMULA.match(source) else source, bool(error)


def _text_cell(text: str) -> str:
    quoted = valid_text(text).replace('"', '""')
    return f'"\'{quoted}"' if _FORMULA.match(text) else f'"{quoted}"'
