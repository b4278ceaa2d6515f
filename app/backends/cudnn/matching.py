"""Turns as much of an ONNX graph as it can into steps. The graph has fixed shapes, and its constants are folded."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from .convolutions import IMAGE, Array, Unsupported, convolution_steps, per_channel, require
from .program import (
    LANES,
    CopyChannels,
    Formula,
    Operation,
    Pair,
    Pool,
    ReadImage,
    Result,
    Step,
    Tensor,
    Window,
    pointwise,
)

# For each operator: its function in kernels.cu, and the attributes that follow its inputs, with their defaults.
_FUNCTIONS: dict[str, tuple[str, dict[str, float]]] = {
    "Add": ("add", {}),
    "Sub": ("subtract", {}),
    "Mul": ("multiply", {}),
    "Div": ("divide", {}),
    "Relu": ("maximum", {"floor": 0.0}),
    "LeakyRelu": ("leaky", {"alpha": 0.01}),
    "PRelu": ("leaky", {}),
    "Sigmoid": ("sigmoid", {}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("hard_swish", {}),
    "Tanh": ("tanhf", {}),
    "Erf": ("erff", {}),
}
# One thread averages a window alone, so a larger map is averaged in two steps.
_LARGEST_WINDOW = 64


class Matcher:
    """After `match`, `values` holds each of the graph's tensors that `steps` compute."""

    def __init__(self, graph: GraphProto, image: str, layout: str) -> None:
        self._graph = graph
        self._constants = {weight.name: weight for weight in graph.initializer}
        types = {entry.name: entry.type.tensor_type for entry in (*graph.input, *graph.value_info, *graph.output)}
        self._shapes = {
            name: tuple(side.dim_value for side in kind.shape.dim)
            for name, kind in types.items()
            if kind.elem_type == TensorProto.FLOAT
        }
        self._batch, *sides = self._shapes[image]
        height, width = sides[1:] if layout == "nchw" else sides[:2]
        pixels = Tensor(IMAGE, height, width, 3)
        self.steps: list[Step] = [ReadImage((), pixels, pixels.sides)]
        self.values = {image: Result(pixels, pixels.shape)} if layout == "nchw" else {}
        # Keras' graphs have their maps like this between convolutions. Few operators may read these.
        self._channels_last = {image: pixels} if layout == "nhwc" else {}

    def match(self) -> None:
        handlers: dict[str, Callable[[NodeProto, dict[str, Any]], None]] = {
            **dict.fromkeys(_FUNCTIONS, self._function),
            **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Identity"), self._reshape),
            **dict.fromkeys(("MaxPool", "AveragePool"), self._pool),
            **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceMean"), self._global_pool),
            **dict.fromkeys(("Gemm", "MatMul"), self._linear),
            "BatchNormalization": self._batch_norm,
            "Clip": self._clip,
            "Concat": self._concat,
            "Conv": self._convolution,
            "Split": self._split,
            "Transpose": self._transpose,
        }
        for node in self._graph.node:
            if not node.domain and node.op_type in handlers and (len(node.output) == 1 or node.op_type == "Split"):
                with contextlib.suppress(Unsupported):
                    handlers[node.op_type](node, {x.name: helper.get_attribute_value(x) for x in node.attribute})

    def _convolution(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        source, output, weights = self._map(node.input[0]), self._new(node.output[0]), self._constant(node, 1)
        bias = self._constant(node, 2, np.zeros(output.channels))
        window, end_pads = _window(weights.shape[2:], attributes, source, output)
        self._emit(output, *convolution_steps(source, output, weights, bias, window, end_pads))

    def _linear(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        """A convolution of one position, whose channels are all that the source stores."""
        value, output, matrix = self._value(node.input[0]), self._new(node.output[0]), self._constant(node, 1)
        bias = self._constant(node, 2, np.zeros(1)) * attributes.get("beta", 1)
        require(len(value.dimensions) == 1 and matrix.ndim == 2 and not attributes.get("transA"))
        require(bias.ndim < 2 or len(bias) == 1)
        rows = (matrix if attributes.get("transB") else matrix.T) * attributes.get("alpha", 1)
        by_position = rows.reshape(-1, *value.tensor.shape).transpose(0, 2, 3, 1)
        weights = np.pad(by_position, [(0, 0)] * 3 + [(0, -value.tensor.channels % LANES)]).reshape(len(rows), -1, 1, 1)
        source = Tensor(value.tensor.name, 1, 1, value.tensor.stored_values)
        bias = np.broadcast_to(bias.ravel(), output.channels)
        self._emit(output, *convolution_steps(source, output, weights, bias, Window(), (0, 0)))

    def _pool(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        source, output = self._map(node.input[0]), self._new(node.output[0])
        window, end_pads = _window(attributes["kernel_shape"], attributes, source, output)
        # Runtimes differ on whether a last window that begins in the padding is kept.
        starts = zip(output.sides, window.strides, window.pads, source.sides, strict=True)
        require(window.dilations == (1, 1) and all((n - 1) * stride - pad < side for n, stride, pad, side in starts))
        counted = (*window.pads, *end_pads) if attributes.get("count_include_pad") else (0, 0, 0, 0)
        self._emit(output, Pool((source,), output, window, node.op_type == "AveragePool", counted))

    def _global_pool(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        name, output, average = node.input[0], self._new(node.output[0]), "Max" not in node.op_type
        source = self._channels_last.get(name) or self._map(name)
        default = attributes.get("axes", []) if node.op_type == "ReduceMean" else [2, 3]
        axes = sorted(self._constant(node, 1, np.array(default)) % 4)
        require(axes == ([1, 2] if name in self._channels_last else [2, 3]) and output.shape == (source.channels, 1, 1))
        if source.height * source.width > _LARGEST_WINDOW:
            row = Tensor(f"{output.name}/row", 1, source.width, source.channels)
            self.steps.append(Pool((source,), row, Window((source.height, 1)), average))
            source = row
        self._emit(output, Pool((source,), output, Window(source.sides), average))

    def _function(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        function, defaults = _FUNCTIONS[node.op_type]
        settings = [float(attributes.get(name, default)) for name, default in defaults.items()]
        if source := self._channels_last.get(node.input[0]):
            constants = [self._factor(self._constant(node, n), -1, source.channels) for n in range(1, len(node.input))]
            self._channels_last[node.output[0]] = output = Tensor(node.output[0], *source.sides, source.channels)
            self.steps.append(pointwise(Operation(function, (source, *constants, *settings)), output))
        else:
            operands = [self._operand(name, node.output[0]) for name in node.input]
            self._emit_formula(node, Operation(function, (*operands, *settings)))

    def _clip(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        largest = float(np.finfo(np.float32).max)
        low = self._constant(node, 1, np.array(attributes.get("min", -largest))).clip(-largest, largest).item()
        high = self._constant(node, 2, np.array(attributes.get("max", largest))).clip(-largest, largest).item()
        self._emit_formula(node, Operation("clip", (self._tensor(node.input[0]), low, high)))

    def _batch_norm(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        source = self._tensor(node.input[0])
        gain, shift, mean, variance = (self._constant(node, place).astype(np.float64) for place in range(1, 5))
        require(gain.ndim == 1 and not attributes.get("training_mode"))
        factor = gain / np.sqrt(variance + attributes.get("epsilon", 1e-5))
        self._emit_formula(node, Operation("fmaf", (source, per_channel(factor), per_channel(shift - mean * factor))))

    def _concat(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        parts, output = [self._tensor(name) for name in node.input], self._new(node.output[0])
        starts = self._channel_starts(parts, node.output[0], attributes)
        self._emit(output, *(CopyChannels((part,), output, 0, start, part.channels) for part, start in starts))

    def _split(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        source, parts = self._tensor(node.input[0]), [self._new(name) for name in node.output]
        for part, start in self._channel_starts(parts, node.input[0], attributes):
            self._emit(part, CopyChannels((source,), part, start, 0, part.channels))

    def _channel_starts(self, parts: list[Tensor], whole: str, attributes: dict[str, Any]) -> list[tuple[Tensor, int]]:
        require(attributes.get("axis", 0) % len(self._shapes[whole]) == 1)
        require(all(part.channels % LANES == 0 for part in parts[:-1]))
        return [(part, sum(earlier.channels for earlier in parts[:place])) for place, part in enumerate(parts)]

    def _reshape(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        """Nothing moves: `_linear` orders its weights to suit a flattened map."""
        self.values[node.output[0]] = Result(self._value(node.input[0]).tensor, self._dimensions(node.output[0]))

    def _transpose(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        if (source := self._channels_last.get(node.input[0])) and attributes.get("perm") == [0, 3, 1, 2]:
            self.values[node.output[0]] = Result(source, source.shape)
        elif attributes.get("perm") == [0, 2, 3, 1]:
            self._channels_last[node.output[0]] = self._map(node.input[0])

    def _emit_formula(self, node: NodeProto, formula: Operation) -> None:
        step = pointwise(formula, self._new(node.output[0]))
        require(step.inputs)
        self._emit(step.output, step)

    def _emit(self, output: Tensor, *steps: Step) -> None:
        self.steps += steps
        self.values[output.name] = Result(output, self._dimensions(output.name))

    def _operand(self, name: str, result: str) -> Formula:
        output, rank = self._new(result), len(self._shapes[result])
        if name not in self._constants:
            tensor = self._tensor(name)
            require(len(self._shapes[name]) == rank and tensor.shape in (output.shape, (output.channels, 1, 1)))
            return tensor
        return self._factor(numpy_helper.to_array(self._constants[name]), 1 - rank, output.channels)

    def _factor(self, values: Array, axis: int, channels: int) -> Formula:
        """One number, or one for each channel. The channels' axis is counted from the end."""
        require(np.isfinite(values).all())
        if values.size == 1:
            return float(values.item())
        require(values.ndim >= -axis and values.size == values.shape[axis] == channels)
        return per_channel(values.ravel())

    def _constant(self, node: NodeProto, place: int, default: Array | None = None) -> Array:
        name = node.input[place] if place < len(node.input) else ""
        if not name and default is not None:
            return default
        require(name in self._constants)
        return numpy_helper.to_array(self._constants[name])

    def _dimensions(self, name: str) -> tuple[int, ...]:
        shape = self._shapes.get(name, ())
        require(len(shape) > 1 and shape[0] == self._batch and all(shape))
        return shape[1:]

    def _new(self, name: str) -> Tensor:
        channels, *sides = self._dimensions(name)
        require(len(sides) in (0, 2))
        height, width = sides or (1, 1)
        return Tensor(name, height, width, channels)

    def _value(self, name: str) -> Result:
        require(name in self.values)
        return self.values[name]

    def _tensor(self, name: str) -> Tensor:
        """One whose channels are the graph's second axis."""
        tensor = self._value(name).tensor
        require(tensor.shape == self._new(name).shape)
        return tensor

    def _map(self, name: str) -> Tensor:
        require(len(self._dimensions(name)) == 3)
        return self._tensor(name)


def _window(size: Any, attributes: dict[str, Any], source: Tensor, output: Tensor) -> tuple[Window, Pair]:
    """Also gives the padding below and to the right."""
    strides, dilations = attributes.get("strides", (1, 1)), attributes.get("dilations", (1, 1))
    pads, automatic = attributes.get("pads", (0, 0, 0, 0)), attributes.get("auto_pad", b"")
    if automatic.startswith(b"SAME"):
        totals = [
            max(0, (output.sides[i] - 1) * strides[i] + (size[i] - 1) * dilations[i] + 1 - source.sides[i])
            for i in range(2)
        ]
        before = [math.ceil(total / 2) if automatic == b"SAME_LOWER" else total // 2 for total in totals]
        pads = (*before, totals[0] - before[0], totals[1] - before[1])
    return Window(tuple(size), tuple(strides), tuple(pads[:2]), tuple(dilations)), tuple(pads[2:])
