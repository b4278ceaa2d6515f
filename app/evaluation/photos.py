"""Single photos through the pipeline's own stages, for jobs that feed a model tensors themselves."""

import logging
from typing import Any, cast

from ..config.settings import Limits
from ..core.recipe import Recipe, plan_geometry
from ..errors import ImageCode, ImageError
from ..formats.decode import choose_reduction, decode, read_header
from ..preprocess import Pixels, fit
from ..results import Result
from ..sources.files import read_file

logger = logging.getLogger(__name__)

FAILURES_TO_LOG = 10


def load_picture(path: str, recipe: Recipe, limits: Limits, reduced_decode: bool) -> Pixels:
    """The picture that a model with this recipe sees."""
    data = read_file(path, limits.max_bytes)
    if isinstance(data, ImageError):
        raise data
    header = read_header(data, limits)
    geometry = plan_geometry(recipe, *header.upright_size)
    reduction = choose_reduction(header, geometry[:2]) if reduced_decode and not recipe.exact else 1
    return fit(decode(data, header, reduction), recipe, header.upright_size)


def note_failure(failed: dict[str, ImageError], path: str, error: ImageError) -> None:
    # The traceback would keep the file's bytes alive.
    failed[path] = ImageError(cast(ImageCode, error.code), error.message)
    if len(failed) <= FAILURES_TO_LOG:
        logger.warning("left out %s: %s (%s)", path, error.message, error.code)
    elif len(failed) == FAILURES_TO_LOG + 1:
        logger.warning("more photos cannot be used; --json lists them all")


def failures_to_json(failed: dict[str, ImageError]) -> list[dict[str, Any]]:
    return [Result(path, error=error).to_dict() for path, error in failed.items()]
