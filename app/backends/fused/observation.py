"""What one run on the CPU shows of a graph: its tensors' shapes, and the values that no image changes."""

from collections.abc import Mapping
from typing import NamedTuple

from onnx import ModelProto, numpy_helper

from ...models.graph.edits import run_to_see, split_off_weights
from ...models.graph.nodes import dependants
from .program import Array


class Observation(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    """The shape of each tensor that depends on the image's values."""
    values: dict[str, Array]
    """The weights, and every other tensor that is combined with one of those."""


def observe(model: ModelProto, image: str, feed: Mapping[str, Array]) -> Observation:
    varying = dependants(model.graph.node, [image])
    read = {name for node in model.graph.node if not varying.isdisjoint(node.output) for name in node.input if name}
    values = {**{weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}, **feed}
    light, _ = split_off_weights(model)
    inputs = {entry.name: values[entry.name] for entry in light.graph.input}
    computed, shapes = run_to_see(light, inputs, sorted(read - varying - values.keys()), sorted(varying))
    del values[image]
    return Observation(shapes, values | computed)
