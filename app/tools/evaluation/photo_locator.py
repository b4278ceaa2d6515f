"""Finds the photos that a label table names."""

import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from ...core.user_text import path_of
from ...errors import ConfigError
from ...sources.names import archive_of
from ...sources.walk import walk

TABLES_FOLDER = "annotations"
"""COCO keeps its tables in this folder, beside the photos' own."""
# Label Studio puts this before the name of each file that is uploaded to it.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class NamesNoPhotos(ConfigError):
    """The file is no label table, or its photos are elsewhere."""

    def __init__(self, table: Path) -> None:
        super().__init__(
            f"{table} names no file that exists; each row needs a photo's path and its label, "
            f"and relative paths start at {os.path.abspath(table.parent)}"
        )


class Locator:
    """A relative path starts at the table's folder.

    Exports often hold bare ids, or the paths of the tool's own server. For such a table, set `by_name`, and a photo is
    found by its file name anywhere below the data set's folder.
    """

    def __init__(self, table: Path) -> None:
        self._table, self._folder = table, os.path.dirname(table)
        self.by_name = False

    def exists(self, cell: str) -> bool:
        if self.by_name:
            return bool(self._named(cell))
        return os.path.isfile(path := self.locate(cell)) or archive_of(path) is not None

    def locate(self, cell: str) -> str:
        if self.by_name and (found := self._named(cell)):
            if len(found) > 1:
                raise ConfigError(
                    f"{self._table} names {cell!r}, which may be {found[0]} or {found[1]}; write each photo's path "
                    "from the table's folder"
                )
            return found[0]
        path = os.path.join(self._folder, cell)
        if "\\x" in cell and os.path.exists(path_of(path)):  # The name is not UTF-8.
            return path_of(path)
        if "\\" in cell and not os.path.exists(path):  # The list was made on Windows.
            path = os.path.join(self._folder, cell.replace("\\", "/"))
        return os.fspath(Path(path))

    def _named(self, cell: str) -> list[str]:
        *folders, name = re.split(r"[/\\]", unquote(cell) if "://" in cell or "?d=" in cell else cell)
        found = self._by_name.get(name, [])
        if not found and "upload" in folders:
            found = self._by_name.get(_UPLOAD_PREFIX.sub("", name), [])
        # Photos of several folders may share a name. The cell's own last folder then chooses, or else the table's name.
        for folder in (*folders[-1:], self._table.stem, self._table.stem.rpartition("_")[2]):
            if len(found) > 1:
                found = [path for path in found if folder in Path(path).parts[:-1]] or found
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        paths, folder = defaultdict(list), self._table.parent
        top = folder.parent if folder.name == TABLES_FOLDER else folder
        for path in map(Path, walk([os.fspath(top)], videos=True)):
            for name in {path.name, path.stem}:
                paths[name].append(os.fspath(path))
        return paths
