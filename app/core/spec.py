"""What the pipeline knows about a model once it has been found."""

from pathlib import Path
from typing import Literal

from msgspec import Struct
from pydantic import BaseModel, ConfigDict

from .recipe import Recipe

Activation = Literal["softmax", "sigmoid", "none"]


class InputValue(Struct, frozen=True, array_like=True):
    """A further model input for one image, cast already. Hashable, since only equal values share a batch."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class TensorSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    dtype: str
    """As numpy names it."""
    shape: tuple[int | str | None, ...]
    """A dynamic dimension is its name, or None if it has none."""

    def __str__(self) -> str:
        return f"{self.dtype} [{','.join('?' if size is None else str(size) for size in self.shape)}]"


class ModelSpec(BaseModel):
    """Plain data, so that it passes between processes as JSON."""

    model_config = ConfigDict(frozen=True)

    name: str
    path: Path
    """The ONNX file. Any external data lies beside it."""
    external_files: tuple[str, ...] = ()
    content_hash: str
    """SHA-256 of the graph and its weights."""
    image_input: TensorSpec
    further_inputs: tuple[TensorSpec, ...] = ()
    output: TensorSpec
    """The one output that is read."""
    recipe: Recipe
    activation: Activation = "softmax"
    gives_probabilities: bool = False
    """The graph ends in a softmax or a sigmoid of its own."""
    labels: tuple[str, ...] | None = None
    wordnet_ids: tuple[str, ...] | None = None
    """One for each class, for ImageNet-1k models."""
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    """Of the weights as saved."""
    converted: bool = False
    """We built the graph, so fp16 is its default on a GPU."""

    @property
    def output_names(self) -> list[str]:
        """Every output that a runner gives."""
        return [self.output.name]

    @property
    def fixed_batch_size(self) -> int | None:
        size = self.image_input.shape[0]
        return size if isinstance(size, int) else None
