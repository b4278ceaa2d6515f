"""Cache entries that appear whole or not at all, however many processes want them at once."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError

logger = logging.getLogger(__name__)


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_identity(path: Path) -> tuple[str, int, int] | None:
    """Changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def cached_folder(folder: Path, build: Callable[[Path], None]) -> Path:
    """`folder`, first filled by `build` if it is missing. One process builds while the others wait."""
    if folder.is_dir():
        return folder
    from filelock import FileLock, Timeout

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_name(f"{folder.name}.lock"))
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            logger.info("waiting for another process, which is making %s", folder)
            held = lock.acquire()
        with held:
            if not folder.is_dir():
                _build_then_rename(folder, build)
    except OSError as error:
        raise _not_writable(folder.parent, error) from error
    return folder


def cached_files(last: Path, build: Callable[[], Mapping[Path, bytes]]) -> None:
    """Write the files that `build` gives, unless the `last` of them is there. One process builds while others wait."""
    if last.is_file():
        return
    from filelock import FileLock

    try:
        with FileLock(last.with_name(f"{last.name}.lock")):
            for path, content in ({} if last.is_file() else build()).items():
                with (draft := path.with_name(f"{path.name}.partial")).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
    except OSError as error:
        raise _not_writable(last.parent, error) from error


def _not_writable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot write to the cache at {folder}: {error.strerror or error}; "
        "set CLASSIFY_CACHE_DIR to a writable folder with room"
    )


def read_note(path: Path) -> Any:
    """What `write_note` stored, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_note(path: Path, value: Any) -> None:
    """Store JSON that can be worked out again, so a read-only cache costs only time."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text(json.dumps(value))
            draft.replace(path)
    except OSError:
        pass


def _build_then_rename(folder: Path, build: Callable[[Path], None]) -> None:
    draft = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
    draft.mkdir()
    try:
        build(draft)
        for file in draft.rglob("*"):
            if file.is_file():
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
