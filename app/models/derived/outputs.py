"""A model whose graph also gives its embedding or its class activation map.

It is a plain ONNX file, so every provider runs it, and those who ask for neither run the graph as it was.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...core.spec import ModelSpec
from ...system.cache import cache_key, cached_files, read_note
from .store import check_unchanged, derived_path


def with_outputs_for(spec: ModelSpec, heads: Collection[str], cache_dir: Path) -> ModelSpec:
    """Where the graph has no class activation map, `heat_map` stays out of `extra_outputs`."""
    wanted = [head for head in ("embedding", "heat_map") if head in heads and head not in spec.extra_outputs]
    if spec.headless or not wanted:
        return spec
    path = derived_path(spec, cache_dir, spec.output.name, spec.recipe.size, wanted)
    note = path.with_suffix(".json")

    def build() -> dict[Path, bytes]:
        check_unchanged(spec, cache_dir)
        graph, added = _extend(spec, wanted)
        return {**({path: graph} if graph else {}), note: json.dumps(added).encode()}

    cached_files(note, build)
    added = read_note(note)
    if not added["outputs"]:
        return spec
    changes = {"path": path, "content_hash": cache_key(spec.content_hash, path.name)}
    grid = added["grid"] and tuple(added["grid"])
    return spec.model_copy(
        update={**changes, "extra_outputs": spec.extra_outputs | added["outputs"], "heat_map_grid": grid}
    )


def _extend(spec: ModelSpec, heads: Collection[str]) -> tuple[bytes | None, dict[str, Any]]:
    from .class_activation import add_class_activation
    from .network import Network

    network, outputs, grid = Network(spec), {}, None
    if "embedding" in heads:
        outputs["embedding"] = network.add_output(*network.embedding())
    if "heat_map" in heads and (found := add_class_activation(network, spec)):
        outputs["heat_map"], grid = found
    return network.finished() if outputs else None, {"outputs": outputs, "grid": grid}
