"""Writes the gallery's page, which holds every row and draws only those that are scrolled to."""

import html
import os
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import NamedTuple
from urllib.parse import quote

from ...core.cache import cache_key
from ...core.safe_writing import explain_os_error, replacing
from ...core.user_text import FORMULA, count_of, path_of, script_json, valid_text
from ...errors import ConfigError
from ...sources.objects import Loader
from ..fingerprints import fingerprints
from ..job_options import JobObserver
from ..output.rows import Row
from ..own_files import thumbnail_folder
from ..photo_keys import whole_path
from .thumbnails import write_thumbnails

_MARK = b'<meta name="generator" content="onnx-classify gallery 1">'
_SCRIPTS = ("photos", "corrections", "grid", "viewer", "controls")


def check_destination(path: str, overwrite: bool) -> None:
    """Refuse a path that cannot take the page. An earlier gallery may be replaced, since it can be made again."""
    if not path.lower().endswith((".html", ".htm")):
        raise ConfigError(f"--gallery writes a web page; end {path} in .html")
    with explain_os_error(f"cannot write {path}"):
        tempfile.TemporaryFile(dir=os.path.dirname(path) or ".").close()
        if os.path.lexists(path):
            with open(path, "r+b") as file:
                if not (overwrite or _MARK in file.read(1024)):
                    raise ConfigError(f"{path} exists, and is not a gallery; choose another name, or pass --overwrite")


class _Photo(NamedTuple):
    """The page's script gets these fields for each row."""

    source: str
    path: str
    """This path works from any folder, such as the one to which the browser saves the corrections."""
    key: str
    """A person's label is kept under this key, so it never passes to another photo that takes the same path."""
    fingerprint: str
    label: str | None
    score: float | None
    doubt: str | None
    reviewed: str | None
    error: str | None
    frame: int | None
    moment: str | None
    thumbnail: str | None
    link: str | None
    section: str | None


class Gallery:
    """`labels` are offered while a person types, besides those of the rows."""

    def __init__(
        self, path: str, title: str, loader: Loader, observer: JobObserver, labels: Sequence[str] = ()
    ) -> None:
        self._path, self._title, self._labels = Path(path), title, labels
        self._loader, self._observer = loader, observer
        self._rows: list[Row] = []
        self._sections: list[str | None] = []

    def add(self, row: Row, section: str | None = None) -> None:
        """Add a photo. Those that are given a section stay in the order in which they were added."""
        self._rows.append(row)
        self._sections.append(section)

    def finish(self) -> str:
        thumbnails, assets = thumbnail_folder(self._path), files(__package__)
        page = Path(os.path.abspath(self._path))
        found = fingerprints(path_of(row.source) for row in self._rows)
        prints = [found[path_of(row.source)] for row in self._rows]
        with explain_os_error(f"cannot write {self._path}"):
            with self._observer.progress(len(self._rows), "Making thumbnails") as report:
                names = write_thumbnails(self._rows, prints, self._path.parent / thumbnails, self._loader, report)
            data = {
                "id": cache_key(page),
                "page": page.as_uri(),
                "folders": [quote(os.fsencode(thumbnails)), f"{(page.parent / thumbnails).as_uri()}/"],
                "formula": FORMULA.pattern,
                "labels": list(self._labels),
                "fields": _Photo._fields,
                "photos": [*map(self._photo, self._rows, prints, names, self._sections)],
            }
            script = "\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
            text = Template((assets / "page.html").read_text("utf-8")).substitute(
                mark=_MARK.decode(),
                title=html.escape(valid_text(self._title)),
                style=(assets / "page.css").read_text("utf-8"),
                script=f'"use strict";\n{script}',
                data=script_json(data),
            )
            with replacing(self._path.resolve()) as file:
                file.write(text.encode())
        return f"{self._path} shows {count_of(len(self._rows), 'photo')}; keep {self._path.stem}_files beside it."

    def _photo(self, row: Row, fingerprint: str, thumbnail: str | None, section: str | None) -> _Photo:
        path = path_of(row.source)
        is_low = row.low_score or (row.label_1 is None and row.error is None and section is None)
        return _Photo(
            source=valid_text(row.source),
            path=valid_text(whole_path(path)),
            key=cache_key(whole_path(path), row.frame or 0, fingerprint)[:16],
            fingerprint=fingerprint,
            label=row.label_1,
            score=row.score_1 and round(row.score_1, 7),
            doubt="unknown" if row.unknown else "low" if is_low else None,
            reviewed=row.reviewed_label,
            error=row.error,
            frame=row.frame,
            moment=_moment(row),
            thumbnail=thumbnail,
            link=self._link(path, row),
            section=section,
        )

    def _link(self, path: str, row: Row) -> str | None:
        """Return the original's address from the page, unless a browser would show another frame than the row's."""
        if not os.path.isfile(path) or (row.frame and row.time is None):
            return None
        same_drive = Path(path).absolute().anchor == self._path.absolute().anchor
        relative = same_drive and os.path.relpath(path, self._path.parent).replace(os.sep, "/")
        link = quote(os.fsencode(relative)) if relative else Path(path).absolute().as_uri()
        return link if row.time is None else f"{link}#t={row.time:.3f}"


def _moment(row: Row) -> str | None:
    if row.time is None:
        return f"frame {row.frame}" if row.frame else None
    return (
        " to ".join(str(round(each, 2)).removesuffix(".0") for each in (row.time, row.end) if each is not None) + " s"
    )
