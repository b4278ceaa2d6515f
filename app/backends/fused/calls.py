"""The kernel for each of our own steps, written out with that step's sizes, and what it is called with."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .fusion import MOST_OPERANDS
from .program import (
    LANES,
    Attention,
    Constant,
    Data,
    Depthwise,
    Formula,
    Gather,
    Norm,
    Operation,
    Pointwise,
    Pool,
    ProgramOutput,
    ReadImage,
    Reduce,
    Tensor,
    Window,
    leaves,
)
from .tiles import choose_tile

ADDRESSES = 4 + 2 * MOST_OPERANDS
"""How many addresses a kernel's one argument holds."""
KERNELS = Path(__file__).with_name("kernels")

_FILES = ("common", "plain", "sums", "depthwise", "attention")
_THREADS = 256
_QUERIES_A_WARP, _MOST_ATTENTION_WARPS = 16, 8
_REGISTERS, _FEWEST_REGISTERS = 65536, 64
_REDUCTIONS = ("mean", "sum", "largest", "smallest", "length")

OwnStep = ReadImage | Gather | Depthwise | Norm | Attention | Pool | Reduce | Pointwise
Read = Tensor | Data


class Call(NamedTuple):
    kernel: str
    source: str
    blocks: int
    """How many blocks one image takes."""
    threads: int
    reads: Sequence[Read]
    """What its addresses point to, after that of its output."""


def kernel_source(calls: Iterable[Call], value_bytes: int) -> str:
    """Return all that these calls need, except `intrinsics.cu`."""
    definitions = f"#define IN_HALF {int(value_bytes == 2)}\n#define ADDRESSES {ADDRESSES}\n"
    templates = "".join((KERNELS / f"{name}.cu").read_text() for name in _FILES)
    return definitions + templates + "".join(dict.fromkeys(call.source for call in calls))


def step_call(step: OwnStep, value_bytes: int) -> Call:
    output = step.output
    shape = _shape_of(output)
    match step:
        case ReadImage():
            return _for_items("read_image", output.positions, step.inputs, shape | {"LANES": output.lanes})
        case Gather(inputs=[source], run=run):
            runs = {"RUN": run, "SOURCE_RUNS": source.stored_values // run, "TARGET_RUNS": output.stored_values // run}
            return _for_items("gather", len(step.pairs.values), [source, step.pairs], runs)
        case Pool():
            counted = zip(("COUNTED_TOP", "COUNTED_LEFT", "COUNTED_BOTTOM", "COUNTED_RIGHT"), step.counted, strict=True)
            sizes = shape | _window_sizes(step.window) | dict(counted) | {"AVERAGE": int(step.average)}
            return _for_items("pool", output.stored_values // LANES, step.inputs, sizes)
        case Pointwise():
            return _pointwise(step, shape)
        case Reduce():
            return _reduce(step)
        case Norm():
            return _norm(step, shape)
        case Depthwise():
            return _depthwise(step, shape, value_bytes)
    assert isinstance(step, Attention)
    return _attention(step)


def result_call(result: ProgramOutput) -> Call:
    sizes = {"SOURCE_VALUES": result.tensor.stored_values}
    return _for_items("write_result", result.offsets.values.size, [result.tensor, result.offsets], sizes)


def _pointwise(step: Pointwise, shape: dict[str, int]) -> Call:
    operands = [*dict.fromkeys(leaf for leaf in leaves(step.formula) if not isinstance(leaf, float))]
    loads, values = [], dict[Tensor | Constant, str]()
    for place, operand in enumerate(operands, 1):
        rows = operand.positions if isinstance(operand, Tensor) else len(operand.data.values)
        index, count = ("at", "ITEMS") if rows > 1 else ("group", "GROUPS")
        if isinstance(operand, Tensor) and operand.channels < step.output.channels:
            position = "at / GROUPS" if rows > 1 else "0"
            loads.append(f"const float v{place} = to_float(of_image<Lanes>(a, {place}, {rows})[{position}].values[0]);")
            values[operand] = f"v{place}"
        elif isinstance(operand, Tensor):
            loads.append(f"const Lanes v{place} = of_image<Lanes>(a, {place}, {count})[{index}];")
            values[operand] = f"to_float(v{place}.values[lane])"
        else:
            loads.append(f"const Floats v{place} = ((const Floats*)a.at[{place}])[{index}];")
            values[operand] = f"v{place}.values[lane]"
    body = f"{' '.join(loads)} Floats y; EACH_LANE y.values[lane] = {_spelt(step.formula, values.__getitem__)};"
    formula = f"static INLINE Floats formula(const Arguments& a, unsigned at, unsigned group) {{ {body} return y; }}"
    reads = [operand.data if isinstance(operand, Constant) else operand for operand in operands]
    return _for_items("pointwise", step.output.stored_values // LANES, reads, shape, formula)


def _reduce(step: Reduce) -> Call:
    sizes = _shape_of(step.inputs[0]) | {"KIND": _REDUCTIONS.index(step.kind)}
    if step.over_channels:
        return _for_positions("reduce_channels", step.inputs, sizes)
    down = min(128, _power_of_two(sizes["POSITIONS"] / 8))
    across = min(sizes["GROUPS"], max(4, _THREADS // down))
    sizes |= {"DOWN": down, "ACROSS": across}
    return _call("reduce_positions", math.ceil(sizes["GROUPS"] / across), down * across, step.inputs, sizes)


def _norm(step: Norm, shape: dict[str, int]) -> Call:
    reads: list[Read] = [*step.inputs]
    after = _function_of_one_value("after", step.after, reads)
    return _for_positions("layer_norm", reads, {**shape, "EPSILON": float(step.epsilon)}, after)


def _depthwise(step: Depthwise, shape: dict[str, int], value_bytes: int) -> Call:
    reads: list[Read] = [*step.inputs, step.weights, step.bias]
    tile = choose_tile(step.window, shape["GROUPS"], value_bytes)
    sizes = shape | _window_sizes(step.window) | {"HAS_BEFORE": int(bool(step.before))}
    sizes |= {"TILE_ROWS": tile.rows, "STRIPS": tile.strips, "STRIP": tile.strip, "DEPTH": tile.depth}
    functions = _function_of_one_value("before", step.before, reads) + _function_of_one_value(
        "after", step.after, reads
    )
    return _call("depthwise", tile.blocks, tile.threads, reads, sizes, functions)


def _attention(step: Attention) -> Call:
    warps = math.ceil(step.queries / _QUERIES_A_WARP)
    splits = math.ceil(warps / _MOST_ATTENTION_WARPS)
    roles = ("OUTPUT_VALUES", "QUERY_VALUES", "KEY_VALUES", "VALUE_VALUES")
    sizes: dict[str, float] = {
        role: x.stored_values for role, x in zip(roles, (step.output, *step.inputs), strict=True)
    }
    sizes |= {"QUERIES": step.queries, "KEYS": step.keys, "DEPTH": step.depth, "VALUE_DEPTH": step.value_depth}
    sizes |= {"SPLITS": splits, "SCALE": step.scale / math.log(2), "HAS_BIAS": int(bool(step.biases))}
    reads: list[Read] = [*step.inputs, step.places, *([step.biases] if step.biases else [])]
    # Even a lone query has several warps, which share the loading of its keys.
    threads = 32 * max(math.ceil(warps / splits), min(4, math.ceil(step.keys / _QUERIES_A_WARP)))
    # Left alone, the compiler takes so many registers that too few blocks fit on a multiprocessor.
    registers = max(_FEWEST_REGISTERS, step.depth + step.value_depth)
    sizes["RESIDENT"] = max(1, _REGISTERS // registers // threads)
    return _call("attention", len(step.places.values) * splits, threads, reads, sizes)


def _function_of_one_value(name: str, formula: Operation | None, reads: list[Read]) -> str:
    """Return it in C++, and add its constants to `reads`."""

    def operand(leaf: Tensor | Constant) -> str:
        if isinstance(leaf, Tensor):
            return "x"
        if leaf.data not in reads:
            reads.append(leaf.data)
        return f"((const Floats*)a.at[{reads.index(leaf.data) + 1}])[group].values[lane]"

    value = _spelt(formula, operand) if formula else "x"
    return f"static INLINE float {name}(const Arguments& a, float x, int group, int lane) {{ return {value}; }}"


def _spelt(formula: Formula, operand: Callable[[Tensor | Constant], str]) -> str:
    if isinstance(formula, Operation):
        return f"{formula.function}({', '.join(_spelt(each, operand) for each in formula.operands)})"
    return f"{formula:.9e}f" if isinstance(formula, float) else operand(formula)


def _shape_of(tensor: Tensor) -> dict[str, int]:
    return {"CHANNELS": tensor.channels, "GROUPS": tensor.stored_channels // LANES, "POSITIONS": tensor.positions}


def _window_sizes(window: Window) -> dict[str, int]:
    names = "HEIGHT WIDTH OUT_HEIGHT OUT_WIDTH ROWS COLUMNS STRIDE_Y STRIDE_X TOP LEFT GAP_Y GAP_X"
    pairs = (window.sides, window.output_sides, window.size, window.strides, window.pads, window.dilations)
    return dict(zip(names.split(), (size for pair in pairs for size in pair), strict=True))


def _power_of_two(at_least: float) -> int:
    return 1 << (math.ceil(at_least) - 1).bit_length()


def _for_items(template: str, items: int, reads: Sequence[Read], sizes: Mapping[str, float], code: str = "") -> Call:
    return _call(template, math.ceil(items / _THREADS), _THREADS, reads, {**sizes, "ITEMS": items}, code)


def _for_positions(template: str, reads: Sequence[Read], sizes: Mapping[str, float], code: str = "") -> Call:
    """Return the call of a kernel in which several threads of a warp share each position."""
    sharing, threads = min(32, _power_of_two(sizes["GROUPS"] / 4)), _THREADS // 2
    blocks = math.ceil(sizes["POSITIONS"] * sharing / threads)
    return _call(template, blocks, threads, reads, {**sizes, "SHARING": sharing}, code)


def _call(
    template: str, blocks: int, threads: int, reads: Sequence[Read], sizes: Mapping[str, float], code: str = ""
) -> Call:
    members = "".join(
        f"static constexpr float {name} = {value:.9e}f; "
        if isinstance(value, float)
        else f"static constexpr int {name} = {value}; "
        for name, value in {**sizes, "THREADS": threads}.items()
    )
    name = f"{template}_{hashlib.sha256((members + code).encode()).hexdigest()[:16]}"
    bounds = f"{threads}, {sizes['RESIDENT']}" if "RESIDENT" in sizes else threads
    entry = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(const Arguments a)'
    source = f"struct S_{name} {{ {members}{code} }};\n{entry} {{ {template}<S_{name}>(a); }}\n"
    return Call(name, source, blocks, threads, reads)
