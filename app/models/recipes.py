"""Settles a model's recipe: the user's, else the model's own, else the basic one, completed from its input."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from ..config.loader import Table, read_versioned, recipe_name, suggest, validate
from ..core.named_recipes import BASIC, NAMED_RECIPES, RAW_PIXELS
from ..core.recipe import RECIPE_VERSION, Recipe
from ..core.spec import TensorSpec
from ..errors import ClassifyError, ConfigError
from .signature import possible_layouts

OwnRecipe = Callable[[], Table | None]
"""Gives the model's own recipe. Called only when needed, so that the user's can replace one that we cannot read."""

_USUAL_SIDES = {"wd14": 448, "imagenet": 224, "inception": 224, "caffe": 224, "pixels": 224, "clip": 224}
_IMAGENET_KEEPS = 0.875


class RecipeChoice(NamedTuple):
    recipe: Recipe
    whose: Literal["user", "model", "nobody"]
    warning: str | None = None


def choose_recipe(setting: str | Table | None, own: OwnRecipe, image: TensorSpec, model: str) -> RecipeChoice:
    if name := recipe_name(setting):
        return RecipeChoice(_named(name, image, own, model), "user")
    if setting is not None:
        given, origin = _users_fields(setting)
        recipe = _complete(given, image, own, model, origin)
        if image.dtype == "uint8" or given.keys() & RAW_PIXELS.keys() or not _normalises(own):
            return RecipeChoice(recipe, "user")
        unused = f"{origin} replaces the whole recipe of {model}, whose mean and std are now unused"
        return RecipeChoice(recipe, "user", f"{unused}; copy them into it, or add mean = 0 if you want none")
    if (fields := own()) is None:
        return RecipeChoice(_named(BASIC, image, own, model), "nobody")
    # A graph that takes bytes does its own normalising, whatever the config beside it says.
    fields = {**fields, **RAW_PIXELS} if image.dtype == "uint8" else fields
    return RecipeChoice(_complete(fields, image, own, model, "the model's own recipe"), "model")


def users_fields(setting: str | Table | None) -> Table:
    """What the user's own file or table sets."""
    return {} if setting is None or recipe_name(setting) else _users_fields(setting)[0]


def size_in(fields: Table) -> tuple[int, int] | None:
    return validate(Recipe, {"size": fields["size"]}, "the recipe").size if "size" in fields else None


def read_recipe_file(path: Path) -> Table:
    """Recipe fields, at the top of the file or in the `[recipe]` table of a config."""
    document = read_versioned(path, "recipe file", RECIPE_VERSION)
    fields = document
    if isinstance(document.get("recipe"), dict):
        fields = document["recipe"]
        if strays := sorted(document.keys() & Recipe.model_fields.keys()):
            raise ConfigError(f"recipe file {path}: move {', '.join(strays)} below the [recipe] line")
    if not fields:
        raise ConfigError(f"recipe file {path} sets nothing; give it keys such as resize, mean and std")
    return fields


def _named(name: str, image: TensorSpec, own: OwnRecipe, model: str) -> Recipe:
    recipe = _complete(NAMED_RECIPES[name], image, own, model, f"the {name} recipe", _USUAL_SIDES.get(name))
    if name != "imagenet":
        return recipe
    return recipe.model_copy(update={"resize_to": tuple(int(side / _IMAGENET_KEEPS) for side in recipe.size)})


def _users_fields(setting: str | Table) -> tuple[Table, str]:
    if isinstance(setting, dict):
        return setting, "[recipe]"
    if not os.path.exists(path := Path(setting).expanduser()) and setting == path.stem:
        raise ConfigError(
            f"there is no recipe {setting!r}{suggest(setting, NAMED_RECIPES)}; give a TOML file, or one of "
            + ", ".join(NAMED_RECIPES)
        )
    return read_recipe_file(path), f"recipe file {setting}"


def _normalises(own: OwnRecipe) -> bool:
    try:
        return any(validate(Recipe, {"size": 1, **(own() or {})}, "").mean)
    except ClassifyError:
        return False


def _complete(
    fields: Table, image: TensorSpec, own: OwnRecipe, model: str, origin: str, usual_side: int | None = None
) -> Recipe:
    """Fill in what the input's shape and type tell, and refuse what contradicts them."""
    takes = f"{model} takes {image.name!r}, {image}"
    layouts = possible_layouts(image)
    if "layout" not in fields and len(layouts) > 1:
        raise ConfigError(
            f'{takes}, which does not tell where the channels go; set layout = "nchw" or "nhwc" in a --recipe file'
        )
    layout = fields["layout"] if fields.get("layout") in layouts else layouts[0]
    channels, *size = image.shape[1:] if layout == "nchw" else (image.shape[3], *image.shape[1:3])
    told: Table = {"layout": layout, "channels": "gray" if channels == 1 else "rgb"}
    if image.dtype == "uint8":
        told |= RAW_PIXELS
    if "size" not in fields:
        told["size"] = size if all(isinstance(side, int) for side in size) else (own() or {}).get("size", usual_side)
        if told["size"] is None:
            raise ConfigError(
                f"{takes}, which does not tell the image size; put the size that it was trained at, such as "
                "size = [224, 224], in a --recipe file or under [recipe] in the config"
            )
    recipe = validate(Recipe, {**told, **fields}, origin)
    remedy = "correct it in a --recipe file or under [recipe] in the config"
    if recipe.layout != layout:
        raise ConfigError(f"{origin} has layout = {recipe.layout!r}, but {takes}; {remedy}")
    if any(isinstance(side, int) and side != given for side, given in zip(size, recipe.size, strict=True)):
        raise ConfigError(f"{origin} has size = {list(recipe.size)} (height, width), but {takes}; {remedy}")
    if isinstance(channels, int) and channels != recipe.channel_count:
        raise ConfigError(f"{origin} has channels = {recipe.channels!r}, but {takes}; {remedy}")
    if image.dtype == "uint8" and (recipe.scale != 1 or any(recipe.mean) or set(recipe.std) != {1}):
        raise ConfigError(f"{origin} normalises pixels, but {takes}, which are plain bytes; drop scale, mean and std")
    return recipe
