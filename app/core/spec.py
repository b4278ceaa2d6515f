"""A spec is what the pipeline knows about a model once it has been found."""

from pathlib import Path
from typing import Literal

from msgspec import Struct
from pydantic import BaseModel

from .recipe import Recipe

Activation = Literal["softmax", "sigmoid", "none"]
ANOMALY_LABEL = "anomaly"


class InputValue(Struct, frozen=True, array_like=True):
    """This is a further model input for one image, cast already. Only images with equal values share a batch."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class TensorSpec(BaseModel, frozen=True):
    name: str
    dtype: str
    """The type is named as in NumPy."""
    shape: tuple[int | str | None, ...]
    """A dynamic dimension is its name, or None if it has none."""

    def __str__(self) -> str:
        return f"{self.dtype} [{','.join('?' if size is None else str(size) for size in self.shape)}]"


class HeadSpec(BaseModel, frozen=True):
    """This describes an output that holds class scores, and how to read it."""

    output: TensorSpec
    classes: int | None = None
    """An image gets this many values, if that is known before the model starts."""
    quantisation: tuple[float, int] | None = None
    """An output of whole numbers has this step and this zero point."""
    activation: Activation = "softmax"
    gives_probabilities: bool = False
    """The graph ends in a softmax or a sigmoid of its own."""
    is_tagger: bool = False
    """Each class has a chance of its own, so several can be right."""
    labels: tuple[str, ...] | None = None
    wordnet_ids: tuple[str, ...] | None = None
    """An ImageNet model has one id for each class."""

    @property
    def yes_or_no(self) -> bool:
        """Tell whether the output's one value is the chance of the second of two labels."""
        return self.classes == 1 and len(self.labels or ()) == 2


class FeatureMap(BaseModel, frozen=True):
    """This says how a network's last map before its pooling is weighed by class, to give a heat map."""

    rows: int
    columns: int
    channels_first: bool
    graph: Path
    """This file in the cache holds the class weights."""
    weights: str
    """This names the tensor of the class weights."""
    classes_first: bool


class AsFound(BaseModel, frozen=True):
    """This is a model as it was read, before any copy took its place. A server compares new versions with it."""

    files: tuple[Path, ...]
    """The ONNX file comes first, and then its external data."""
    labels: tuple[tuple[str, ...] | None, ...]
    """For each head, these are the class names that the ONNX file itself held."""


class ModelSpec(HeadSpec, frozen=True):
    """A model's spec also has the fields of its first head. It is plain data, and passes between processes as JSON."""

    name: str
    path: Path
    """Any external data lies beside this ONNX file."""
    external_files: tuple[str, ...] = ()
    content_hash: str
    """This is the SHA-256 of the graph and its weights."""
    image_input: TensorSpec
    further_inputs: tuple[TensorSpec, ...] = ()
    further_heads: tuple[HeadSpec, ...] = ()
    recipe: Recipe
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    """The weights were saved in this precision."""
    one_at_a_time: bool = False
    """An image's outputs would depend on the others in its batch."""
    converted: bool = False
    """We built the graph, so it needs no probing."""
    headless: bool = False
    """`output` is an embedding, and there are no classes."""
    extra_outputs: dict[str, str] = {}
    """These outputs hold something other than class scores. Each is listed under the key that its head looks for."""
    optional_outputs: tuple[str, ...] = ()
    """A runner gives these outputs only for a batch that asks. Each is a tensor that the model computes anyway."""
    default_heads: dict[str, bool | str] = {}
    """Every image asks for these heads, with these options, unless a call says otherwise."""
    feature_map: FeatureMap | None = None
    anomaly_grid: tuple[int, int] | None = None
    """An anomaly model gives a distance for this many rows and columns of patches, which are its heat map."""
    unknown_above: float | None = None
    """A photo is `unknown` if it is further than this from a learnt model's nearest class."""
    as_found: AsFound = AsFound(files=(), labels=())
    """Only a server notes this."""

    @property
    def heads(self) -> tuple[HeadSpec, ...]:
        return (self, *self.further_heads)

    @property
    def output_names(self) -> list[str]:
        """Return the outputs that a runner gives for every batch."""
        names = [*(head.output.name for head in self.heads), *self.extra_outputs.values()]
        return [name for name in dict.fromkeys(names) if name not in self.optional_outputs]

    @property
    def all_output_names(self) -> list[str]:
        return [*self.output_names, *self.optional_outputs]

    @property
    def fixed_batch_size(self) -> int | None:
        size = self.image_input.shape[0]
        return size if isinstance(size, int) else None
