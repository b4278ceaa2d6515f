"""Caches the shaped copies. A model that was seen before costs one small note, and no import of `onnx`."""

import json
import logging
from pathlib import Path
from typing import Any

from ...config.settings import ModelSettings
from ...core.cache import cache_key, cached_folder, is_whole, read_note
from ...core.failures import describe
from ...core.inputs import trial_inputs
from ...core.spec import ModelSpec, TensorSpec
from ..derived.store import check_unchanged

logger = logging.getLogger(__name__)

# Raise this when the copies change, so that older ones are not used.
_VERSION = 3
_GRAPH_FILE = "model.onnx"
_NOTE_FILE = "shaping.json"


def in_one_shape(spec: ModelSpec, settings: ModelSettings, cache_dir: Path) -> ModelSpec:
    """Return the spec of a proved copy of the graph, or `spec` itself where there is no better one.

    The copy takes further inputs as they were bound against `spec`, and pictures of the recipe's size only.
    """

    def fill(draft: Path) -> None:
        from .attempts import write_best_copy

        best = write_best_copy(spec, settings, draft / _GRAPH_FILE)
        check_unchanged(spec, cache_dir)
        (draft / _NOTE_FILE).write_text(json.dumps(best._asdict()))

    folder = _folder(spec, cache_dir)
    outcome = _stored(folder)
    if outcome is None:
        trial_inputs(spec, settings.inputs)  # A wrong value is the user's to hear of, and says nothing of the graph.
        try:
            outcome = _stored(cached_folder(folder, fill))
        except Exception as error:
            # A full disk or a shortage of memory may pass, so this is not remembered.
            logger.info("%s runs as it was saved, since no copy could be made: %s", spec.name, describe(error))
    return _spec_of_copy(spec, folder, outcome["shapes"]) if outcome and outcome["shapes"] else spec


def why_not_shaped(spec: ModelSpec, cache_dir: Path) -> str | None:
    """Return what kept `in_one_shape` from its aim for this original spec, or None if nothing did."""
    outcome = _stored(_folder(spec, cache_dir))
    return outcome["reason"] if outcome else "no copy of it could be made, and the log says why"


def _folder(spec: ModelSpec, cache_dir: Path) -> Path:
    key = cache_key(_VERSION, spec.content_hash, spec.recipe.input_shape, sorted(spec.all_output_names))
    return cache_dir / "shaped" / key


def _stored(folder: Path) -> Any:
    """Return the fields of the `ShapingOutcome`, or None if there has been no attempt."""
    return read_note(folder / _NOTE_FILE) if is_whole(folder) else None


def _spec_of_copy(spec: ModelSpec, folder: Path, shapes: dict[str, list[int | str]]) -> ModelSpec:
    def reshaped(tensor: TensorSpec) -> TensorSpec:
        return tensor.model_copy(update={"shape": tuple(shapes.get(tensor.name, tensor.shape))})

    changes = {
        "path": folder / _GRAPH_FILE,
        "external_files": tuple(path.name for path in folder.glob("*.data")),
        "content_hash": cache_key(spec.content_hash, folder.name, shapes),
        "image_input": reshaped(spec.image_input),
        "further_inputs": tuple(map(reshaped, spec.further_inputs)),
        "output": reshaped(spec.output),
        "further_heads": tuple(
            head.model_copy(update={"output": reshaped(head.output)}) for head in spec.further_heads
        ),
        # The copy either keeps its images apart, or has a fixed batch.
        "one_at_a_time": False,
    }
    return spec.model_copy(update=changes)
