"""Finds each photo's sidecars, and gives them the photo's labels."""

import functools
import os
from collections import Counter, defaultdict

from ...core.output_lock import OutputLock
from ...core.safe_writing import explain_os_error, replacing
from ...core.user_text import count_of, path_of
from ...errors import ConfigError, ImageError
from ...sources.files import read_file
from ...sources.names import has_picture_suffix, has_raw_suffix
from ..job_options import JobCounts, JobObserver
from ..output.rows import Row
from .xmp import BLANK, NotXmp, with_keywords

_WRITTEN, _SAME, _NO_LABEL, _FAILED = "written", "up to date", "without a label", "failed"
_MAX_BYTES = 64 * 1024 * 1024


class Sidecars:
    """A photo's keyword is its reviewed label, or else the model's best. A file with frames gets those of them all."""

    def __init__(self, counts: JobCounts, observer: JobObserver) -> None:
        self._counts, self._observer = counts, observer
        self._names_in = functools.lru_cache(maxsize=64)(_names_by_stem)
        self._done: Counter[str] = Counter()
        self._source: str | None = None
        self._keywords: dict[str, None] = {}

    def add(self, row: Row) -> None:
        if row.error:
            return
        if row.source != self._source:
            self._write_last()
            self._source, self._keywords = row.source, {}
        if label := row.sure_label:
            self._keywords[label] = None

    def finish(self) -> str:
        self._write_last()
        counts = ", ".join(f"{count:,} {done}" for done, count in sorted(self._done.items())) or "none"
        return f"XMP sidecars of {count_of(self._done.total(), 'file')}: {counts}."

    def _write_last(self) -> None:
        if self._source is None:
            return
        photo, keywords = path_of(self._source), list(self._keywords)
        outcomes: set[str] = set()
        try:
            for sidecar in self._sidecars_of(photo):
                outcomes.add(_WRITTEN if _update(sidecar, keywords) else _SAME if keywords else _NO_LABEL)
        except ConfigError as error:
            outcomes = {_FAILED}
            self._counts.failed_sidecars += 1
            self._observer.note(f"error: {error.message}")
        self._done[_WRITTEN if _WRITTEN in outcomes else outcomes.pop()] += 1

    def _sidecars_of(self, photo: str) -> list[str]:
        """Return the photo's sidecars under either naming, or the one to make if it has none."""
        if not os.path.isfile(photo):
            raise ConfigError(f"{photo} gets no sidecar, since it is not a file on disk; unpack or download it first")
        folder, name = os.path.split(photo)
        stem = os.path.splitext(name)[0]
        with explain_os_error(f"cannot look for the sidecar of {photo}"):
            names = self._names_in(folder)
        others = [each for each in names.get(stem.casefold(), []) if each != name and has_picture_suffix(each)]
        # Of a raw file and its JPEG, a.xmp belongs to the raw one. Among equals it is nobody's.
        owns_stem = not others or (has_raw_suffix(name) and not any(map(has_raw_suffix, others)))
        stems = dict.fromkeys([name, stem] if owns_stem else [name])
        found = [each for one in stems for each in names.get(one.casefold(), []) if _is_sidecar(each, one)]
        # Adobe's programs look only for a.xmp, and read it only for a raw file.
        new = f"{stem if owns_stem and has_raw_suffix(name) else name}.xmp"
        return [os.path.join(folder, each) for each in found or [new]]


def _is_sidecar(name: str, stem: str) -> bool:
    return name[:-4] == stem and name[-4:].lower() == ".xmp"


def _names_by_stem(folder: str) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in sorted(os.listdir(folder or ".")):
        names[os.path.splitext(name)[0].casefold()].append(name)
    return names


def _update(sidecar: str, keywords: list[str]) -> bool:
    """Give the sidecar these keywords, and say whether that changed it."""
    if _changed(sidecar, keywords) is None:
        return False
    target = os.path.realpath(sidecar)  # A link stays a link.
    with explain_os_error(f"cannot write {sidecar}"), OutputLock(sidecar) as lock:
        lock.hold_name(target)
        if os.path.exists(target):
            open(target, "r+b").close()  # A read-only file must be refused, and not replaced.
        if (document := _changed(sidecar, keywords)) is not None:
            with replacing(target) as file:
                file.write(document)
    return True


def _changed(sidecar: str, keywords: list[str]) -> bytes | None:
    """Return what the sidecar should hold, or None if it is right as it is."""
    if not os.path.lexists(sidecar):
        return with_keywords(BLANK, keywords) if keywords else None
    try:
        if not os.path.isfile(sidecar):
            raise NotXmp("it is not a file")
        if isinstance(before := read_file(sidecar, _MAX_BYTES), ImageError):
            raise NotXmp("it is too large" if before.code == "too_large" else before.message)
        after = with_keywords(before, keywords)
    except NotXmp as error:
        raise ConfigError(f"{sidecar} is left alone, since {error}; repair it or move it away") from None
    return None if after == before else after
