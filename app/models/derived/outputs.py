"""Makes a graph also give its embedding and its last feature map, which it computes anyway.

It is a plain ONNX file, so every provider runs it.
"""

import json
import logging
from pathlib import Path
from typing import Any

from ...core.cache import cache_key, cached_files, read_note
from ...core.spec import FeatureMap, ModelSpec
from .store import check_unchanged, derived_path

logger = logging.getLogger(__name__)


def with_optional_outputs(spec: ModelSpec, cache_dir: Path) -> ModelSpec:
    """Return the model with an output for its embedding, and one for its feature map if it has such a map."""
    if spec.headless:
        return spec
    path = derived_path(spec, cache_dir, spec.output.name, spec.recipe.size, "embedding and feature map")
    note = path.with_suffix(".json")

    def build() -> dict[Path, bytes]:
        try:
            graph, added = _extend(spec)
        finally:
            check_unchanged(spec, cache_dir)
        return {**({path: graph} if graph else {}), note: json.dumps(added).encode()}

    cached_files(note, build)
    added = read_note(note)
    changes: dict[str, Any] = {"extra_outputs": spec.extra_outputs | added["outputs"]}
    if added["outputs"]["embedding"] == spec.output.name and "embedding" in spec.default_heads:
        logger.info("%s does not end in a linear layer, so its output is its embedding", spec.name)
    if new := tuple(name for name in added["outputs"].values() if name != spec.output.name):
        changes |= {"path": path, "content_hash": cache_key(spec.content_hash, path.name), "optional_outputs": new}
    if added["feature_map"]:
        changes["feature_map"] = FeatureMap(graph=path, **added["feature_map"])
    return spec.model_copy(update=changes)


def _extend(spec: ModelSpec) -> tuple[bytes | None, dict[str, Any]]:
    from .class_activation import add_feature_map
    from .open_graph import OpenGraph

    network, feature_map = OpenGraph(spec), None
    if not network.head() and spec.output.dtype == "float32":
        return None, {"outputs": {"embedding": spec.output.name}, "feature_map": None}
    outputs = {"embedding": network.add_output(*network.embedding())}
    if found := add_feature_map(network):
        outputs["feature_map"], feature_map = found
    return network.finished(), {"outputs": outputs, "feature_map": feature_map}
