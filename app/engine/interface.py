"""The one seam: what every surface sends to an engine, and what comes back."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from ..core.spec import InputValue, ModelSpec
from ..errors import ImageError
from ..formats.header import Header
from ..results import Prediction, Result
from .future import Future


class Item(Struct, array_like=True, gc=False):
    image: Any
    """Encoded bytes, or upright RGB pixels as a height x width x 3 uint8 array."""
    inputs: tuple[InputValue, ...] = ()
    top_k: int = 5
    logits: bool = False
    keep_picture: bool = False
    header: Header | None = None
    """Its `plain_header`, if another process has read that and held it to the limits. It may then be a memoryview."""


class Answer(Struct, array_like=True, gc=False):
    provider: str
    indices: list[int]
    scores: list[float]
    logits: list[float] | None
    picture: Any
    """With `keep_picture`, the resized and cropped RGB pixels that the model saw."""
    queue_seconds: float
    decode_seconds: float
    inference_seconds: float


Outcome = Answer | ImageError


class EngineStatus(Struct):
    provider: str | None
    """None once no rung is left."""
    precision: str
    passed_over: dict[str, str]
    """Why each higher rung is not in use."""
    notes: list[str]
    """Whatever else keeps the model from its fastest path."""
    tuned: bool
    decoder: str
    """`cpu`, or `hardware+cpu`."""
    classes: int
    max_batch_size: int
    step_downs: int
    images_per_second: float
    """A running estimate of what the engine can do when it is busy."""
    queued_images: int
    busy_seconds: float
    """How long the oldest decode or inference under way has taken so far: the sign of a hang."""


class Engine(Protocol):
    def submit(self, items: Sequence[Item]) -> list[Future]:
        """Queue items without blocking. A bad image is its future's value; cancelling a future drops queued work."""

    def status(self) -> EngineStatus: ...

    def close(self) -> None:
        """Answer what is queued, then stop."""


def to_result(source: str | None, spec: ModelSpec, outcome: Outcome) -> Result:
    if not isinstance(outcome, Answer):
        return Result(source, error=outcome)
    labels = map(spec.labels.__getitem__ if spec.labels else str, outcome.indices)
    predictions = tuple(map(Prediction, outcome.indices, labels, outcome.scores))
    return Result(source, spec.name, outcome.provider, predictions, outcome.logits)
