"""Gives a user's photos as the model sees them, and notes those that cannot be used."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ...classifier import Classifier
from ...core.recipe import Recipe
from ...core.spec import InputValue
from ...engine.items import Answer, Item
from ...errors import ImageCode, ImageError
from ...heads.head import NOT_FINITE
from ...heads.registry import HeadOptions
from ...heads.top_k import real_values
from ...preprocess import Pixels
from ...results import Result

logger = logging.getLogger(__name__)

FAILURES_TO_LOG = 10


def readable_pictures(
    classifier: Classifier, paths: Iterable[str], failed: dict[str, ImageError]
) -> Iterator[tuple[str, Pixels]]:
    """Yield each photo's picture without running the model, and note in `failed` those that cannot be read."""
    for path, outcome in classifier.outcomes(iter(paths), heads={}, keep_picture=True):
        if isinstance(outcome, Answer):
            yield str(path), outcome.picture
        else:
            note_failure(failed, str(path), outcome)


def outputs_for(
    classifier: Classifier, pictures: Sequence[Pixels], recipe: Recipe, inputs: tuple[InputValue, ...]
) -> tuple[NDArray[np.float64], NDArray[np.bool]]:
    """Return each resized picture's row of outputs, and whether it is unknown. An overflow gives a row of NaN."""
    as_it_is = recipe.model_copy(update={"resize": "stretch", "resize_to": None, "region": None})
    heads: HeadOptions = {"logits": True}
    if "unknown" in classifier.spec.extra_outputs:
        heads["unknown"] = True
    futures = classifier.engine.submit([Item(each, heads, inputs, recipe=as_it_is) for each in pictures])
    rows = np.full((len(pictures), classifier.engine.status().classes), np.nan)
    unknown = np.zeros(len(pictures), bool)
    for place, future in enumerate(futures):
        if isinstance(outcome := future.result(), Answer):
            rows[place], unknown[place] = outcome.values["logits"], outcome.values.get("unknown", False)
        elif outcome is not NOT_FINITE:
            raise outcome
    return real_values(classifier.spec, rows), unknown


def note_failure(failed: dict[str, ImageError], path: str, error: ImageError) -> None:
    # The traceback would keep the file's bytes alive.
    failed[path] = ImageError(cast(ImageCode, error.code), error.message)
    if len(failed) <= FAILURES_TO_LOG:
        logger.warning("left out %s: %s (%s)", path, error.message, error.code)
    elif len(failed) == FAILURES_TO_LOG + 1:
        logger.warning("more photos cannot be used; --json lists them all")


def failures_to_json(failed: dict[str, ImageError]) -> list[dict[str, Any]]:
    return [Result(path, error=error).to_dict() for path, error in failed.items()]
