"""Opens a model's graph, to find its head and to add nodes."""

import contextlib
import itertools
import logging
import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ...core.spec import ModelSpec
from ..graph.edits import model_like, rename_tensor
from ..graph.nodes import dependants, load_inlined, makers_of, opset_of, remove_named

logger = logging.getLogger(__name__)

_LINEAR = {"Gemm", "MatMul", "Conv", "MatMulInteger", "ConvInteger"}
_KEEPING_VALUES = {"Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast"}
_KEEPING_VALUES |= {"QuantizeLinear", "DequantizeLinear"}
_AFTER_THE_HEAD = {*_KEEPING_VALUES, "Softmax", "LogSoftmax", "Sigmoid", "Exp", "Add", "Sub", "Mul", "Div"}
# These make up a softmax that is spelt out, and the scaling after a product of integers.
_TWO_INPUT_STEPS = {("Div", "Exp"), ("Mul", "Cast")}
_AXES_AS_INPUT_OPSET = 18


class OpenGraph:
    """External weights stay in their files, so those files must be beside the saved graph."""

    def __init__(self, spec: ModelSpec) -> None:
        self.model = load_inlined(spec.path)
        self.spec, graph = spec, self.model.graph
        self.makers = {name: node for node in graph.node for name in node.output}
        self._varying = dependants(graph.node, [spec.image_input.name])
        self._types, self.shapes = _infer(self.model, spec)
        self._names = {*self.makers, *(entry.name for entry in graph.input), *(w.name for w in graph.initializer)}
        self._names |= {node.name for node in graph.node}  # A node of ours keeps its name when its output is renamed.

    def head(self) -> NodeProto | None:
        """Return the linear layer that makes the class scores."""
        node = None if self.spec.headless else self.makers.get(self.spec.output.name)
        while node and node.op_type not in _LINEAR:
            sources = [name for name in node.input if name in self._varying]
            before = self.makers.get(sources[0]) if sources else None
            plain = len(sources) == 1 or (before and (node.op_type, before.op_type) in _TWO_INPUT_STEPS)
            node = before if plain and node.op_type in _AFTER_THE_HEAD else None
        return node if node and node.input[1] not in self._varying else None

    def is_constant(self, name: str) -> bool:
        """Tell whether a tensor depends on none of the model's inputs."""
        _, sources = makers_of(self.model.graph.node, [name])
        return sources.isdisjoint(tensor.name for tensor in (self.spec.image_input, *self.spec.further_inputs))

    def follows_the_image(self, name: str) -> bool:
        return name in self._varying

    def before_reshaping(self, name: str) -> str:
        while (node := self.makers.get(name)) and node.op_type in _KEEPING_VALUES:
            name = node.input[0]
        return name

    def embedding(self) -> tuple[str, int | None]:
        """Return the vector before the head, as one float32 row an image, and its length if the graph tells it."""
        spec, head = self.spec, self.head()
        if not (head or spec.headless):
            logger.info("%s does not end in a linear layer, so its output is its embedding", spec.name)
        name = head.input[0] if head else spec.output.name
        if (maker := self.makers.get(name)) and maker.op_type == "DynamicQuantizeLinear":
            name = maker.input[0]
        shape, images = self.shapes.get(name), spec.fixed_batch_size or 1
        rows = self.as_float(name)
        if shape is None:
            return self.node("Flatten", rows), None
        width = math.prod(shape) // images
        return rows if shape == (images, width) else self.reshape(rows, -1, width), width

    def node(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Add a node. Arrays among its inputs become weights."""
        output = self._new_name(operator.lower())
        names = [value if isinstance(value, str) else self._weight(value) for value in inputs]
        self.model.graph.node.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def as_float(self, name: str) -> str:
        return name if self._types.get(name) == TensorProto.FLOAT else self.node("Cast", name, to=TensorProto.FLOAT)

    def reshape(self, name: str, *shape: int) -> str:
        return self.node("Reshape", name, np.array(shape, np.int64))

    def reduce_rows(self, operator: str, rows: str, axis: int = 1) -> str:
        if opset_of(self.model) >= _AXES_AS_INPUT_OPSET:
            return self.node(operator, rows, np.array([axis], np.int64))
        return self.node(operator, rows, axes=[axis])

    def add_output(self, value: str, width: int | tuple[int, ...] | None, name: str | None = None) -> str:
        """Add an output of one float32 row an image. With a `name`, `value` is a node of ours that no other reads."""
        graph = self.model.graph
        if name is None:
            name = self.node("Identity", value)
        else:
            rename_tensor(graph, name, self._new_name(name))
            rename_tensor(graph, value, name)
        batch = self.spec.image_input.shape[0]
        sides = width if isinstance(width, tuple) else (width,)
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, *sides]))
        return name

    def drop_outputs(self) -> None:
        del self.model.graph.output[:]
        del self.model.metadata_props[:]  # The metadata may name the classes of the head that goes.

    def finished(self) -> bytes:
        """Return the ONNX file, without whatever no output needs."""
        graph = self.model.graph
        nodes, needed = makers_of(graph.node, [output.name for output in graph.output])
        needed.update(name for node in nodes for name in node.output if name)
        for place in reversed(range(len(graph.node))):
            if needed.isdisjoint(graph.node[place].output):
                del graph.node[place]
        for entries in (graph.initializer, graph.value_info):
            remove_named(entries, {entry.name for entry in entries} - needed)
        serialised: bytes = self.model.SerializeToString()
        return serialised

    def _weight(self, values: NDArray[Any]) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(values, name := self._new_name("weight")))
        return name

    def _new_name(self, stem: str) -> str:
        name = next(name for number in itertools.count() if (name := f"added/{stem}_{number}") not in self._names)
        self._names.add(name)
        return name


def _infer(model: ModelProto, spec: ModelSpec) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """Return each tensor's type, and its shape for the smallest batch, as far as ONNX can work them out."""
    graph, image, sides = model.graph, spec.image_input, spec.recipe.input_shape
    small = [weight for weight in graph.initializer if math.prod(weight.dims) < 64]
    # The large weights become inputs, so that they are not copied.
    inputs = {entry.name: entry for entry in graph.input}
    inputs |= {w.name: helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in graph.initializer}
    kind = inputs[image.name].type.tensor_type.elem_type
    inputs[image.name] = helper.make_tensor_value_info(image.name, kind, [spec.fixed_batch_size or 1, *sides])
    light = helper.make_graph(graph.node, graph.name or "graph", list(inputs.values()), [], small)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        light = onnx.shape_inference.infer_shapes(model_like(model, light), data_prop=True).graph
    tensors = {entry.name: entry.type.tensor_type for entry in (*light.input, *light.value_info)}
    sizes = {name: [side.dim_value for side in tensor.shape.dim] for name, tensor in tensors.items()}
    shapes = {name: tuple(shape) for name, shape in sizes.items() if shape and all(shape)}
    return {name: tensor.elem_type for name, tensor in tensors.items()}, shapes
