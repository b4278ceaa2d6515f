"""Settles a model's recipe: the user's, else the model's own, else the basic one, completed from its input."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from ..config.settings_loader import Table, read_versioned, recipe_name, suggest, validate
from ..core.named_recipes import BASIC, NAMED_RECIPES, RAW_PIXELS
from ..core.recipe import RECIPE_VERSION, Recipe
from ..core.spec import TensorSpec
from ..errors import ClassifyError, ConfigError
from .graph.summary import Front
from .signature import possible_layouts

OwnRecipe = Callable[[], Table | None]
"""A model's own recipe is read only when needed, so that the user's can replace one that we cannot read."""
RecipeOrigin = Literal["publisher", "metadata", "file", "saved"]
"""A publisher's config is for the network in its framework, not for this graph. A saved recipe was settled before."""

_USUAL_SIDE = 224
_WD14_SIDE = 448
_IMAGENET_KEEPS = 0.875
_VALUE_KEYS = ("scale", "mean", "std")
# A recipe file of these keys alone says where to look and at what shape, and chooses no colours.
_SHAPE_KEYS = {"size", "layout", "region"}


class RecipeChoice(NamedTuple):
    recipe: Recipe
    colours_from: Literal["user", "model", "graph", "nobody"]
    is_users_file: bool = False


class Subject(NamedTuple):
    """Describes the model that a recipe is wanted for."""

    model: str
    image: TensorSpec
    front: Front
    own: OwnRecipe
    own_origin: RecipeOrigin | None


def choose_recipe(setting: str | Table | None, subject: Subject) -> RecipeChoice:
    if name := recipe_name(setting):
        return RecipeChoice(_named(name, subject), "user")
    if setting is not None:
        return _users(*_users_fields(setting), subject)
    if (fields := subject.own()) is not None:
        return _models_own(fields, subject)
    shown = _shown_colours(subject)
    fields = {**NAMED_RECIPES[BASIC], **shown}
    if subject.front.size and not all(isinstance(size, int) for size in subject.image.shape[1:]):
        fields["resize"] = subject.front.resize
    return RecipeChoice(_complete(fields, subject, "the basic recipe"), "graph" if shown else "nobody")


def check_keeps_colours(given: Table, own: OwnRecipe, origin: str) -> None:
    """Refuse a recipe that would drop, without saying so, what the model's own does to the pixels' values."""
    try:
        theirs = validate(Recipe, {"size": 1, **(own() or {})}, "")
    except ClassifyError:
        return
    keys = [*_VALUE_KEYS, "channels"] if theirs.channels == "bgr" else _VALUE_KEYS
    lost = [
        key for key in keys if key not in given and _differs(getattr(theirs, key), Recipe.model_fields[key].default)
    ]
    asks_for_others = "scale" in given or given.get("mean") in (0, [0], [0, 0, 0]) or given.keys() >= {"mean", "std"}
    if lost and not asks_for_others:
        lines = ", ".join(f"{key} = {json.dumps(theirs.to_table()[key])}" for key in lost)
        raise ConfigError(
            f"{origin} replaces the model's whole recipe, and so would drop its {' and '.join(lost)}; to keep that, "
            f"add {lines}; or add mean = 0 for plain pixels"
        )


def _differs(value: object, default: object) -> bool:
    return set(value) != set(default) if isinstance(value, tuple) and isinstance(default, tuple) else value != default


def _users(given: Table, origin: str, subject: Subject) -> RecipeChoice:
    shown = {} if given.keys() & _VALUE_KEYS else _shown_colours(subject)
    recipe = _complete({**shown, **given}, subject, origin)
    if not (shown or subject.image.dtype == "uint8"):
        check_keeps_colours(given, subject.own, origin)
    chosen = given.keys() - _SHAPE_KEYS or subject.own_origin
    return RecipeChoice(recipe, "graph" if shown else "user" if chosen else "nobody", is_users_file=True)


def _models_own(fields: Table, subject: Subject) -> RecipeChoice:
    model, image, whose = subject.model, subject.image, subject.own_origin
    # What the graph does for itself is not done a second time, whatever the config of its network says.
    overruled = whose == "publisher" or (whose == "file" and not fields.keys() & _VALUE_KEYS)
    shown = _shown_colours(subject) if overruled else {}
    raw = RAW_PIXELS if image.dtype == "uint8" else {}
    origin = f"the recipe.toml of {model}" if whose == "file" else "the model's own recipe"
    recipe = _complete({**fields, **shown, **raw}, subject, origin)
    if whose == "publisher" and recipe.layout == "nhwc" and not raw:
        raise ConfigError(
            f"the config of {model} is for a network that takes channels first, but its graph takes {image}, and may "
            "well take other values too; choose --recipe pixels, bgr, inception or imagenet, or wd14 for a WD tagger"
        )
    white = subject.front.white
    if white and whose != "saved" and not raw and (any(recipe.mean) or abs(255 * recipe.scale / white - 1) > 0.2):
        source = "recipe.toml" if whose == "file" else "metadata"
        fitting = BASIC if white == 1 else "bgr" if subject.front.takes_bgr else "pixels"
        raise ConfigError(
            f"the graph of {model} takes plain pixels from 0 to {white} and prepares them itself, but its {source} "
            f"asks for other values; pass --recipe {fitting} to follow the graph, or --recipe FILE for any other"
        )
    return RecipeChoice(recipe, "graph" if shown else "model")


def _shown_colours(subject: Subject) -> Table:
    """Return the values that the graph expects, if it scales or normalises for itself."""
    white = subject.front.white
    if white is None:
        return {}
    order = {"channels": "bgr"} if subject.front.takes_bgr else {}
    return {**RAW_PIXELS, "scale": 1.0 if subject.image.dtype == "uint8" else white / 255, **order}


def users_fields(setting: str | Table | None) -> Table:
    """Return what the user's own file or table sets."""
    return {} if setting is None or recipe_name(setting) else _users_fields(setting)[0]


def size_in(fields: Table) -> tuple[int, int] | None:
    return validate(Recipe, {"size": fields["size"]}, "the recipe").size if "size" in fields else None


def read_recipe_file(path: Path) -> Table:
    """Read a recipe's fields, from the top of the file or from the `[recipe]` table of a config."""
    document = read_versioned(path, "recipe file", RECIPE_VERSION)
    fields = document
    if isinstance(document.get("recipe"), dict):
        fields = document["recipe"]
        if strays := sorted(document.keys() & Recipe.model_fields.keys()):
            raise ConfigError(f"recipe file {path}: move {', '.join(strays)} below the [recipe] line")
    if not fields:
        raise ConfigError(f"recipe file {path} sets nothing; give it keys such as resize, mean and std")
    return fields


def _named(name: str, subject: Subject) -> Recipe:
    usual_side = {BASIC: None, "wd14": _WD14_SIDE}.get(name, _USUAL_SIDE)
    recipe = _complete(NAMED_RECIPES[name], subject, f"the {name} recipe", usual_side)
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


def _complete(fields: Table, subject: Subject, origin: str, usual_side: int | None = None) -> Recipe:
    """Fill in what the input's shape and type tell, and refuse what contradicts them."""
    model, image = subject.model, subject.image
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
        told["size"] = size if all(isinstance(side, int) for side in size) else _free_size(subject, usual_side)
        if told["size"] is None:
            raise ConfigError(
                f"{takes}, which does not tell the image size; put the size that it was trained at, such as "
                "size = [224, 224], in a --recipe file or under [recipe] in the config, or name a recipe that has "
                "one, such as --recipe imagenet"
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


def _free_size(subject: Subject, usual_side: int | None) -> object:
    """Return a size for a graph that takes any. One that takes bytes expects raw photos, so a usual size will do."""
    usual_side = usual_side or (_USUAL_SIDE if subject.image.dtype == "uint8" else None)
    return (subject.own() or {}).get("size") or subject.front.size or usual_side
