"""Says when a model's answers may be nonsense: its recipe is a guess, or does not fit the graph."""

import logging
import os
import re
from pathlib import Path

from ..config.settings import ModelSettings
from ..core.spec import ModelSpec
from .folder import LABEL_FILES, MANIFEST_FILE, RECIPE_FILE
from .probe import Seen
from .publishers.config import CONFIG_FILE, PROCESSOR_FILES
from .recipes import RecipeChoice
from .source import Source

logger = logging.getLogger(__name__)

# With fewer, one class may rightly get all four check photos.
_MANY_CLASSES = 100
_LITTLE_SPREAD = 0.02
_SEARCH = "`classify eval FOLDER --find-recipe FILE.toml` finds the best one from a few labelled photos"
_KERAS = re.compile("tf2onnx|keras|tflite", re.IGNORECASE)
_KERAS_RECIPES = (
    "--recipe inception (MobileNet, Teachable Machine), caffe (ResNet50, VGG) or pixels (EfficientNet, or any model "
    "that scales its own input)"
)


def advise(spec: ModelSpec, source: Source, choice: RecipeChoice, seen: Seen | None, model: str) -> None:
    """One line at most."""
    recipe, faults, likely = spec.recipe, [], None
    if choice.warning:
        logger.warning("%s", choice.warning)
        return
    if hint := _hint(spec, source, choice):
        faults, likely = [hint[0]], hint[1]
    if seen and _same_answers(spec, seen):
        faults.append("four unlike check photos all get the same answer")
    colours = f"{'RGB' if recipe.channels == 'rgb' else 'grey'}, 0 to {255 if recipe.scale == 1 else 1}"
    gets = {
        "nobody": f"the basic recipe (stretch to {recipe.size[1]}x{recipe.size[0]}, {colours}, no mean or std)",
        "model": "the recipe in the files beside it",
        "user": "the recipe that you chose",
    }[choice.whose]
    if faults:
        usual = _KERAS_RECIPES if recipe.layout == "nhwc" else "--recipe imagenet, inception, caffe or pixels"
        logger.warning("%s gets %s, but %s; try %s. %s", model, gets, " and ".join(faults), likely or usual, _SEARCH)
    elif choice.whose == "nobody":
        logger.info("%s gets %s; --recipe sets another", model, gets)


def mention_unread_files(settings: ModelSettings) -> None:
    """For a model named by its ONNX file, or by the `onnx` folder that Optimum writes."""
    path = Path(settings.model).expanduser()
    if not (os.path.isfile(path) or path.name == "onnx"):
        return
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent
    names = [] if settings.labels or settings.outputs else [*LABEL_FILES, MANIFEST_FILE]
    names += [] if settings.recipe else [RECIPE_FILE, *PROCESSOR_FILES]
    if unread := [name for name in names if os.path.exists(folder / name)]:
        unread += [CONFIG_FILE] * os.path.exists(folder / CONFIG_FILE)
        alone = f"{settings.model} is read alone, without the {' and '.join(unread)} beside it"
        logger.warning("%s; for its own recipe and labels, pass -m %s", alone, folder)


def _hint(spec: ModelSpec, source: Source, choice: RecipeChoice) -> tuple[str, str] | None:
    """What speaks against the recipe, and which one to try."""
    recipe, producer = spec.recipe, source.facts.producer
    if choice.whose == "user" or source.converted or spec.image_input.dtype == "uint8":
        return None
    white, normalises = source.facts.input_ranges.get(spec.image_input.name), any(recipe.mean)
    pixels = "--recipe pixels" + ", or wd14 for a WD tagger" * (recipe.layout == "nhwc")
    if white == 255 and (recipe.scale != 1 or normalises):
        return "its graph scales pixels from 0 to 255 itself", pixels
    if white == 1 and normalises:
        return "its graph normalises pixels itself", "--recipe basic"
    if choice.whose == "model":
        misfit = "those describe a model that takes channels first, and this graph takes them last"
        return (misfit, pixels) if recipe.layout == "nhwc" and source.recipe_is_publishers else None
    if white or recipe.channels == "gray":
        return None
    if _KERAS.search(producer):
        return f"it was exported by {producer}, and most such models need another", _KERAS_RECIPES
    if producer == "pytorch":
        return "it was exported by PyTorch, and most such models need another", "--recipe imagenet"
    return None


def _same_answers(spec: ModelSpec, seen: Seen) -> bool:
    if len(set(seen.best)) > 1 or (spec.classes or 1) == 1:
        return False
    if (spec.classes or 0) >= _MANY_CLASSES and not spec.is_tagger:
        return True
    # A graph's own softmax gives a class that it is sure of the same 1 every time.
    return seen.spread < _LITTLE_SPREAD and not (spec.gives_probabilities and seen.extent > 0.9)
