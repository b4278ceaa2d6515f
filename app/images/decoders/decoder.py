"""A decoder turns encoded images into pictures, which are upright, resized and cropped for the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...config.settings import MIB
from ...core.recipe import Recipe
from ...errors import ImageError
from ...preprocess import Pixels
from ..formats.header import Header


class Picture(Protocol):
    """A picture is RGB of the recipe's size, on the host or on a device. `np.asarray` brings it to the host."""

    def __array__(self) -> Pixels: ...


class InputTensor(np.ndarray[Any, Any]):
    """One image's part of the model's input may take its picture's place, and goes to the model unchanged."""


class Image(Protocol):
    """A decoder reads this part of the engine's `Item`."""

    image: Any
    header: Header | None
    recipe: Recipe | None


Decoded = Picture | ImageError | None
"""None leaves an image to the CPU, which alone calls one bad."""


class Started(NamedTuple):
    """These outcomes may go to the model at once, although a device is still making their pictures."""

    outcomes: Sequence[Decoded]
    doubted: Callable[[], Sequence[int]] = tuple
    """Call this before the decoder is used again. It waits, and gives the places of any wrong pictures."""


class Decoder(ABC):
    """Each decoder has a thread of its own. If one on a device raises, the CPU takes over from all of them."""

    name: str
    on_device = False
    max_images = 1
    """This and `max_bytes` bound what it takes at once. A larger file comes alone."""
    max_bytes = 2 * MIB
    takes_progressive = False
    """This accelerator is also offered progressive JPEGs, whenever many of them wait."""
    busy_since: float | None = None
    """Its present work began at this `time.monotonic`. The pool sets it, and a decoder may correct it."""

    @abstractmethod
    def decode(self, images: Sequence[Image]) -> Sequence[Decoded]:
        """Return an outcome for each image. An accelerator is offered only plain JPEGs, each with its header."""

    def start(self, images: Sequence[Image]) -> Started:
        """Decode without waiting for the device, if possible. Only the thread that runs the model may call it."""
        return Started(self.decode(images))

    def groups(self, image: Image) -> bool:
        """Tell whether several images like this one take it hardly longer than one does."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release what the decoder holds. This is not called after a fault of the device, when it could hang."""


class Decoders(NamedTuple):
    """Among a model's decoders, the accelerators are offered each image first."""

    cpu: Sequence[Decoder]
    accelerators: Sequence[Decoder] = ()
    problem: str | None = None
    """This says why there is no accelerator, where one might be expected."""
    processes: Sequence[Decoder] = ()
    """These take every file but the plain baseline JPEGs, from a queue of their own. What they leave goes to `cpu`."""

    @property
    def all(self) -> tuple[Decoder, ...]:
        return (*self.accelerators, *self.cpu, *self.processes)
