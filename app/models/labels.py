"""Class names, from a label file as people save them."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config_loader import read_text
from ..errors import ConfigError

_WORDNET_ID = re.compile(r"n\d{8}")
_INDEX = re.compile(r"\d{1,9}")
_WORDNET_LINE = re.compile(r"(n\d{8})[\s,;:]+(\S.*)")
_NUMBERED_LINE = re.compile(r"(\d{1,9})(?:\s*[:,;=|]\s*|[.)]?\s+)(\S.*)")
_LINE_BREAK = re.compile(r"\r*\n|\r")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
# Column headings, the likeliest first.
_NAME_HEADINGS = (
    *("displayname", "labelname", "classname", "categoryname", "name", "names", "classnames", "label", "labels"),
    *("class", "classes", "category", "description"),
)
_INDEX_HEADINGS = ("index", "idx", "classindex", "classidx", "labelindex", "classid", "labelid", "id", "")


class Labels(NamedTuple):
    names: tuple[str, ...]
    origin: str
    """Where they come from, for messages."""
    wordnet_ids: tuple[str, ...] | None = None


class _Entry(NamedTuple):
    name: str
    number: int | None = None
    wordnet_id: str | None = None


def read_labels(path: Path) -> Labels:
    return parse_labels(read_text(path, "label file"), f"label file {path}", path.suffix.lower())


def parse_labels(text: str, origin: str, suffix: str = "") -> Labels:
    """One name a line, with or without an index or WordNet id; JSON or a Python literal; or a table."""
    try:
        if _CONTROL.search(text):
            raise ValueError("it is not plain text; save it as UTF-8 text, JSON or CSV")
        value = _structure(text.strip(), suffix)
        return _to_labels(_from_lines(text, suffix) if value is None else _from_value(value), origin)
    except (ValueError, csv.Error) as error:
        raise ConfigError(f"{origin}: {error}") from None


def labels_from_value(value: Any, origin: str) -> Labels:
    """A list of names, or a map between index and name, as a model's config holds them."""
    try:
        return _to_labels(_from_value(value), origin)
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}; correct it, or pass --labels FILE") from None


def check_label_count(labels: Labels, classes: int, model: str) -> None:
    count = len(labels.names)
    if count == classes:
        return
    if classes == 1 and count == 2:
        remedy = "a single output scores one class, so keep only the name of the class that a high score means"
    elif count == classes + 1:
        remedy = f"if the first, {labels.names[0]!r}, is a background class or a heading, remove it"
    elif count == classes - 1:
        remedy = "if the model's class 0 is a background class, add `background` as the first label"
    else:
        remedy = "pass --labels a file with one name for each class, in the model's order"
    raise ConfigError(f"{origin_count(labels)}, but {model} has {classes} output{'s' * (classes != 1)}; {remedy}")


def origin_count(labels: Labels) -> str:
    return f"{labels.origin} has {len(labels.names)} label{'s' * (len(labels.names) != 1)}"


def _structure(text: str, suffix: str) -> Any:
    """The list or map that the text spells out, or None if it is to be read line by line."""
    if suffix != ".json" and not (text.startswith(("[", "{")) and text.endswith(("]", "}"))) and text[:1] != "{":
        return None
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        fault = error
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"it starts like JSON, but is not valid JSON: {fault}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice; give each class its own")
        table[key] = value
    return table


def _from_value(value: Any) -> list[_Entry]:
    if isinstance(value, dict):
        for key in ("id2label", "labels", "names", "classes", "class_names", "label_names"):
            if isinstance(value.get(key), list | dict):
                value = value[key]
                break
    if isinstance(value, list | tuple):
        return [_entry(item) for item in value]
    if not isinstance(value, dict):
        raise ValueError("it holds neither a list of names nor a map from index to name")
    if all(type(number) is int for number in value.values()):
        return [_entry(name)._replace(number=number) for name, number in value.items()]
    if all(_INDEX.fullmatch(str(key).strip()) for key in value):
        return [_entry(item)._replace(number=int(key)) for key, item in value.items()]
    if all(_WORDNET_ID.fullmatch(str(key)) for key in value):
        return [_entry([key, item]) for key, item in value.items()]
    stray = next(key for key in value if not _INDEX.fullmatch(str(key).strip()))
    raise ValueError(f'the key {stray!r:.60} is not a class index; write the map like {{"0": "cat", "1": "dog"}}')


def _entry(item: Any) -> _Entry:
    match item:
        case str():
            return _Entry(item.strip())
        case int() | float() if not isinstance(item, bool):
            return _Entry(str(item))
        case [str(wordnet_id), str(name)] if _WORDNET_ID.fullmatch(wordnet_id):
            return _Entry(name.strip(), wordnet_id=wordnet_id)
    raise ValueError(f"{item!r:.60} is not a class name; write each as text")


def _from_lines(text: str, suffix: str) -> list[_Entry]:
    table = _from_table(text, suffix)
    if table is not None:
        return table
    lines = [line.strip() for line in _LINE_BREAK.split(text.strip())]
    filled = [line for line in lines if line]
    numbered = [match for line in filled if (match := _NUMBERED_LINE.fullmatch(line))]
    # "10 euro" and "20 euro" are names; numbers are indices only where they count from the start.
    if len(numbered) == len(filled) and _are_indices([(int(match[1]), match[0]) for match in numbered]):
        return [_named(_unquoted(match[2]))._replace(number=int(match[1])) for match in numbered]
    if filled and "" in lines:
        line = lines.index("") + 1 + len(_LINE_BREAK.findall(text[: len(text) - len(text.lstrip())]))
        raise ValueError(f"line {line} is blank, which would shift the names after it; remove it or name that class")
    return [_named(_unquoted(line)) for line in filled]


def _are_indices(numbered: list[tuple[int, str]]) -> bool:
    numbers = sorted(number for number, _ in numbered)
    punctuated = all(re.match(r"\d+(\s*[:=|]\s|\s*[:=|,;]\D|\t)", line) for _, line in numbered)
    return punctuated or (len(numbers) > 1 and numbers[0] == 0) or numbers == list(range(1, max(len(numbers), 2) + 1))


def _named(text: str) -> _Entry:
    match = _WORDNET_LINE.fullmatch(text)
    return _Entry(_unquoted(match[2]), wordnet_id=match[1]) if match else _Entry(text)


def _unquoted(text: str) -> str:
    match = re.fullmatch(r"""("|')(.*)\1,?""", text)
    return match[2].replace('""', '"').strip() if match else text


def _from_table(text: str, suffix: str) -> list[_Entry] | None:
    """Rows under a header, or None if the text has none."""
    for delimiter in ",;\t|":
        rows = [
            [cell.strip() for cell in row] for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        ]
        rows = [row for row in rows if any(row)]
        headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in rows[0]] if rows else []
        if any(heading in _NAME_HEADINGS for heading in headings) and (len(headings) > 1):
            return _from_rows(headings, rows[1:])
    return None


def _from_rows(headings: list[str], rows: list[list[str]]) -> list[_Entry]:
    columns = {heading: [row[i] if i < len(row) else "" for row in rows] for i, heading in enumerate(headings)}
    names = next(columns[heading] for heading in _NAME_HEADINGS if heading in columns)
    numbers = next((columns[heading] for heading in _INDEX_HEADINGS if heading in columns), None)
    return [_Entry(name, int(numbers[i]) if numbers else None) for i, name in enumerate(names)]


def _to_labels(entries: Sequence[_Entry], origin: str) -> Labels:
    if not entries:
        raise ValueError("it holds no class names")
    if entries[0].number is not None:
        entries = sorted(entries, key=lambda entry: entry.number or 0)
        for expected, entry in enumerate(entries):
            if entry.number != expected:
                fault = f"no class has the index {expected}"
                if expected and entry.number == expected - 1:
                    fault = f"the index {entry.number} appears twice"
                raise ValueError(f"{fault}; number the classes from 0, as the model's outputs are, with no gaps")
    names = tuple(entry.name for entry in entries)
    for index, name in enumerate(names):
        if not name or re.search(r"[\ud800-\udfff]", name):
            raise ValueError(f"class {index} has {'a name that is not valid Unicode' if name else 'no name'}")
    wordnet_ids = tuple(entry.wordnet_id for entry in entries if entry.wordnet_id)
    return Labels(names, origin, wordnet_ids if len(wordnet_ids) == len(names) else None)
