"""From an ONNX file to a program, and to small models of what the program leaves to ONNX Runtime."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, helper
from onnx.shape_inference import infer_shapes

from ...models.graph.edits import model_of_nodes, split_off_weights
from ...models.graph.nodes import has_subgraph, load_inlined, makers_of
from .fusion import fuse
from .matching import Matcher
from .observation import observe
from .program import (
    HANDED_OVER,
    Array,
    Convolution,
    Data,
    Depthwise,
    Linear,
    Program,
    ProgramOutput,
    ValueType,
    following_constants,
)
from .views import Unsupported

# ONNX Runtime runs a tail in the file's own precision, so a large one would be slower than its form of the whole.
_LARGEST_TAIL_SHARE = 0.1


class Task(NamedTuple):
    image: str
    layout: str
    outputs: Sequence[str]
    steady_inputs: Collection[str]
    """The further inputs whose shapes never change."""
    value_type: ValueType


class Translated(NamedTuple):
    program: Program
    tail: ModelProto | None
    """It makes the remaining outputs from the program's results."""
    side: ModelProto | None
    """It makes those constants of the program that follow the further inputs."""


def translate(path: Path, task: Task, feed: Mapping[str, Array]) -> Translated:
    """Translate a model, given inputs for one image. Raise Unsupported unless nearly all of its nodes have steps."""
    model = load_inlined(path, with_weights=True)
    if has_subgraph(model.graph):
        raise Unsupported("its graph has branches or loops")
    seen = observe(model, task.image, feed)
    matcher = Matcher(model, seen, task.image, task.layout, task.steady_inputs)
    matcher.match()

    given = {name: view for name, view in matcher.views.items() if view.shape[:1] == (1,) or name in task.outputs}
    rest, needed = makers_of(model.graph.node, task.outputs, given)
    sizes = {name: math.prod(shape) for name, shape in seen.shapes.items()}
    left = sum(sizes.get(name, 0) for node in rest for name in node.output)
    if left > _LARGEST_TAIL_SHARE * sum(sizes.values()) or any(node.op_type == "Conv" for node in rest):
        first = next((x for x in rest if x.output[0] in sizes and not matcher.has(x.output[0])), rest[-1])
        raise Unsupported(f"we have no kernel for its node {first.name or first.output[0]!r} ({first.op_type})")
    results = {
        name: ProgramOutput(given[name].tensor, Data(given[name].offsets)) for name in sorted(needed & given.keys())
    }
    program = fuse(Program(matcher.layers.steps, results, task.value_type))
    if not any(isinstance(step, Convolution | Depthwise | Linear) for step in program.steps):
        raise Unsupported("it has no layers to fuse")
    following = sorted(following_constants(program))
    side = model_of_nodes(model, makers_of(model.graph.node, following)[0], following) if following else None
    return Translated(program, _tail(model, program, rest, task) if rest else None, side)


def _tail(model: ModelProto, program: Program, nodes: list[NodeProto], task: Task) -> ModelProto:
    """Each of its inputs is a result in fp32, with `HANDED_OVER` behind its name."""
    read = sorted({name for node in nodes for name in node.input} & program.results.keys())
    typed = infer_shapes(split_off_weights(model)[0]).graph
    types = {entry.name: entry.type.tensor_type.elem_type for entry in (*typed.input, *typed.value_info, *typed.output)}
    casts = [helper.make_node("Cast", [x + HANDED_OVER], [x], to=types.get(x) or TensorProto.FLOAT) for x in read]
    shapes = {name + HANDED_OVER: (None, *program.results[name].offsets.values.shape[1:]) for name in read}
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    outputs = (name for name in task.outputs if name not in program.results)
    return model_of_nodes(model, [*casts, *nodes], outputs, inputs)
