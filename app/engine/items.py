"""Every surface sends items to an engine, and gets answers back."""

from typing import Any

from msgspec import Struct

from ..core.recipe import Recipe
from ..core.spec import HeadSpec, InputValue, ModelSpec
from ..errors import ImageError
from ..heads.registry import VECTORS, HeadOptions
from ..images.formats.header import TENSOR, Header
from ..results import Prediction, Result


class Item(Struct, gc=False):
    image: Any
    """This holds encoded bytes, upright RGB pixels as a height x width x 3 uint8 array, or a frame's `Planes`."""
    heads: HeadOptions
    inputs: tuple[InputValue, ...] = ()
    header: Header | None = None
    """This is the image's `plain_header`, if that has been read and held to the limits, or a header for a `TENSOR`.

    With a header, the image may be a memoryview."""
    keep_picture: bool = False
    """The answer holds the picture. With no `heads`, the model does not run at all."""
    recipe: Recipe | None = None
    """This replaces the model's own recipe, in an engine of this process that was opened with `varies_recipe`."""


def is_baseline_jpeg(item: Item) -> bool:
    return (header := item.header) is not None and header.format != TENSOR and not header.progressive


class Answer(Struct, array_like=True, gc=False):
    provider: str
    values: dict[str, Any]
    """This holds what each head that was asked for has read. A vector is an array, or a memoryview past a link."""
    picture: Any
    """With `keep_picture`, these are the resized and cropped RGB pixels that the model saw."""
    queue_seconds: float
    decode_seconds: float
    inference_seconds: float


Outcome = Answer | ImageError


def to_result(source: str | None, spec: ModelSpec, outcome: Outcome, frame: int | None = None) -> Result:
    if not isinstance(outcome, Answer):
        return Result(source, error=outcome, frame=frame)
    others = outcome.values.copy()
    predictions = _named(spec, *others.pop("predictions"))
    if not others:
        return Result(source, spec.name, outcome.provider, predictions, frame=frame)
    for name in others.keys() & VECTORS:
        others[name] = others[name].tolist()
    if "heads" in others:
        further = zip(spec.further_heads, others["heads"], strict=True)
        others["heads"] = {spec.output.name: predictions} | {
            head.output.name: _named(head, *best) for head, best in further
        }
    return Result(source, spec.name, outcome.provider, predictions, frame=frame, **others)


def _named(spec: HeadSpec, indices: list[int], scores: list[float]) -> tuple[Prediction, ...]:
    return tuple(map(Prediction, indices, map(spec.labels.__getitem__ if spec.labels else str, indices), scores))


def class_labels(spec: ModelSpec, outputs: int) -> list[str]:
    return [] if spec.headless else list(spec.labels or map(str, range(outputs)))
