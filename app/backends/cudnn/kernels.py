"""The source of a program's kernels, and the arguments with which each step calls its own."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from .program import (
    IMAGE_LANES,
    LANES,
    CopyChannels,
    Formula,
    Operation,
    PerChannel,
    Pointwise,
    Pool,
    Program,
    ReadImage,
    Tensor,
    leaves,
    padded,
)

_POINTWISE = """(unsigned count, Lanes* out, {parameters}, unsigned positions, unsigned groups, unsigned channels) {{
    EACH_ITEM {{
        const unsigned group = at % groups, of_image = at / groups / positions * groups + group;
        {loads}
        Lanes result;
        EACH_LANE result.bits[lane] = group * 8 + lane < channels ? to_half({formula}) : 0;
        out[at] = result;
    }}
}}
"""


class Call(NamedTuple):
    """A kernel takes the number of items in the batch, then where to write, where to read, and the numbers."""

    kernel: str
    items_per_image: int
    reads: tuple[Tensor | PerChannel | None, ...]
    """None is the model's input."""
    numbers: tuple[int, ...]


def kernel_source(program: Program) -> str:
    formulas = dict(_pointwise_kernel(step) for step in program.steps if isinstance(step, Pointwise))
    written = "".join(f"KERNEL {name}{text}" for name, text in formulas.items())
    return Path(__file__).with_name("kernels.cu").read_text() + written


def step_call(step: ReadImage | Pool | CopyChannels | Pointwise) -> Call:
    output = step.output
    count, positions, groups = output.stored_values // LANES, output.height * output.width, _groups(output.channels)
    if isinstance(step, ReadImage):
        groups = output.stored_channels // IMAGE_LANES
        return Call("read_image", positions * groups, (None,), (*output.sides, groups, *step.image, *step.pads))
    if isinstance(step, Pointwise):
        return Call(_pointwise_kernel(step)[0], count, _reads(step), (positions, groups, output.channels))
    (source,) = step.inputs
    if isinstance(step, Pool):
        window = (*step.window.size, *step.window.strides, *step.window.pads)
        return Call(
            "pool", count, (source,), (*output.sides, groups, *source.sides, *window, step.average, *step.counted)
        )
    channels = (step.count, output.channels, step.target_start, source.channels, step.source_start)
    return Call("copy_channels", positions * _groups(step.count), (source,), tuple(map(_groups, channels)))


def result_call(tensor: Tensor) -> Call:
    positions = tensor.height * tensor.width
    return Call(
        "write_result", positions * tensor.channels, (tensor,), (positions, tensor.channels, tensor.stored_channels)
    )


def _groups(channels: int) -> int:
    return padded(channels) // LANES


def _reads(step: Pointwise) -> tuple[Tensor | PerChannel, ...]:
    return tuple(dict.fromkeys(leaf for leaf in leaves(step.formula) if not isinstance(leaf, float)))


def _pointwise_kernel(step: Pointwise) -> tuple[str, str]:
    """Its name and the rest of its text, which steps of any shape share."""
    reads = _reads(step)

    def spelt(formula: Formula) -> str:
        if isinstance(formula, Operation):
            return f"{formula.function}({', '.join(map(spelt, formula.operands))})"
        if isinstance(formula, float):
            return f"{formula:.9e}f"
        place = reads.index(formula)
        return f"to_float(v{place}.bits[lane])" if isinstance(formula, Tensor) else f"v{place}.values[lane]"

    parameters, loads = [], []
    for place, read in enumerate(reads):
        if isinstance(read, Tensor):
            kind, index = "Lanes", "at" if read.shape == step.output.shape else "of_image"
        else:
            kind, index = "Floats", "group"
        parameters.append(f"const {kind}* in{place}")
        loads.append(f"const {kind} v{place} = in{place}[{index}];")
    text = _POINTWISE.format(parameters=", ".join(parameters), loads=" ".join(loads), formula=spelt(step.formula))
    return f"pointwise_{hashlib.sha256(text.encode()).hexdigest()[:16]}", text
