"""Matches the class names that a user wrote to a model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...config.settings_loader import suggest
from ...errors import ConfigError
from ...models.labels.delimited import WHOLE_NUMBER

_WORDNET_ID = re.compile(r"(n[0-9]{8})(?: .*)?")


class Matching(NamedTuple):
    indices: dict[str, int]
    unmatched: dict[str, str]
    """This says why each other name was left out."""


def match_classes(
    names: Collection[str], classes: int, labels: Sequence[str] | None, wordnet_ids: Sequence[str] | None
) -> Matching:
    """A name is a label, one of a label's comma-separated synonyms, an index or a WordNet id."""
    exact: defaultdict[str, set[int]] = defaultdict(set)
    loose: defaultdict[str, set[int]] = defaultdict(set)
    for index, label in enumerate(labels or ()):
        exact[label].add(index)
        for form in (label, *label.split(",")):
            loose[_fold(form)].add(index)
    by_wordnet_id = {wordnet_id: index for index, wordnet_id in enumerate(wordnet_ids or ())}
    numbers = {name: int(digits[1]) for name in names if (digits := WHOLE_NUMBER.fullmatch(name.strip()))}
    # With labels such as 1, 2 and 10, a number could be either. It is a label only if all of them are.
    if all(name in exact for name in numbers):
        numbers = {}
    elif set(numbers.values()) == set(range(1, classes + 1)):
        raise ConfigError(
            f"the classes are numbered 1 to {classes}, but the model's indices are 0 to {classes - 1}; "
            "number them from 0, or give these numbers as the class names with --labels"
        )

    indices, unmatched = dict[str, int](), dict[str, str]()
    for name in names:
        folded = _fold(name)
        found = set(exact.get(name) or (loose.get(folded, set()) if folded and name not in numbers else ()))
        if numbers.get(name, classes) < classes:
            found.add(numbers[name])
        if not found and (wordnet_id := _WORDNET_ID.fullmatch(folded)) and wordnet_id[1] in by_wordnet_id:
            found.add(by_wordnet_id[wordnet_id[1]])

        if len(found) == 1:
            indices[name] = found.pop()
        elif found and labels:
            choices = " and ".join(f"{index} ({labels[index]})" for index in sorted(found))
            remedy = "it is both an index and a label" if name in numbers else "use the index of the one that you mean"
            unmatched[name] = f"matches classes {choices}; {remedy}"
        elif name in numbers:
            unmatched[name] = f"is past the model's last index, {classes - 1}"
        elif labels:
            # Suggestions are slow, and when this many names fail the labels are at fault, not the spelling.
            hint = suggest(folded, loose) if len(unmatched) < 50 else ""
            unmatched[name] = f"matches none of the model's labels{hint}"
        else:
            unmatched[name] = "is not an index, and the model has no labels; give them with --labels"
    return Matching(indices, unmatched)


def split_names(
    names: Collection[str], labels: Sequence[str] | None, wordnet_ids: Sequence[str] | None, at_spaces: bool
) -> dict[str, list[str]]:
    """Split each name that is no class itself, but lists classes with separators between them."""
    known = {_fold(form) for label in labels or () for form in (label, *label.split(","))} | {*(wordnet_ids or ())}

    def split(name: str) -> list[str]:
        is_index = not at_spaces and WHOLE_NUMBER.fullmatch(name)
        if is_index or _fold(name) in known or _WORDNET_ID.fullmatch(_fold(name)):
            return [name]
        for separator in (";", "|", ",", *" " * at_spaces):
            parts = [part.strip(" []'\"") or part for part in name.split(separator) if part.strip()]
            if separator in name and any(_fold(part) in known or part.isdigit() for part in parts):
                return parts
        return [name]

    return {name: split(name) for name in names}


def _fold(name: str) -> str:
    """Remove the differences that file systems and typing bring: case, accent encoding and word separators."""
    return re.sub(r"[\s_/-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
