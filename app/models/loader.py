"""From the `-m` setting to a `ModelSpec`."""

import os
from pathlib import Path

from ..config.settings import ModelSettings, as_hub_id, model_name
from ..core.spec import ModelSpec
from ..errors import ModelError
from .folder import MANIFEST_FILE
from .graph import graph_facts
from .hub import open_hub
from .publishers.config import PROCESSOR_FILE
from .publishers.ultralytics import with_metadata
from .recipes import choose_recipe, users_size
from .repository import open_folder
from .scores import choose_heads
from .signature import split_inputs
from .source import Source


def load_model(settings: ModelSettings, cache_dir: Path, *, refresh: bool = False) -> ModelSpec:
    """Find, and if need be fetch and convert, a model. `refresh` asks the Hub for a newer revision."""
    model = settings.model
    source = with_metadata(_find(settings, cache_dir.expanduser().absolute(), refresh), model)
    image, further = split_inputs(source.facts, model)
    first, *further_heads = choose_heads(source, settings, image)
    recipe = choose_recipe(settings.recipe, source.recipe, image, model, _described_by(model))
    return ModelSpec(
        **dict(first),
        name=model_name(settings),
        path=source.path,
        external_files=tuple(source.facts.file_sizes)[1:],
        content_hash=source.facts.content_hash,
        image_input=image,
        further_inputs=further,
        further_heads=tuple(further_heads),
        recipe=recipe,
        precision=source.facts.precision,
        converted=source.converted,
    )


def _find(settings: ModelSettings, cache_dir: Path, refresh: bool) -> Source:
    model = settings.model
    path = Path(os.path.expanduser(model)).absolute()
    if os.path.isdir(path):
        return open_folder(path, model, cache_dir, users_size(settings.recipe))
    if os.path.exists(path):
        if not path.is_file():
            raise ModelError(f"{model} is not a regular file; save the model to disk and pass its path")
        return Source(path, graph_facts(path, cache_dir))
    if hub_id := as_hub_id(model):
        return open_hub(hub_id["repository"], hub_id["revision"], cache_dir, refresh)
    raise ModelError(f"there is no model at {model}; -m takes an .onnx file, a model folder, or a Hugging Face id")


def _described_by(model: str) -> Path | None:
    path = Path(model)
    folder = path.parent
    folder = folder.parent if folder.name == "onnx" else folder
    described = any(os.path.exists(folder / name) for name in (MANIFEST_FILE, PROCESSOR_FILE))
    return folder if described and (os.path.isfile(path) or path.name == "onnx") else None
