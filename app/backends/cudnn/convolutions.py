"""The steps for one convolution: its weights as cuDNN wants them, and whatever must come before or after it."""

from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from .program import (
    IMAGE_LANES,
    LANES,
    Convolution,
    Operation,
    Pair,
    PerChannel,
    Pool,
    ReadImage,
    Step,
    Tensor,
    Window,
    padded,
    pointwise,
)

Array = NDArray[Any]

IMAGE = "/image"
"""The name of the model's input, once it is padded to whole lanes."""


class Unsupported(Exception):
    """No step does what this node does."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def per_channel(values: Array) -> PerChannel:
    return PerChannel(_filled_up(values, (padded(len(values)),), np.float32))


def convolution_steps(
    source: Tensor, output: Tensor, weights: Array, bias: Array, window: Window, end_pads: Pair
) -> list[Step]:
    """`weights` are in ONNX's order."""
    steps: list[Step] = []
    groups = source.channels // weights.shape[1]
    height, width = (side + a + b for side, a, b in zip(source.sides, window.pads, end_pads, strict=True))
    framed = replace(source, name=f"{output.name}/padded", height=height, width=width)
    uneven = window.pads != end_pads
    if source.name == IMAGE and groups == 1 and window.size != (1, 1):
        copy = replace(framed if uneven else source, name=framed.name, lanes=IMAGE_LANES)
        steps.append(ReadImage((), copy, source.sides, window.pads if uneven else (0, 0)))
    elif uneven:
        # The average of one value, where padding counts, is that value or zero.
        steps.append(Pool((source,), framed, Window(pads=window.pads), True, (*window.pads, *end_pads)))
    if uneven:
        window = replace(window, pads=(0, 0))
    inputs = (steps[0].output if steps else source,)

    if groups == 1:
        depth = inputs[0].stored_channels
    elif groups == source.channels == output.channels:
        groups, depth = padded(groups), 1
    else:
        require(source.channels % LANES == 0 and output.channels % LANES == 0)
        depth = weights.shape[1]
    stored = _filled_up(weights.transpose(0, 2, 3, 1), (output.stored_channels, *window.size, depth), np.float16)
    if groups == 1:
        stored_bias = _filled_up(bias, (output.stored_channels,), np.float16)
        return [*steps, Convolution(inputs, output, window, groups, stored, stored_bias)]
    # cuDNN's quick kernels for groups fuse nothing, so the bias joins the activation's pass.
    bare = replace(output, name=f"{output.name}/without_bias")
    steps.append(Convolution(inputs, bare, window, groups, stored, None))
    return [*steps, pointwise(Operation("add", (bare, per_channel(bias))), output)]


def _filled_up(values: Array, shape: tuple[int, ...], dtype: type[np.floating[Any]]) -> bytes:
    stored = np.zeros(shape, dtype)
    # What overflows here fails the check against the CPU.
    with np.errstate(over="ignore"):
        stored[tuple(map(slice, values.shape))] = values
    return stored.tobytes()
