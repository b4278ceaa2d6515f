"""Caches a copy of a graph without those habits of its exporter that keep it from running as others do."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..config.settings_loader import Table
from ..core.cache import cache_key, cached_folder
from ..core.spec import TensorSpec
from ..errors import ConfigError
from .derived.store import check_has_hash
from .folder import MODEL_FILE
from .found_model import FoundModel
from .graph.summary_cache import graph_facts
from .recipes import size_in
from .signature import image_inputs, is_for_text

logger = logging.getLogger(__name__)

_MENDING_VERSION = 3
_LEAST_SIDE = 8
_MNIST_PIXELS = 28 * 28
# Each type that we cannot feed is replaced by one that we can.
_FED_AS = {"int8": "uint8", "int16": "uint8", "int32": "uint8", "int64": "uint8", "bfloat16": "float32"}

Shape = tuple[int | str | None, ...]


class NewInput(NamedTuple):
    """This image input has four axes and a usual type, and goes in front of the graph's own."""

    old: TensorSpec
    shape: Shape
    dtype: str


def mended(source: FoundModel, recipe: Table, model: str, cache_dir: Path) -> FoundModel:
    """Return the model, mended if it needs to be. `recipe` has what the user said of the image's size and layout."""
    facts = source.facts
    new_input = _new_input(source, recipe, model)
    # NumPy has no bfloat16. Beside an output that can be read, such a one is left alone, lest it become a rival.
    widen = {tensor.dtype for tensor in facts.outputs if "float" in tensor.dtype} == {"bfloat16"}
    if not (new_input or widen or facts.wrapped or facts.in_training_mode or facts.has_leftover_inputs):
        return source

    def write(folder: Path) -> None:
        from .graph.rewriting import rewrite

        rewrite(source.path, folder / MODEL_FILE, new_input, widen_outputs=widen)
        # The copy is kept under the hash that was read before, and must not hold other weights.
        check_has_hash(source.path, facts.content_hash, cache_dir)

    path = cached_folder(cache_dir / "mended" / cache_key(_MENDING_VERSION, facts.content_hash, new_input), write)
    if facts.in_training_mode:
        logger.info(
            "%s was exported in training mode, in which answers depend on chance or on the other photos; it runs here "
            "with its stored statistics and no dropout, as after model.eval()",
            model,
        )
    return replace(source, path=path / MODEL_FILE, facts=graph_facts(path / MODEL_FILE, cache_dir))


def _new_input(source: FoundModel, recipe: Table, model: str) -> NewInput | None:
    if is_for_text(source.facts):
        return None
    if images := image_inputs(source.facts):
        odd = len(images) == 1 and images[0].dtype in _FED_AS
        return NewInput(images[0], images[0].shape, _FED_AS[images[0].dtype]) if odd else None
    shapes = {tensor: _as_image(tensor, recipe or source.recipe() or {}, model) for tensor in source.facts.inputs}
    match [(tensor, shape) for tensor, shape in shapes.items() if shape]:
        case [(tensor, shape)]:
            return NewInput(tensor, shape, _FED_AS.get(tensor.dtype, tensor.dtype))
    return None


def _as_image(tensor: TensorSpec, recipe: Table, model: str) -> Shape | None:
    def are_sides(*sizes: int | str | None) -> bool:
        return all(not isinstance(size, int) or size >= _LEAST_SIDE for size in sizes)

    match tensor.shape:
        case (3, height, width) if are_sides(height, width):
            return 1, 3, height, width
        case (height, width, 1 | 3 as channels) if are_sides(height, width):
            return 1, height, width, channels
        case (batch, int(height), int(width)) if are_sides(height, width):
            return batch, 1, height, width
        # Without a size, free axes could as well be a sequence and its features.
        case (batch, rows, columns) if are_sides(rows, columns) and "size" in recipe:
            logger.info(
                "%s takes %r, %s, which is read as grey pictures: batch, height, width", model, tensor.name, tensor
            )
            return batch, 1, rows, columns
        case (int(height), int(width)) if are_sides(height, width) and height == width:
            return 1, 1, height, width
        case (batch, int(values)) | (batch, 1, int(values)):
            return _from_flat(tensor, batch, values, recipe, model)
        case (int(values),):
            return _from_flat(tensor, 1, values, recipe, model)
    return None


def _from_flat(tensor: TensorSpec, batch: int | str | None, values: int, recipe: Table, model: str) -> Shape | None:
    for channels in (1, 3):
        height, width = size_in(recipe) or (math.isqrt(values // channels),) * 2
        if channels * height * width != values or min(height, width) < _LEAST_SIDE:
            continue
        if channels > 1 and "layout" not in recipe:
            raise ConfigError(
                f"{model} takes {tensor.name!r}, {tensor}, which does not tell whether its colours come plane by plane "
                'or pixel by pixel; set layout = "nchw" or "nhwc" in a --recipe file'
            )
        if not recipe.keys() & {"size", "layout"} and values != _MNIST_PIXELS:
            raise ConfigError(
                f"{model} takes {values:,} values in a row, which may be features from another model and not pixels; "
                f"if they are a grey picture, put its size in a --recipe file, as in size = [{height}, {width}]"
            )
        return (batch, height, width, channels) if recipe.get("layout") == "nhwc" else (batch, channels, height, width)
    return None
