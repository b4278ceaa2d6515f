"""Chooses the one folder for a video whose rows have several labels."""

import re
from collections import Counter

from ...core.folder_names import UNSURE, safe_name
from ..output.rows import Row

# Not every `no ...` belongs here: `no helmet` is what its user is looking for.
_MEANS_NOTHING = re.compile(
    r"(?i)empty|blank|background|nothing|none|negative|normal|neutral|safe|good|ok"
    r"|no[ _-]?(?:animal|person|people|object|motion|detection|defect|damage|fire|smoke)s?"
)


class ClipLabels:
    """A clip goes by what happens in it, however briefly, and not by what it shows for longest."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._sightings: Counter[str] = Counter()
        self._has_nothing: str | None = None
        self._doubts = 0
        self._has_failed = False

    def add(self, row: Row) -> None:
        weight = 1 if row.end is None and not row.reviewed_label else 2  # Neither is an odd frame.
        if row.error:
            self._has_failed = True
        elif (label := row.sure_label) is None:
            self._doubts += weight
        elif _MEANS_NOTHING.fullmatch(label):
            self._has_nothing = self._has_nothing or label
        else:
            self._sightings[label] += weight

    def folder(self) -> str:
        labels = [label for label, count in self._sightings.items() if count > 1] or list(self._sightings)
        if not labels and self._has_nothing and not (self._has_failed or self._doubts > 1):
            return safe_name(self._has_nothing)
        # Of two labels, either may be the background, so a person must choose.
        return safe_name(labels[0]) if len(labels) == 1 else UNSURE
