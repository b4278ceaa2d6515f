"""A network as a list of steps, each of them one pass over the GPU's memory.

A program describes one image, and a batch repeats it. No image can therefore affect another's answer.
"""

from typing import Any, Literal

from msgspec import Struct
from numpy.typing import NDArray

LANES = 8
"""Tensor cores and our kernels both take channels eight at a time."""
IMAGE_LANES = 4
"""cuDNN has kernels for a first layer of four channels, which take a third of the time that eight do."""
IMAGE = "image"
"""The name of the model's input, which no step writes."""
HANDED_OVER = "/handed_over"
"""It turns the name of a result into that of the tail's input."""

Array = NDArray[Any]
Pair = tuple[int, int]
Reduction = Literal["mean", "sum", "largest", "smallest", "length"]
ValueType = Literal["float16", "float32"]


def padded(channels: int, lanes: int = LANES) -> int:
    return -(-channels // lanes) * lanes


class Data:
    """An array that all images share, such as weights. It is equal only to itself."""

    def __init__(self, values: Array) -> None:
        self.values = values


class Tensor(Struct, frozen=True, tag=True):
    """One image's share of an activation: a row of channels for each position, filled up with zeros to whole lanes."""

    name: str
    positions: int
    channels: int
    lanes: int = LANES

    @property
    def shape(self) -> Pair:
        return self.positions, self.channels

    @property
    def stored_channels(self) -> int:
        return padded(self.channels, self.lanes)

    @property
    def stored_values(self) -> int:
        return self.positions * self.stored_channels


class Constant(Struct, frozen=True, tag=True):
    """A formula's fp32 operand, stored like a tensor. One row stands for all positions."""

    data: Data
    follows: str = ""
    """The name of the graph's tensor that replaces it whenever the further inputs change."""


class Operation(Struct, frozen=True, tag=True):
    function: str
    """One of those in `kernels/common.cu`."""
    operands: "tuple[Formula, ...]"


Formula = Operation | Tensor | Constant | float


class Window(Struct, frozen=True):
    sides: Pair
    output_sides: Pair
    size: Pair
    strides: Pair
    pads: Pair
    """The padding above and to the left."""
    dilations: Pair

    @property
    def reach(self) -> Pair:
        (rows, columns), (down, across) = self.size, self.dilations
        return (rows - 1) * down + 1, (columns - 1) * across + 1


class _Step(Struct, frozen=True, tag=True):
    inputs: tuple[Tensor, ...]
    output: Tensor


class ReadImage(_Step, frozen=True):
    """Copies the model's input, and fills it up to whole lanes."""


class Gather(_Step, frozen=True):
    """Copies runs of values. Several of these may fill one output."""

    run: int
    pairs: Data
    """Where each run goes and where it comes from, counted in runs. One that comes from -1 is zeros."""


class Linear(_Step, frozen=True):
    """A product with each position's channels. The bias, a second input and the activation follow, in that order."""

    weights: Data
    bias: Data
    activation: Literal["", "relu", "gelu"] = ""


class Convolution(_Step, frozen=True):
    """cuDNN's convolution, which pads opposite sides alike. It ends as a `Linear` does."""

    window: Window
    groups: int
    weights: Data
    """Its axes are the output channel, the row, the column, and the input channel of the group."""
    bias: Data | None
    """Without a bias, nothing else is fused either."""
    activation: Literal["", "relu"] = ""


class Depthwise(_Step, frozen=True):
    """A convolution of each channel by itself. In its formulas, any tensor stands for the value that passes."""

    window: Window
    weights: Data
    """Its axes are the row, the column and the channel."""
    bias: Data
    before: Operation | None = None
    after: Operation | None = None


class Norm(_Step, frozen=True):
    """Gives each position's channels a mean of 0 and a variance of 1. Its formula is like that of a `Depthwise`."""

    epsilon: float
    after: Operation | None = None


class Attention(_Step, frozen=True):
    """Attention within groups of tokens, one for each head and window. The inputs hold queries, keys and values."""

    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float
    places: Data
    """A row for each group: the number of its bias, then the offset of each query, output, key and value."""
    biases: Data | None


class Pool(_Step, frozen=True):
    window: Window
    average: bool
    counted: tuple[int, int, int, int]
    """The padding that counts towards an average: top, left, bottom and right."""


class Reduce(_Step, frozen=True):
    """Turns all positions into one, or else all channels."""

    kind: Reduction
    over_channels: bool


class Pointwise(_Step, frozen=True):
    """Applies a formula to each value. An input of one position stands for all positions, and likewise for channels."""

    formula: Operation


Step = ReadImage | Gather | Linear | Convolution | Depthwise | Norm | Attention | Pool | Reduce | Pointwise


class ProgramOutput(Struct, frozen=True):
    """A tensor that is handed on in fp32, in the order that the ONNX graph has."""

    tensor: Tensor
    offsets: Data
    """Where each value is stored, in the graph's shape without the batch. An offset of -1 means zero."""


class Program(Struct, frozen=True):
    steps: list[Step]
    results: dict[str, ProgramOutput]
    value_type: ValueType
    """The type of the activations and of the products' weights. All sums are taken in fp32."""


def leaves(formula: Formula) -> list[Tensor | Constant | float]:
    if isinstance(formula, Operation):
        return [leaf for operand in formula.operands for leaf in leaves(operand)]
    return [formula]


def pointwise(formula: Operation, output: Tensor) -> Pointwise:
    return Pointwise(tuple(dict.fromkeys(x for x in leaves(formula) if isinstance(x, Tensor))), output, formula)


def following_constants(program: Program) -> dict[str, list[Data]]:
    """Return the constants that follow the further inputs, by the name of the graph's tensor."""
    found: dict[str, list[Data]] = {}
    formulas = (getattr(step, name, None) for step in program.steps for name in ("formula", "before", "after"))
    for leaf in (leaf for formula in formulas if formula for leaf in leaves(formula)):
        if isinstance(leaf, Constant) and leaf.follows:
            found.setdefault(leaf.follows, []).append(leaf.data)
    return found
