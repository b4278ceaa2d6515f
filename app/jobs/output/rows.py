"""Encodes outcomes as the rows of each kind of file, and reads back from a row what `--resume` needs."""

import codecs
import csv
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from operator import itemgetter
from typing import Any, Protocol

import msgspec

from ...core.spec import HeadSpec, ModelSpec
from ...core.user_text import FORMULA, SURROGATE, csv_cell, valid_text
from ...engine.items import Answer, to_result
from ...errors import ImageError
from ...results import Prediction
from .columns import Columns
from .vectors import VectorFile
from .writer import Encode, Entry

_encoder = msgspec.json.Encoder()
_to_json = _encoder.encode
_EMPTY = msgspec.Raw(b"")
_FIRST_CELL = re.compile(rb'"(?:[^"]|"")*"|[^,]*')
_CELL = re.compile(b"(%s)," % _FIRST_CELL.pattern)
# JSON quotes text of this kind exactly as CSV does.
_SAME_IN_JSON = r"[\w./][ !#-\[\]-~]*"
_ALL_SAME_IN_JSON = re.compile(f"{_SAME_IN_JSON}(?:\n{_SAME_IN_JSON})*", re.ASCII)
# This byte never occurs in UTF-8.
_ROW_END = b"\xff"
_NO_ERROR = msgspec.Raw(_ROW_END)
_PREDICTIONS = itemgetter("predictions")
_PLAIN = re.compile(r"\w[\w.:/-]*")


class _Copied(msgspec.Struct, kw_only=True, gc=False):
    """These fields have one name in an answer, a stored result and a `Row`."""

    unknown: bool | None = None
    reviewed_label: str | None = None
    taken: str | None = None
    width: int | None = None
    time: float | None = None
    end: float | None = None


class Row(_Copied):
    """Sorting, the gallery and resuming need only this much of a result."""

    source: str
    frame: int | None = None
    label_1: str | None = None
    score_1: float | None = None
    error: str | None = None
    low_score: bool = False
    """No score reaches `--min-score`. `label_1` and `score_1` then hold the best guess, if it is known."""
    best_label: str | None = None
    best_score: float | None = None

    @property
    def sure_label(self) -> str | None:
        """Return a person's label, or else the model's best unless that is in doubt."""
        return self.reviewed_label or (None if self.unknown or self.low_score else self.label_1)

    @classmethod
    def of(cls, entry: Entry, spec: ModelSpec) -> "Row":
        source, frame, outcome = entry
        if not isinstance(outcome, Answer):
            return cls(source, frame, error=_error_text(outcome))
        values = outcome.values
        indices, scores = values["predictions"]
        label, score = (_namer(spec)(indices[0]), scores[0]) if indices else (None, None)
        copied: dict[str, Any] = {name: values.get(name) for name in _Copied.__struct_fields__}
        return cls(source, frame, label, score, **copied)


class RowFormat(Protocol):
    def header(self) -> bytes: ...

    def encoder(self, spec: ModelSpec) -> Encode: ...

    def split(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the whole rows in a file's lines, leaving out a half-written last one."""

    def decode(self, row: bytes) -> Row | None:
        """Read a row back, or return None for a header."""

    def with_source(self, row: bytes, source: str) -> bytes: ...

    def with_fields(self, row: bytes, fields: Mapping[str, object], columns: Columns) -> bytes:
        """Return a stored row or header with these fields set, and with these columns where rows have columns."""


class _Stored(_Copied):
    source: str
    frame: int | None = None
    predictions: list[Prediction] = []
    error: dict[str, str] | None = None


_from_json = msgspec.json.Decoder(_Stored).decode
_from_flat_json = msgspec.json.Decoder(Row).decode


def _namer(head: HeadSpec) -> Callable[[int], str]:
    return head.labels.__getitem__ if head.labels else str


def _error_text(error: ImageError) -> str:
    return f"{error.code}: {error.message}"


def _text_cell(text: str) -> msgspec.Raw:
    return msgspec.Raw(csv_cell(text).encode())


def _error_cell(error: ImageError) -> msgspec.Raw:
    return msgspec.Raw(csv_cell(_error_text(error)).encode() + _ROW_END)


def _label_cell(label_of: Callable[[int], str], index: int | None) -> msgspec.Raw:
    return _EMPTY if index is None else _text_cell(label_of(index))


def _optional_cell(value: object) -> object:
    return _EMPTY if value is None else _text_cell(value) if isinstance(value, str) else value


def _vector_cell(vector: Any) -> msgspec.Raw:
    return _EMPTY if vector is _EMPTY else msgspec.Raw(b'"%s"' % _to_json(vector.tolist()))


def _json_lines(rows: Sequence[Mapping[str, object]]) -> bytes:
    try:
        return _encoder.encode_lines(rows)
    except UnicodeEncodeError:
        if len(rows) > 1:
            return b"".join(_json_lines([row]) for row in rows)
        line = json.dumps(rows[0], ensure_ascii=False, separators=(",", ":"))
        return SURROGATE.sub(lambda match: f"\\{valid_text(match[0])}", line).encode() + b"\n"


def _rankings(columns: Columns, spec: ModelSpec) -> list[tuple[int, Callable[[int], str]]]:
    """Return the first column and the labels of each list of predictions, in the order of `_best`."""
    heads = [(spec, columns.top_k), *zip(spec.heads, (room for _, room in columns.heads), strict=False)]
    start, rankings = 1, []
    for head, room in heads:
        rankings.append((start, _namer(head)))
        start += 3 * room
    return rankings


def _best(values: Mapping[str, Any]) -> Sequence[tuple[list[int], list[float]]]:
    """Return an answer's lists of indices and scores. Of several outputs, the first has its columns twice."""
    first = values["predictions"]
    return (first, first, *values["heads"]) if "heads" in values else (first,)


class JsonRows:
    """Each line holds the same JSON result that `--json` and `/predict` give."""

    def header(self) -> bytes:
        return b""

    def encoder(self, spec: ModelSpec) -> Encode:
        return lambda entries: _json_lines(
            [to_result(source, spec, outcome, frame).to_dict() for source, frame, outcome in entries]
        )

    def split(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.endswith(b"\n"))

    def decode(self, row: bytes) -> Row | None:
        stored = _from_json(row)
        predictions, error = stored.predictions, stored.error
        label, score = (predictions[0].label, predictions[0].score) if predictions else (None, None)
        cause = f"{error.get('code')}: {error.get('message')}" if error else None
        copied = {name: getattr(stored, name) for name in _Copied.__struct_fields__}
        return Row(stored.source, stored.frame, label, score, error=cause, **copied)

    def with_source(self, row: bytes, source: str) -> bytes:
        return _to_json(msgspec.json.decode(row) | {"source": source}) + b"\n"

    def with_fields(self, row: bytes, fields: Mapping[str, object], columns: Columns) -> bytes:
        return _to_json(msgspec.json.decode(row) | fields) + b"\n" if fields else row


class JournalRows(JsonRows):
    """The rows of a Parquet file wait on disk as JSON objects, which leave out their empty cells.

    A column in `files` holds the number of its vector there. Any other vector is a list.
    """

    def __init__(self, columns: Columns, files: Mapping[str, VectorFile]) -> None:
        self._columns, self._files = columns, files

    def encoder(self, spec: ModelSpec) -> Encode:
        names, fields = list(self._columns.types()), self._columns.fields
        rankings = [
            (names[start::3], names[start + 1 :: 3], names[start + 2 :: 3], label_of)
            for start, label_of in _rankings(self._columns, spec)
        ]
        scalars = [name for name in fields if name != "frame" and name not in self._columns.vectors]

        def encode(entries: Sequence[Entry]) -> bytes:
            rows: list[dict[str, object]] = []
            answered = []
            for source, frame, outcome in entries:
                row: dict[str, object] = {"source": source} if frame is None else {"source": source, "frame": frame}
                rows.append(row)
                if not isinstance(outcome, Answer):
                    row["error"] = _error_text(outcome)
                    continue
                answered.append((row, outcome.values))
                for ranking, best in zip(rankings, _best(outcome.values)):  # noqa: B905
                    labels, scores, indices, label_of = ranking
                    for label_name, score_name, index_name, index, score in zip(labels, scores, indices, *best):  # noqa: B905
                        row[label_name], row[score_name], row[index_name] = label_of(index), score, index
            for name in self._columns.vectors:
                cells: Sequence[Any] = [values[name] for _, values in answered]
                cells = self._files[name].add(cells) if self._files else [vector.tolist() for vector in cells]
                for (row, _), cell in zip(answered, cells, strict=True):
                    row[name] = cell
            for name in (*scalars, *self._columns.optional):
                for row, values in answered:
                    if name in values:
                        row[name] = values[name]
            return _json_lines(rows)

        return encode

    def while_vectors_last(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Stop at the first row whose vector is missing, as it may be after a power cut."""
        numbers = msgspec.json.Decoder(msgspec.defstruct("Numbers", [(name, int, -1) for name in self._files]))
        for line in self.split(lines):
            if line.strip():
                found = numbers.decode(line)
                if any(getattr(found, name) >= file.count for name, file in self._files.items()):
                    return
            yield line

    def decode(self, row: bytes) -> Row | None:
        return _from_flat_json(row)


class CsvRows:
    """The CSV is for Excel: it has a byte order mark and CRLF, and its text is always quoted and never a formula."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._names = names = list(columns.types())
        self._places = {name: names.index(name) for name in Row.__struct_fields__ if name in names}
        # A column may be named after a model's output, which can hold any text.
        self._heading = ",".join(name if _PLAIN.fullmatch(name) else csv_cell(name) for name in names)

    def header(self) -> bytes:
        return f"{self._heading}\r\n".encode("utf-8-sig")

    def is_header(self, line: bytes) -> bool:
        """Say whether `line` is the header, with any byte order mark and line end, or its half-written start."""
        return line.decode("utf-8-sig", "replace").rstrip() == self._heading or self.header().startswith(line)

    def encoder(self, spec: ModelSpec) -> Encode:
        rankings = [
            (start, functools.cache(functools.partial(_label_cell, label_of)))
            for start, label_of in _rankings(self._columns, spec)
        ]
        vectors = self._columns.vectors
        fields = [(self._names.index(name), name) for name in self._columns.fields if name != "frame"]
        optional = [(self._names.index(name), name) for name in self._columns.optional]
        unranked: dict[str, Any] = {"predictions": ((), ()), "heads": [((), ())] * len(spec.further_heads)}

        def encode(entries: Sequence[Entry]) -> bytes:
            """Fill in a column at a time, which leaves most of the work for each row to native code."""
            if not entries:
                return b""
            sources, frames, outcomes = zip(*entries, strict=True)
            values = [outcome.values if isinstance(outcome, Answer) else unranked for outcome in outcomes]
            columns: list[Iterable[object]] = [[_EMPTY] * len(entries)] * len(self._names)
            are_plain = _ALL_SAME_IN_JSON.fullmatch(paths := "\n".join(sources)) and paths.count("\n") < len(sources)
            columns[0] = sources if are_plain else map(_text_cell, sources)
            if "frame" in self._places:
                columns[self._places["frame"]] = [_EMPTY if frame is None else frame for frame in frames]
            by_head = zip(*map(_best, values), strict=False) if spec.further_heads else [map(_PREDICTIONS, values)]
            for (start, label_cell), ranking in zip(rankings, by_head, strict=False):
                indices, scores = zip(*ranking, strict=True)
                end = start + 3 * max(map(len, indices))
                columns[start:end:3] = [map(label_cell, rank) for rank in zip_longest(*indices)]
                columns[start + 1 : end : 3] = zip_longest(*scores, fillvalue=_EMPTY)
                columns[start + 2 : end : 3] = zip_longest(*indices, fillvalue=_EMPTY)
            for place, name in fields:
                cells = [found.get(name, _EMPTY) for found in values]
                columns[place] = map(_vector_cell, cells) if name in vectors else cells
            for place, name in optional:
                columns[place] = [_optional_cell(found.get(name)) for found in values]
            columns[-1] = [_NO_ERROR if isinstance(each, Answer) else _error_cell(each) for each in outcomes]
            # A line is a JSON array less its brackets, since `csv.writer` is too slow to keep up with a GPU.
            table = _to_json(list(zip(*columns, strict=True)))
            return table[2:-3].replace(_ROW_END + b"],[", b"\r\n") + b"\r\n"

        return encode

    def split(self, lines: Iterable[bytes]) -> Iterator[bytes]:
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
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # One cell can hold every logit.
        cells = next(csv.reader(io.StringIO(text, newline=""), strict=True))
        if len(cells) != len(self._names):
            raise ValueError("it has other columns")
        found = {name: cell for name, place in self._places.items() if (cell := cells[place])}
        for name in found.keys() & {"source", "label_1", "best_label", "reviewed_label"}:
            found[name] = found[name].removeprefix("'") if FORMULA.match(found[name]) else found[name]
        # pandas writes whole numbers as 1.0 in a column that has empty cells, and msgspec reads that.
        return msgspec.convert(found, Row, strict=False)

    def with_source(self, row: bytes, source: str) -> bytes:
        return _FIRST_CELL.sub(lambda _: csv_cell(source).encode(), row, count=1)

    def with_fields(self, row: bytes, fields: Mapping[str, object], columns: Columns) -> bytes:
        if row.startswith((codecs.BOM_UTF8, b"source,")) and self.is_header(row):
            return CsvRows(columns).header()
        cells = dict(zip(self._names, _CELL.findall(row.rstrip(b"\r\n") + b","), strict=True))
        cells |= {name: _to_json(_optional_cell(value)) for name, value in fields.items()}
        return b",".join(cells.get(name, b"") for name in _names_of(columns)) + b"\r\n"


@functools.lru_cache(maxsize=1)
def _names_of(columns: Columns) -> list[str]:
    return list(columns.types())
