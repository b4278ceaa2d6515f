"""Cache entries that appear whole or not at all, however many processes want them at once."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError

logger = logging.getLogger(__name__)

_CONTENTS = ".contents.json"
_PIECE_BYTES = 1 << 20


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def kind_of_entry(path: Path, cache_dir: Path) -> str | None:
    """Return the kind of cache entry that holds a file, or None. Users may keep their own models in `cache_dir` too."""
    match path.relative_to(cache_dir).parts if path.is_relative_to(cache_dir) else ():
        case (kind, key, _, *_) if re.fullmatch("[0-9a-f]{24}", key):
            return kind
    return None


def file_identity(path: Path) -> tuple[str, int, int] | None:
    """Return a value that changes when the file does, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def cached_folder(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return `folder`, first filled by `build` if it is missing or damaged. One process builds while others wait."""
    if not is_whole(folder):
        with _locked(folder):
            if not is_whole(folder):
                _build_then_rename(folder, build)
    return folder


def cached_files(last: Path, build: Callable[[], Mapping[Path, bytes]]) -> None:
    """Write the files that `build` gives, unless all are there and whole. They lie beside `last`, which is one of them.

    One process builds while the others wait.
    """
    contents = last.with_name(f"{last.name}{_CONTENTS}")
    if _has_contents(contents):
        return
    with _locked(last):
        if not _has_contents(contents):
            files = build()
            for path, content in files.items():
                (draft := path.with_name(f"{path.name}.partial")).write_bytes(content)
                draft.replace(path)
            _list_contents(contents, files)


@contextlib.contextmanager
def _locked(entry: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_name(f"{entry.name}.lock"))
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            logger.info("waiting for another process, which is making %s", entry)
            held = lock.acquire()
        with held:
            yield
    except OSError as error:
        raise ConfigError(
            f"cannot write to the cache at {entry.parent}: {error.strerror or error}; "
            "set CLASSIFY_CACHE_DIR to a writable folder with room"
        ) from error


def is_whole(folder: Path) -> bool:
    """Tell whether a folder of `cached_folder` still holds every file as it was built."""
    return _has_contents(folder / _CONTENTS)


def _list_contents(contents: Path, files: Iterable[Path]) -> None:
    listed = {}
    for file in files:
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())
        status = file.stat()
        listed[file.relative_to(contents.parent).as_posix()] = status.st_size, int(status.st_mtime), _checksum(file)
    contents.write_text(json.dumps(listed))


def _has_contents(contents: Path) -> bool:
    try:
        return all(_is_as_listed(contents.parent / name, *listed) for name, listed in read_note(contents).items())
    except (OSError, AttributeError, TypeError):
        return False


def _is_as_listed(file: Path, size: int, modified: int, checksum: int) -> bool:
    status = file.stat()
    # Reading weights would slow every start. Whole seconds are compared, since an image's layers keep no more.
    untouched = size > _PIECE_BYTES and int(status.st_mtime) == modified
    return status.st_size == size and (untouched or _checksum(file) == checksum)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as handle:
        while piece := handle.read(_PIECE_BYTES):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def read_note(path: Path) -> Any:
    """Return what `write_note` stored, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_note(path: Path, value: Any) -> None:
    """Store JSON that can be worked out again, so a read-only cache costs only time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text(json.dumps(value))
            draft.replace(path)


def _build_then_rename(folder: Path, build: Callable[[Path], None]) -> None:
    draft = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)  # A process that was killed may have left it.
    draft.mkdir()
    try:
        build(draft)
        _list_contents(draft / _CONTENTS, [file for file in draft.rglob("*") if file.is_file()])
        if folder.is_dir():
            shutil.rmtree(folder)
        folder.unlink(missing_ok=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
