"""The files that a server's models come from, and whether they have changed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..config.settings import Settings
from ..core.spec import ModelSpec

Stamps = dict[Path, object]
"""For each file or folder, something that differs once it has changed."""

_FILE_KEYS = {"model", "labels", "outputs", "recipe", "classes"}
# Not every file of a model's folder: a log beside the model would never settle.
_MODEL_SUFFIXES = {".onnx", ".onnx_data", ".data", ".safetensors", ".bin", ".toml", ".json", ".yaml", ".txt", ".csv"}


def files_of(settings: Settings, specs: Iterable[ModelSpec]) -> list[Path]:
    """Some may not exist, or not yet. Links are left as they are, so that a swapped one is followed afresh."""
    named = [path for model in settings.models for path in _paths(model.model_dump(include=_FILE_KEYS))]
    return [*named, *(spec.path.parent / name for spec in specs for name in spec.external_files)]


def stamp(paths: Iterable[Path]) -> Stamps:
    return {path: _stamp_folder(path) if os.path.isdir(path) else _stamp_file(path) for path in paths}


def _paths(value: object) -> Iterator[Path]:
    if isinstance(value, str | Path):
        yield Path(os.path.expanduser(value))
    elif isinstance(value, dict):
        for part in value.values():
            yield from _paths(part)


def _stamp_folder(folder: Path) -> object:
    try:
        files = [*folder.glob("*"), *folder.glob("onnx/*")]
    except OSError:
        return None
    return {file: _stamp_file(file) for file in files if file.suffix.lower() in _MODEL_SUFFIXES}


def _stamp_file(path: Path) -> object:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
