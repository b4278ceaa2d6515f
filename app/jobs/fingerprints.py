"""Ties a row of a corrections file to its photo's content, since another photo may later take the same path."""

import contextlib
import hashlib
import io
import logging
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from ..config.settings import Limits
from ..core.user_text import count_of
from ..errors import ConfigError
from ..sources.names import archive_of
from ..sources.object_store import SCHEMES, version_of
from ..sources.reader import Reader

logger = logging.getLogger(__name__)

# The prefix is the format's version, and keeps a spreadsheet from reading the digits as a number.
_PREFIX = "v1-"
_MISSING = f"{_PREFIX}missing"
_SAMPLE_BYTES = 16 * 1024
_REQUESTS = 16


def fingerprints(paths: Iterable[str]) -> dict[str, str]:
    """Return each photo's fingerprint. That of a missing photo matches no file that takes its path later."""
    distinct = dict.fromkeys(paths)
    urls = [path for path in distinct if path.startswith(SCHEMES)]
    with ThreadPoolExecutor(_REQUESTS) as pool, contextlib.closing(Reader(Limits().max_bytes)) as reader:
        # An object in a store goes by its version, which saves a download.
        versions = zip(urls, pool.map(version_of, urls), strict=True)
        stored = {url: _spelt(b"%d %d" % version) if version else _MISSING for url, version in versions}
        return {path: stored.get(path) or _of_file(path, reader) for path in distinct}


def check_same_photos(table: str | os.PathLike[str], rows: Sequence[tuple[int, str, str]]) -> None:
    """Refuse the rows that were written for other photos. Each is a line's number, a path and a fingerprint."""
    rows = [row for row in rows if row[2].startswith(_PREFIX)]
    now = fingerprints(path for _, path, _ in rows)
    if changed := [(line, path) for line, path, then in rows if now[path] not in (then, _MISSING)]:
        for line, path in changed:
            logger.warning("%s, line %d: %s is not the file that was labelled", table, line, path)
        raise ConfigError(
            f"{table} has {count_of(len(changed), 'row')} for a file that has since been replaced or edited, such as "
            f"{changed[0][1]} on line {changed[0][0]}; delete each such row, or empty its fingerprint if the file "
            "still shows the same"
        )


def _of_file(path: str, reader: Reader) -> str:
    archive = None if os.path.isfile(path) else archive_of(path)
    if archive:
        if isinstance(member := reader.read(path), bytes):
            return _sampled(io.BytesIO(member))
        if member.code != "too_large":  # Only a member that is too large to read goes by its archive.
            return _MISSING
    if path != "-" and os.path.isfile(archive or path):
        with contextlib.suppress(OSError), open(archive or path, "rb") as file:
            return _sampled(file)
    return _MISSING


def _sampled(file: BinaryIO) -> str:
    """Read only the start, the middle and the end, so that making a gallery again does not read every photo."""
    size = file.seek(0, os.SEEK_END)
    samples = b"%d" % size
    for start in (0, (size - _SAMPLE_BYTES) // 2, size - _SAMPLE_BYTES):
        file.seek(max(start, 0))
        samples += file.read(_SAMPLE_BYTES)
    return _spelt(samples)


def _spelt(content: bytes) -> str:
    return _PREFIX + hashlib.sha256(content).hexdigest()[:16]
