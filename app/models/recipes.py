"""Settles a model's recipe: the user's, else the model's own, else the basic one, completed from its input."""

import logging
from collections.abc import Callable
from pathlib import Path

from ..config.loader import Table, read_versioned, validate
from ..core.recipe import RECIPE_VERSION, Recipe
from ..core.spec import TensorSpec
from ..errors import ClassifyError, ConfigError
from .signature import possible_layouts

OwnRecipe = Callable[[], Table | None]
"""Gives the model's own recipe. Called only when needed, so that the user's can replace one that we cannot read."""

_BASIC: Table = {"resize": "stretch", "filter": "cv2_area", "exact": True}
_RAW_PIXELS: Table = {"scale": 1.0, "mean": (0.0,), "std": (1.0,)}

logger = logging.getLogger(__name__)


def choose_recipe(
    setting: str | Table | None, own: OwnRecipe, image: TensorSpec, model: str, described_by: Path | None = None
) -> Recipe:
    """`described_by` is a folder whose files go unread because the user named the ONNX file in it."""
    if setting == "basic":
        return _complete(_BASIC, image, own, model, "the basic recipe")
    if setting is not None:
        given, origin = _users_fields(setting)
        recipe = _complete(given, image, own, model, origin)
        if image.dtype != "uint8" and not given.keys() & _RAW_PIXELS.keys() and _normalises(own):
            logger.warning(
                f"{origin} replaces the whole recipe of {model}, whose mean and std are now unused; "
                "copy them into it, or add mean = 0 if you want none"
            )
        return recipe
    if (fields := own()) is not None:
        # A graph that takes bytes does its own normalising, whatever the config beside it says.
        fields = {**fields, **_RAW_PIXELS} if image.dtype == "uint8" else fields
        return _complete(fields, image, own, model, "the model's own recipe")
    recipe = _complete(_BASIC, image, own, model, "the basic recipe")
    colours = f"{'RGB' if recipe.channels == 'rgb' else 'grey'}, 0 to {255 if recipe.scale == 1 else 1}"
    steps = f"stretch to {recipe.size[1]}x{recipe.size[0]}, {colours}, no mean or std"
    remedy = f"for its own recipe and labels, pass -m {described_by}" if described_by else "--recipe sets another"
    logger.info("%s gets the basic recipe (%s); %s", model, steps, remedy)
    return recipe


def users_size(setting: str | Table | None) -> tuple[int, int] | None:
    """The image size in the user's recipe, if there is one."""
    if setting is None or setting == "basic":
        return None
    given, origin = _users_fields(setting)
    return validate(Recipe, {"size": given["size"]}, origin).size if "size" in given else None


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


def _users_fields(setting: str | Table) -> tuple[Table, str]:
    if isinstance(setting, dict):
        return setting, "[recipe]"
    return read_recipe_file(Path(setting).expanduser()), f"recipe file {setting}"


def _normalises(own: OwnRecipe) -> bool:
    try:
        return any(validate(Recipe, {"size": 1, **(own() or {})}, "").mean)
    except ClassifyError:
        return False


def _complete(fields: Table, image: TensorSpec, own: OwnRecipe, model: str, origin: str) -> Recipe:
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
        told |= _RAW_PIXELS
    if "size" not in fields:
        told["size"] = size if all(isinstance(side, int) for side in size) else (own() or {}).get("size")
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
