"""A convolutional network as a list of steps, each of them one pass over the GPU's memory."""

from msgspec import Struct

LANES = 8
"""Tensor cores and our kernels both take channels eight at a time."""
IMAGE_LANES = 4
"""cuDNN has kernels for a first layer of four channels, which take a third of the time that eight do."""

Pair = tuple[int, int]


def padded(channels: int, lanes: int = LANES) -> int:
    return -(-channels // lanes) * lanes


class Tensor(Struct, frozen=True, tag=True):
    """One image's share of an activation: fp16, channels last, filled up with zeros to whole lanes."""

    name: str
    height: int
    width: int
    channels: int
    lanes: int = LANES

    @property
    def sides(self) -> Pair:
        return self.height, self.width

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def stored_channels(self) -> int:
        return padded(self.channels, self.lanes)

    @property
    def stored_values(self) -> int:
        return self.height * self.width * self.stored_channels


class PerChannel(Struct, frozen=True, tag=True):
    values: bytes
    """fp32, padded."""


class Operation(Struct, frozen=True, tag=True):
    function: str
    """One of those in `kernels.cu`."""
    operands: "tuple[Formula, ...]"


Formula = Operation | Tensor | PerChannel | float


class _Step(Struct, frozen=True, tag=True):
    inputs: tuple[Tensor, ...]
    output: Tensor


class ReadImage(_Step, frozen=True):
    """Copies the model's input, of these sides, into a frame of zeros."""

    image: Pair
    pads: Pair = (0, 0)


class Window(Struct, frozen=True):
    size: Pair = (1, 1)
    strides: Pair = (1, 1)
    pads: Pair = (0, 0)
    """Above and to the left."""
    dilations: Pair = (1, 1)


class Convolution(_Step, frozen=True):
    """Then the bias, a second input if there is one, and the ReLU. Opposite sides have the same padding."""

    window: Window
    groups: int
    weights: bytes
    """fp16, as [output channel, row, column, input channel of the group], padded."""
    bias: bytes | None
    """fp16, padded. Without one, nothing else is fused either."""
    relu: bool = False


class Pool(_Step, frozen=True):
    window: Window
    average: bool
    counted: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The padding that counts towards an average: top, left, bottom and right."""


class Pointwise(_Step, frozen=True):
    """An input of one position stands for all positions."""

    formula: Operation


class CopyChannels(_Step, frozen=True):
    """In whole lanes. Several of these may fill one output."""

    source_start: int
    target_start: int
    count: int


Step = ReadImage | Convolution | Pool | Pointwise | CopyChannels


class Result(Struct, frozen=True):
    """A tensor that is handed on as the ONNX graph has it: fp32, channels first."""

    tensor: Tensor
    dimensions: tuple[int, ...]
    """Without the batch."""


class Program(Struct, frozen=True):
    steps: list[Step]
    results: dict[str, Result]


def leaves(formula: Formula) -> list[Tensor | PerChannel | float]:
    if isinstance(formula, Operation):
        return [leaf for operand in formula.operands for leaf in leaves(operand)]
    return [formula]


def pointwise(formula: Operation, output: Tensor) -> Pointwise:
    return Pointwise(tuple(dict.fromkeys(x for x in leaves(formula) if isinstance(x, Tensor))), output, formula)
