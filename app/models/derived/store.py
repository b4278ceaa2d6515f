"""Keeps derived graphs beside one copy of their model's weights, which they all share."""

import shutil
from pathlib import Path

from ...core.cache import cache_key, cached_folder, kind_of_entry
from ...core.spec import ModelSpec
from ...errors import ModelError
from ..graph.summary_cache import graph_facts

# Raise this when a derived graph changes, so that older ones are not used.
_VERSION = 2


def derived_path(spec: ModelSpec, cache_dir: Path, *identity: object) -> Path:
    """Return a place for a graph beside the model's weights, since ONNX Runtime reads them from no other folder."""
    folder = spec.path.parent

    def fill(draft: Path) -> None:
        copy_weights(spec, draft)
        check_unchanged(spec, cache_dir)

    if kind_of_entry(spec.path, cache_dir) not in ("models", "mended", "derived"):
        folder = cached_folder(cache_dir / "derived" / cache_key(spec.content_hash), fill)
    return folder / f"{cache_key(_VERSION, spec.content_hash, *identity)}.onnx"


def copy_weights(spec: ModelSpec, folder: Path) -> None:
    for name in spec.external_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(spec.path.parent / name, folder / name)


def check_unchanged(spec: ModelSpec, cache_dir: Path) -> None:
    """Refuse what was read from a file that has been replaced since it was loaded."""
    check_has_hash(spec.path, spec.content_hash, cache_dir)


def check_has_hash(path: Path, content_hash: str, cache_dir: Path) -> None:
    """Refuse an ONNX file whose hash is no longer the one that was read. Files in the cache never change."""
    if not kind_of_entry(path, cache_dir) and graph_facts(path, cache_dir).content_hash != content_hash:
        raise ModelError(f"{path} has changed since it was loaded; start again to use it")
