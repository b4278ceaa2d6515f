"""The files that a server's models come from: whether they have changed, and whether a new set has all arrived."""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..config.settings import ModelSettings, Settings
from ..core.spec import ModelSpec
from ..errors import ClassifyError


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int


Stamps = dict[Path, dict[Path, Stamp]]
"""Each watched file or folder maps to the files that are there now."""

_FILE_KEYS = {"model", "labels", "outputs", "recipe", "classes"}
_WEIGHT_SUFFIXES = {".onnx", ".onnx_data", ".data", ".safetensors"}
# Other files of a model's folder are not watched, since a log beside the model would never settle.
_MODEL_SUFFIXES = {*_WEIGHT_SUFFIXES, ".bin", ".toml", ".json", ".yaml", ".txt", ".csv"}
_LATE_SECONDS = 300


def named_paths(settings: Settings) -> list[Path]:
    """Return whatever in the settings may be the path of a model's file."""
    return [path for model in settings.models for path in _paths(model.model_dump(include=_FILE_KEYS))]


def files_of(settings: Settings, specs: Iterable[ModelSpec]) -> list[Path]:
    """Return the paths to watch, which need not exist. Links stay links, so that a swapped one is followed afresh."""
    beside = [path for model in settings.models for path in _beside(model)]
    return [*named_paths(settings), *beside, *(path for spec in specs for path in _external(spec))]


def stamp(paths: Iterable[Path]) -> Stamps:
    return {path: dict(_stamp_files(_files_in(path) if os.path.isdir(path) else [path])) for path in paths}


class ModelFiles:
    """This remembers a model's files as they were when it loaded, to tell a whole new set from half a copy.

    Labels and a recipe belong to their weights, which can take any time to arrive. So they never go live alone.
    Weights often are replaced alone, so they only wait a little for the small files, which may also follow late.
    """

    def __init__(self, model: ModelSettings, spec: ModelSpec, stamps: Stamps) -> None:
        self.model = model.model
        self._name, self._path = spec.name, Path(os.path.expanduser(model.model))
        # Converted weights lie in the cache, where nobody copies anything.
        is_in_place = spec.as_found.files[0].is_relative_to(self._path.absolute())
        self._external = _external(spec) if is_in_place else []
        self._own = [self._path, *_beside(model), *self._external]
        self._named = [*_paths(model.model_dump(include={"labels", "outputs", "recipe"}))]
        self._weights, self._descriptions = self._split(stamps)
        # A folder may hold other variants of the weights, which are not in use.
        if in_use := {Path(os.path.abspath(path)) for path in spec.as_found.files} & self._weights.keys():
            self._weights = {path: self._weights[path] for path in in_use}
        self._contents = {path: _content(path, found) for path, found in self._descriptions.items()}
        self._late: set[Path] = set()
        self._late_until = 0.0

    def follow(self, before: "ModelFiles") -> None:
        """Note which descriptions did not come with the new weights, so that they are let in if they follow soon."""
        if self._weights == before._weights:
            self._late, self._late_until = before._late, before._late_until
        else:
            self._late, self._late_until = {*self._descriptions}, time.monotonic() + _LATE_SECONDS
        self._late = self._late - _rewritten(before._descriptions, self._descriptions)

    def has_weights_alone(self, stamps: Stamps) -> bool:
        """Tell whether the weights are new while one of their descriptions is not."""
        weights, descriptions = self._split(stamps)
        stayed = self._descriptions.keys() - _rewritten(self._descriptions, descriptions)
        return bool(stayed and self._weights.keys() & _rewritten(self._weights, weights))

    def check_whole(self, stamps: Stamps) -> None:
        """Raise if the files look like half a copy."""
        if not self._weights:
            return
        weights, descriptions = self._split(stamps)
        stems = {path.with_suffix("") for path in descriptions}
        gone = [path for path in self._descriptions if path.with_suffix("") not in stems]
        if gone := gone if weights else [*self._weights]:
            raise self.half_copied(f"{_names(gone, 'is', 'are')} gone", "put back what is missing")
        new_weights = self._weights.keys() & _rewritten(self._weights, weights)
        late = self._late if time.monotonic() < self._late_until else set()
        new = new_weights | {
            path
            for path in _rewritten(self._descriptions, descriptions) - late
            if (content := self._contents.get(path)) is None or content != _content(path, descriptions[path])
        }
        if new and (old := (self._weights.keys() & weights.keys()) - new_weights):
            sign = f"{_names(new, 'has', 'have')} changed but {_names(old, 'has', 'have')} not"
            raise self.half_copied(sign, "copy or touch the rest too")

    def _split(self, stamps: Stamps) -> tuple[dict[Path, Stamp], dict[Path, Stamp]]:
        own, named = _flatten(stamps, self._own), _flatten(stamps, self._named)
        known = _flatten(stamps, self._external).keys() | {Path(os.path.abspath(self._path))}
        weights = {path: found for path, found in own.items() if path.suffix in _WEIGHT_SUFFIXES or path in known}
        return weights, {path: found for path, found in own.items() if _describes_weights(path)} | named

    def half_copied(self, sign: str, remedy: str) -> ClassifyError:
        advice = f"{remedy}, or send SIGHUP to load the files as they are"
        return ClassifyError("incomplete_model", f"{self._name} may be half copied, since {sign}; {advice}")


def _flatten(stamps: Stamps, paths: Iterable[Path]) -> dict[Path, Stamp]:
    # A change of owner or of mode writes nothing.
    files = (pair for path in paths for pair in stamps.get(path, {}).items())
    return {Path(os.path.abspath(file)): found._replace(changed=0) for file, found in files}


def _content(path: Path, expected: Stamp) -> int | None:
    """Return a hash of a file's bytes, or None if it is no longer the file that was stamped."""
    try:
        # A pipe has no size, and must not be read again.
        content = path.read_bytes() if expected.size else b""
    except OSError:
        return None
    return hash(content) if _flatten(stamp([path]), [path]).get(path) == expected else None


def _rewritten(before: Mapping[Path, Stamp], now: Mapping[Path, Stamp]) -> set[Path]:
    return {path for path, found in now.items() if before.get(path) != found}


def _names(paths: Collection[Path], singular: str, plural: str) -> str:
    return f"{' and '.join(sorted(path.name for path in paths))} {singular if len(paths) == 1 else plural}"


def _beside(model: ModelSettings) -> list[Path]:
    # HTTP processes import this module, but never look at a model's files.
    from ..models.neighbouring_files import description_files

    return description_files(model.model)


def _describes_weights(path: Path) -> bool:
    from ..models.folder import MANIFEST_FILE
    from ..models.repository import DESCRIPTION_FILES

    # A threshold in the manifest is meant to be edited alone.
    return path.name != MANIFEST_FILE and (path.name in DESCRIPTION_FILES or path.match("labels-*.json"))


def _external(spec: ModelSpec) -> list[Path]:
    return list(spec.as_found.files[1:])


def _paths(value: object) -> Iterator[Path]:
    if isinstance(value, str | Path):
        yield Path(os.path.expanduser(value))
    elif isinstance(value, dict):
        for part in value.values():
            yield from _paths(part)


def _files_in(folder: Path) -> list[Path]:
    try:
        return [file for file in (*folder.glob("*"), *folder.glob("onnx/*")) if file.suffix.lower() in _MODEL_SUFFIXES]
    except OSError:
        return []


def _stamp_files(files: Iterable[Path]) -> Iterator[tuple[Path, Stamp]]:
    for file in files:
        try:
            found = file.stat()
        except (OSError, ValueError):
            continue
        yield file, Stamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
