"""Turns the `-m` setting into a `ModelSpec`."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..config.settings import ModelSettings, as_hub_id, model_name
from ..core.recipe import Recipe
from ..core.spec import AsFound, ModelSpec
from ..errors import ClassifyError, ConfigError, ModelError
from .card import with_card
from .classless_outputs import is_headless, with_extras
from .derived.store import check_has_hash
from .derived.zero_shot import class_names, with_classes
from .doubts import check_recipe
from .found_model import FoundModel
from .graph.summary import Front
from .hub import open_hub
from .labels.label_files import Labels
from .mending import mended
from .neighbouring_files import described_folder, open_file
from .probe import probe
from .publishers.onnx_metadata import with_metadata
from .recipes import Subject, choose_recipe, size_in, users_fields
from .repository import open_folder
from .scores import choose_heads, own_labels
from .signature import as_seen, check_has_its_statistics, split_inputs

logger = logging.getLogger(__name__)

_FIRST_SUPPORTED_OPSET = 7


def load_model(
    settings: ModelSettings,
    cache_dir: Path,
    *,
    refresh: bool = False,
    needs_head: bool = True,
    finds_recipe: bool = False,
    is_served: bool = False,
) -> ModelSpec:
    """Find, and if need be fetch, convert and mend, a model.

    `refresh` asks the Hub for a newer revision. With `finds_recipe`, a model is not refused for want of a recipe.
    """
    model, names = settings.model, class_names(settings)
    found = with_metadata(find_model(settings, cache_dir, refresh), model)
    source = mended(found, users_fields(settings.recipe), model, cache_dir)
    spec = _describe(source, settings, cache_dir, finds_recipe)
    if source is not found:  # The labels were read after the copy was made, and may be those of newer weights.
        check_has_hash(found.path, found.facts.content_hash, cache_dir)
    if names:
        spec = with_classes(spec, source, names, settings, cache_dir)
    spec = with_extras(spec, source, settings, needs_head)
    if not is_served:
        return spec
    files = tuple(found.path.parent / name for name in found.facts.file_sizes)
    return spec.model_copy(update={"as_found": AsFound(files=files, labels=_labels_inside(found, spec, model))})


def _labels_inside(found: FoundModel, spec: ModelSpec, model: str) -> tuple[tuple[str, ...] | None, ...]:
    """Return each head's class names from the facts that were read. The file itself may have been replaced since."""
    labels: list[Labels | None] = [None] * len(spec.heads)
    # Names that cannot be read do no harm while the user gives others.
    with suppress(ClassifyError):
        alone = with_metadata(with_card(FoundModel(found.path, found.facts), model), model)
        labels = [own_labels(alone, head.output, head.classes, bool(spec.further_heads)) for head in spec.heads]
        # Names that no head claims most likely belong to the first.
        if spec.further_heads and not any(labels):
            labels[0] = alone.labels()
    return tuple(each.names if each else None for each in labels)


def _describe(source: FoundModel, settings: ModelSettings, cache_dir: Path, finds_recipe: bool) -> ModelSpec:
    model = settings.model
    facts, (image, further) = source.facts, split_inputs(source.facts, model)
    check_has_its_statistics(further, settings.inputs, model)
    # A converted network is the very one that its config describes, whatever its first layers do.
    front = Front() if source.converted else facts.fronts.get(image.name, Front())
    try:
        choice = choose_recipe(settings.recipe, Subject(model, image, front, source.recipe, source.recipe_origin))
    except ConfigError:
        choose_heads(source, settings, image)  # If it is no classifier at all, that error matters more.
        raise
    given = settings.model_dump(include={"region", "bit_depth"}, exclude_none=True)
    spec = ModelSpec(
        name=model_name(settings),
        path=source.path,
        external_files=tuple(facts.file_sizes)[1:],
        content_hash=facts.content_hash,
        image_input=image,
        further_inputs=further,
        output=facts.outputs[0],
        recipe=Recipe.model_validate(choice.recipe.to_table() | given),
        precision=facts.precision,
        converted=source.converted,
    )
    numeric = [tensor.name for tensor in facts.outputs if "float" in tensor.dtype or "int" in tensor.dtype]
    seen = {} if source.converted or facts.finds_boxes else probe(spec, numeric, settings, cache_dir)
    if not seen and not facts.finds_boxes and (facts.opset or _FIRST_SUPPORTED_OPSET) < _FIRST_SUPPORTED_OPSET:
        raise ModelError(
            f"{model} is too old to run: it has ONNX opset {facts.opset}, and ONNX Runtime needs "
            f"{_FIRST_SUPPORTED_OPSET} or later; export it again, or download a newer version of it"
        )
    outputs = [as_seen(each, seen[each.name].shape, image) if each.name in seen else each for each in facts.outputs]
    source = replace(source, facts=facts.model_copy(update={"outputs": tuple(outputs)}))
    first, *further_heads = heads = choose_heads(source, settings, image)
    headless = is_headless(source, first, settings)
    spec = spec.model_copy(update={**dict(first), "further_heads": tuple(further_heads), "headless": headless})
    read = [seen[head.output.name] for head in heads if head.output.name in seen]
    if any(each.depends_on_chance for each in read):
        raise ModelError(
            f"{model} draws random numbers, so its answers change from run to run; it was probably exported in "
            "training mode: call model.eval() in PyTorch, or pass training=False in Keras"
        )
    if any(each.depends_on_batch for each in read) or (facts.scales_by_batch and not spec.fixed_batch_size):
        spec = _one_at_a_time(spec, facts.scales_by_batch, model)
    if not finds_recipe:
        check_recipe(spec, source, choice, None if headless else seen.get(first.output.name), model)
    return spec


def _one_at_a_time(spec: ModelSpec, scales_by_batch: bool, model: str) -> ModelSpec:
    cause = "it was quantised dynamically" if scales_by_batch else "its graph works across the batch axis"
    fault = f"a photo's answer from {model} depends on the other photos in its batch ({cause})"
    if spec.fixed_batch_size:
        raise ModelError(f"{fault}; export it again for inference, or with a batch of 1")
    logger.info("%s, so it gets one photo at a time", fault)
    return spec.model_copy(update={"one_at_a_time": True})


def find_model(settings: ModelSettings, cache_dir: Path, refresh: bool) -> FoundModel:
    model = settings.model
    path = Path(os.path.expanduser(model)).absolute()
    if os.path.isdir(path):
        return open_folder(described_folder(path), model, cache_dir, size_in(users_fields(settings.recipe)))
    if os.path.exists(path):
        if not path.is_file():
            raise ModelError(f"{model} is not a regular file; save the model to disk and pass its path")
        return open_file(path, model, cache_dir)
    if hub_id := as_hub_id(model):
        return open_hub(hub_id["repository"], hub_id["revision"], cache_dir, refresh)
    raise ModelError(f"there is no model at {model}; -m takes an .onnx file, a model folder, or a Hugging Face id")
