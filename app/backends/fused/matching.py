"""Turns as many of an ONNX graph's nodes as it can into steps."""

import contextlib
from collections.abc import Callable, Collection
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ...models.graph.nodes import SHAPE_READERS, attribute, is_operator, opset_of
from .attention import Scores, attend, scaled_by_row, scores_of
from .layers import Layers
from .moves import MOVES, RESHAPES, moved
from .observation import Observation
from .program import Array, Operation, Reduction, Tensor, pointwise
from .views import Unsupported, View, part_of, require

Attributes = dict[str, Any]

# For each operator: its function in kernels/common.cu, and the attributes that follow its inputs, with their defaults.
_FUNCTIONS: dict[str, tuple[str, dict[str, float]]] = {
    "Abs": ("fabsf", {}),
    "Elu": ("elu", {"alpha": 1.0}),
    "Erf": ("erff", {}),
    "Exp": ("expf", {}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("hard_swish", {}),
    "LeakyRelu": ("leaky", {"alpha": 0.01}),
    "Neg": ("multiply", {"factor": -1.0}),
    "PRelu": ("leaky", {}),
    "Relu": ("maximum", {"floor": 0.0}),
    "Sigmoid": ("sigmoid", {}),
    "Softplus": ("softplus", {}),
    "Sqrt": ("sqrtf", {}),
    "Sub": ("subtract", {}),
    "Tanh": ("tanhf", {}),
}
_CHAINS = {"Add": "add", "Sum": "add", "Max": "maximum", "Min": "minimum"}
_REDUCTIONS: dict[str, Reduction] = {
    "GlobalAveragePool": "mean",
    "GlobalMaxPool": "largest",
    "ReduceL2": "length",
    "ReduceMax": "largest",
    "ReduceMean": "mean",
    "ReduceMin": "smallest",
    "ReduceSum": "sum",
}
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


class Matcher:
    """After `match`, `views` holds each of the graph's tensors that the steps of `layers` compute."""

    def __init__(self, model: ModelProto, seen: Observation, image: str, layout: str, further: Collection[str]) -> None:
        """`further` names the inputs whose values may change from batch to batch, while their shapes do not."""
        self._graph = graph = model.graph
        self._seen, self.layers = seen, Layers()
        self._default_softmax_axis = -1 if opset_of(model) >= 13 else 1
        self._makers = {name: node for node in graph.node for name in node.output}
        self._constants = {"", *(weight.name for weight in graph.initializer)}
        self._shared = set(further)
        self._scores: dict[str, Scores] = {}
        self._unscaled: dict[Tensor, tuple[Tensor, float]] = {}
        is_float = any(x.name == image and x.type.tensor_type.elem_type in _FLOAT_TYPES for x in graph.input)
        self._whole_numbers = set() if is_float else {image}
        _, *sides = seen.shapes[image]
        pixels = self.layers.image(*(sides if layout == "nhwc" else [*sides[1:], sides[0]]))
        self.views = {image: pixels if layout == "nhwc" else pixels.rearranged(pixels.offsets.transpose(0, 3, 1, 2))}

    def match(self) -> None:
        handlers: dict[str, Callable[[NodeProto, Attributes], View | Scores]] = {
            **dict.fromkeys(_FUNCTIONS, self._function),
            **dict.fromkeys(_CHAINS, self._chain),
            **dict.fromkeys(_REDUCTIONS, self._reduce),
            **dict.fromkeys(("AveragePool", "MaxPool"), self._pool),
            **dict.fromkeys(("Div", "Mul"), self._scale),
            "BatchNormalization": self._batch_norm,
            "Cast": self._cast,
            "Clip": self._clip,
            "Concat": self._concat,
            "Conv": self._convolution,
            "Gelu": self._gelu,
            "Gemm": self._gemm,
            "LayerNormalization": self._layer_norm,
            "MatMul": self._product,
            "Pow": self._power,
            "Reciprocal": self._reciprocal,
            "Softmax": self._softmax,
            "Where": self._where,
        }
        for node in self._graph.node:
            if not any(name in self._seen.shapes for name in node.output):
                self._note_unvarying(node)
            elif not node.domain:
                attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
                with contextlib.suppress(Unsupported):
                    if node.op_type in MOVES:
                        self._move(node, attributes)
                    elif node.op_type in handlers and not any(node.output[1:]):
                        require(node.op_type == "Cast" or self._whole_numbers.isdisjoint(node.input))
                        self._keep(node.output[0], handlers[node.op_type](node, attributes))

    def has(self, name: str) -> bool:
        return name in self.views or name in self._scores

    def _note_unvarying(self, node: NodeProto) -> None:
        """A shape counts as a constant only where steps compute its tensor, since any other might vary."""
        if self._constants.issuperset(node.input) or (node.op_type in SHAPE_READERS and self.has(node.input[0])):
            self._constants.update(node.output)
        elif all(name in self._constants or name in self._shared for name in node.input):
            self._shared.update(node.output)

    def _keep(self, name: str, value: View | Scores) -> None:
        require(value.shape == self._seen.shapes[name] and all(value.shape))
        if isinstance(value, Scores):
            self._scores[name] = value
        else:
            self.views[name] = value

    def _move(self, node: NodeProto, attributes: Attributes) -> None:
        shapes = [self._seen.shapes.get(name, ()) for name in node.output]
        if node.op_type in RESHAPES and (scores := self._scores.get(node.input[0])):
            return self._keep(node.output[0], scores.reshaped(shapes[0]))
        require(node.input[0] in self.views)
        operands = [self._constant(name) if name else None for name in node.input[1:]]
        parts = moved(node.op_type, self.views[node.input[0]], operands, attributes, shapes)
        if node.input[0] in self._whole_numbers:
            self._whole_numbers.update(node.output)
        for name, part in zip(node.output, parts, strict=False):
            with contextlib.suppress(Unsupported):
                self._keep(name, part)
        return None

    def _cast(self, node: NodeProto, attributes: Attributes) -> View | Scores:
        require(attributes["to"] in _FLOAT_TYPES)
        return self._scores.get(node.input[0]) or self._view(node.input[0])

    def _concat(self, node: NodeProto, attributes: Attributes) -> View:
        parts = [self._view(name) for name in node.input]
        largest = max(parts, key=lambda part: part.offsets.size)
        if all(part.tensor == largest.tensor for part in parts):
            return part_of(largest.tensor, np.concatenate([part.offsets for part in parts], attributes["axis"]))
        return self.layers.concatenate(parts, attributes["axis"], largest.channel_axis())

    def _function(self, node: NodeProto, attributes: Attributes) -> View:
        function, defaults = _FUNCTIONS[node.op_type]
        settings = [float(attributes.get(name, default)) for name, default in defaults.items()]
        return self.layers.apply(function, *map(self._operand, node.input), *settings)

    def _chain(self, node: NodeProto, attributes: Attributes) -> View | Scores:
        first, *rest = sorted(node.input, key=self._constants.__contains__)
        if node.op_type == "Add" and (scores := self._scores.get(first)):
            return scores.plus(self._constant(rest[0]))
        return reduce(partial(self.layers.apply, _CHAINS[node.op_type]), map(self._operand, rest), self._view(first))

    def _scale(self, node: NodeProto, attributes: Attributes) -> View | Scores:
        divides = node.op_type == "Div"
        if divides and (normed := self._spelt_out_norm(node)):
            return normed
        name, other = node.input if divides else sorted(node.input, key=self._constants.__contains__)
        number = self._number(other)
        if name in self._scores and number is None and not divides:
            return scaled_by_row(self.layers, self._scores[name], self._constant(other))
        if not number or self._seen.shapes.get(name) != self._seen.shapes[node.output[0]]:
            return self.layers.apply("divide" if divides else "multiply", *map(self._operand, node.input))
        factor = 1 / number if divides else number
        if scores := self._scores.get(name):
            return scores.times(factor)
        # All of the tensor is scaled, so that attention can read its queries and keys unscaled where they lie.
        view = self._view(name)
        output = self.layers.new_tensor(*view.tensor.shape)
        self.layers.steps.append(pointwise(Operation("multiply", (view.tensor, factor)), output))
        self._unscaled[output] = view.tensor, factor
        return view._replace(tensor=output)

    def _clip(self, node: NodeProto, attributes: Attributes) -> View:
        largest = float(np.finfo(np.float32).max)
        low = self._optional(node, 1, attributes.get("min", -largest)).astype(float).clip(-largest, largest)
        high = self._optional(node, 2, attributes.get("max", largest)).astype(float).clip(-largest, largest)
        return self.layers.apply("clip", self._view(node.input[0]), low.item(), high.item())

    def _gelu(self, node: NodeProto, attributes: Attributes) -> View:
        function = "gelu_by_tanh" if attributes.get("approximate") == b"tanh" else "gelu"
        return self.layers.apply(function, self._view(node.input[0]))

    def _power(self, node: NodeProto, attributes: Attributes) -> View:
        function = {2.0: "square", 3.0: "cube", 0.5: "sqrtf"}.get(self._number(node.input[1]) or 0, "")
        require(function)
        return self.layers.apply(function, self._view(node.input[0]))

    def _reciprocal(self, node: NodeProto, attributes: Attributes) -> View:
        return self.layers.apply("divide", 1.0, self._view(node.input[0]))

    def _batch_norm(self, node: NodeProto, attributes: Attributes) -> View:
        view = self._view(node.input[0])
        gain, shift, mean, variance = (self._constant(name).astype(np.float64) for name in node.input[1:])
        require(gain.ndim == 1 and not attributes.get("training_mode"))
        factor, per_channel = (
            gain / np.sqrt(variance + attributes.get("epsilon", 1e-5)),
            [-1] + [1] * len(view.shape[2:]),
        )
        scaled = self.layers.apply("multiply", view, factor.reshape(per_channel))
        return self.layers.apply("add", scaled, (shift - mean * factor).reshape(per_channel))

    def _layer_norm(self, node: NodeProto, attributes: Attributes) -> View:
        view = self._view(node.input[0])
        rows = view.rearranged(view.offsets.reshape(*view.shape[: attributes.get("axis", -1)], -1))
        normed = self.layers.norm(rows, -1, attributes.get("epsilon", 1e-5))
        normed = normed.rearranged(normed.offsets.reshape(view.shape))
        for function, name in zip(("multiply", "add"), filter(None, node.input[1:]), strict=False):
            normed = self.layers.apply(function, normed, self._operand(name))
        return normed

    def _spelt_out_norm(self, division: NodeProto) -> View | None:
        """Find (x - mean) / sqrt(variance + epsilon), as opsets before 17 spell it. Its squares overflow fp16."""

        def maker(name: str, *operators: str) -> NodeProto:
            require(is_operator(self._makers.get(name), *operators))
            return self._makers[name]

        def mean_of(name: str) -> tuple[str, list[int]]:
            mean = maker(name, "ReduceMean")
            require(attribute(mean, "keepdims", 1))
            return mean.input[0], self._axes(mean)

        def centred(name: str) -> tuple[str, list[int]]:
            source, mean = maker(name, "Sub").input
            require(mean_of(mean)[0] == source)
            return mean_of(mean)

        with contextlib.suppress(Unsupported):
            source, axes = centred(division.input[0])
            total = maker(maker(division.input[1], "Sqrt").input[0], "Add")
            variance, epsilon = sorted(total.input, key=self._constants.__contains__)
            squares, averaged = mean_of(variance)
            require(centred(self._base_of_square(squares)) == (source, axes) and averaged == axes and len(axes) == 1)
            if (number := self._number(epsilon)) is not None:
                return self.layers.norm(self._view(source), axes[0], number)
        return None

    def _base_of_square(self, name: str) -> str:
        """Return the tensor of which this one is the square, or else an empty name."""
        if not is_operator(self._makers.get(name), "Pow", "Mul"):
            return ""
        base, other = (square := self._makers[name]).input
        is_square = self._number(other) == 2 if square.op_type == "Pow" else other == base
        return base if is_square and self._seen.shapes.get(base) == self._seen.shapes.get(name) else ""

    def _convolution(self, node: NodeProto, attributes: Attributes) -> View:
        view, weights = self._view(node.input[0]), self._constant(node.input[1])
        bias = self._optional(node, 2, np.zeros(len(weights)))
        return self.layers.convolution(view, self._seen.shapes[node.output[0]], weights, bias, attributes)

    def _pool(self, node: NodeProto, attributes: Attributes) -> View:
        view, shape = self._view(node.input[0]), self._seen.shapes[node.output[0]]
        return self.layers.pool(view, shape, attributes, average=node.op_type == "AveragePool")

    def _reduce(self, node: NodeProto, attributes: Attributes) -> View:
        view, axes, shape = self._view(node.input[0]), self._axes(node), self._seen.shapes[node.output[0]]
        kind, base = _REDUCTIONS[node.op_type], self.views.get(self._base_of_square(node.input[0]))
        if base is None or kind not in ("mean", "sum"):
            return self.layers.reduce(view, axes, shape, kind)
        # Squares overflow fp16 from 256 on, so the length is stored, and is squared in the formula that reads it.
        total = self.layers.apply("square", self.layers.reduce(base, axes, shape, "length"))
        return total if kind == "sum" else self.layers.apply("multiply", total, total.offsets.size / base.offsets.size)

    def _gemm(self, node: NodeProto, attributes: Attributes) -> View:
        require(not attributes.get("transA"))
        matrix, alpha = self._constant(node.input[1]), attributes.get("alpha", 1)
        matrix = matrix if attributes.get("transB") else matrix.T
        scaled = matrix if alpha == 1 else matrix * alpha
        product = self.layers.linear(self._view(node.input[0]), -1, scaled, np.zeros(len(matrix)))
        return self.layers.apply("add", product, self._optional(node, 2, 0.0) * attributes.get("beta", 1))

    def _product(self, node: NodeProto, attributes: Attributes) -> View | Scores:
        (first, second), shape = node.input, self._seen.shapes[node.output[0]]
        if shares := self._scores.get(first):
            return attend(self.layers, shares, self._view(second), shape)
        if second in self._constants and (matrix := self._constant(second)).ndim == 2:
            return self.layers.linear(self._view(first), -1, matrix.T, np.zeros(matrix.shape[1]))
        scale, views = 1.0, []
        for view in map(self._view, node.input):
            tensor, factor = self._unscaled.get(view.tensor, (view.tensor, 1.0))
            views.append(view._replace(tensor=tensor))
            scale *= factor
        return scores_of(views[0], views[1], shape, scale)

    def _softmax(self, node: NodeProto, attributes: Attributes) -> Scores:
        require(node.input[0] in self._scores)
        scores = self._scores[node.input[0]]
        axis = attributes.get("axis", self._default_softmax_axis)
        require(not scores.after_softmax and axis in (-1, len(scores.shape) - 1))
        return scores._replace(after_softmax=True)

    def _where(self, node: NodeProto, attributes: Attributes) -> Scores:
        """PyTorch's exporter zeroes the NaN of a row that is all masked, and here no mask is infinite."""
        test, _, shares = node.input
        is_guard = is_operator(self._makers.get(test), "IsNaN") and self._makers[test].input[0] == shares
        require(is_guard and shares in self._scores)
        return self._scores[shares]

    def _axes(self, node: NodeProto) -> list[int]:
        require(node.input[0] in self.views)
        rank = len(self._seen.shapes[node.input[0]])
        default = range(2, rank) if node.op_type.startswith("Global") else attribute(node, "axes", [])
        axes = sorted(axis % rank for axis in self._optional(node, 1, np.array(default, int)).tolist())
        require(axes)
        return axes

    def _operand(self, name: str) -> View | Array:
        return self._constant(name) if name in self._constants else self._view(name)

    def _view(self, name: str) -> View:
        if name in self.views:
            return self.views[name]
        require(name in self._constants or name in self._shared)
        return self.layers.shared(self._seen.values[name], follows=name * (name in self._shared))

    def _constant(self, name: str) -> Array:
        require(name in self._constants and isinstance(self._seen.values.get(name), np.ndarray))
        return self._seen.values[name]

    def _optional(self, node: NodeProto, place: int, default: Array | float) -> Array:
        return self._constant(node.input[place]) if any(node.input[place : place + 1]) else np.asarray(default)

    def _number(self, name: str) -> float | None:
        values = self._constant(name) if name in self._constants else np.zeros(0)
        return float(values.item()) if values.size == 1 and np.isfinite(values).all() else None
