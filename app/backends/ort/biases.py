"""Taking the biases out of a model's convolutions, where they cost more than the convolutions do.

ONNX Runtime adds each with cudnnAddTensor, which is 44% of ResNet-50's time on an H100. Its plain arithmetic is over
twice as quick. Carrying a bias on through a ReLU, as max(x, -b), would save more, but makes fp16's error 18 times
as large.
"""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.shape_inference import infer_shapes

from ...models.graph.edits import split_off_weights
from ...models.graph.nodes import has_subgraph, is_operator, remove_named

_CONTRIBUTED = "com.microsoft"


def separate_biases(model: ModelProto) -> None:
    """Rewrite an fp32 model in place. Only the CUDA provider can run the result."""
    if has_subgraph(model.graph) or not any(is_operator(node, "Conv") for node in model.graph.node):
        return
    # The conversion to fp16 needs the types, and their inference stops at ONNX Runtime's own operators.
    inferred = infer_shapes(split_off_weights(model)[0]).graph.value_info
    del model.graph.value_info[:]
    model.graph.value_info.extend(inferred)
    if all(imported.domain != _CONTRIBUTED for imported in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_CONTRIBUTED, 1))
    _Rewrite(model.graph).apply()


class _Rewrite:
    """A tensor that owes a bias is replaced by its `_bare` form, until something needs its true value."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._shapes = {
            tensor.name: [side.dim_value or side.dim_param for side in tensor.type.tensor_type.shape.dim]
            for tensor in graph.value_info
        }
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._outputs = [output.name for output in graph.output]
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._owed: dict[str, NDArray[Any]] = {}
        self._nodes: list[NodeProto] = []

    def apply(self) -> None:
        graph = self._graph
        for node in graph.node:
            self._pool_first(node)
        for node in map(copy.deepcopy, graph.node):
            if self._has_separable_bias(node):
                self._settle(node.input[0])
                self._add_owing(node, numpy_helper.to_array(self._weights[node.input.pop()]).reshape(-1, 1, 1))
            elif self._is_residual_sum(node):
                self._sum_with_bias(node)
            elif _is_max_pool(node) and node.input[0] in self._owed:
                bias, node.input[0] = self._owed[node.input[0]], _bare(node.input[0])
                self._add_owing(node, bias)
            else:
                self._settle(*node.input)
                self._nodes.append(node)
        self._settle(*self._outputs)
        del graph.node[:]
        graph.node.extend(self._nodes)
        used = {name for node in self._nodes for name in node.input}.union(self._outputs)
        remove_named(graph.initializer, self._weights.keys() - used)

    def _pool_first(self, node: NodeProto) -> None:
        """Swap a ReLU with the max pool after it. The result is the same, and the ReLU has less to do."""
        readers = self._readers[node.output[0]]
        if (
            is_operator(node, "Relu")
            and node.output[0] not in self._outputs
            and len(readers) == 1
            and _is_max_pool(readers[0])
        ):
            pool = readers[0]
            node.op_type, pool.op_type = pool.op_type, node.op_type
            node.attribute.extend(pool.attribute)
            del pool.attribute[:]
            remove_named(self._graph.value_info, {node.output[0]})

    def _has_separable_bias(self, node: NodeProto) -> bool:
        """Tell whether this is a 2D convolution with a bias, into which ONNX Runtime would fold no later node."""
        if not (
            is_operator(node, "Conv") and len(node.input) == 3 and all(name in self._weights for name in node.input[1:])
        ):
            return False
        kernel = self._weights[node.input[1]]
        folded = any(
            reader.op_type in ("BatchNormalization", "Add", "Mul") and self._weights.keys() & reader.input
            for reader in self._readers[node.output[0]]
        )
        return len(kernel.dims) == 4 and kernel.data_type == TensorProto.FLOAT and not folded

    def _is_residual_sum(self, node: NodeProto) -> bool:
        if not (is_operator(node, "Add") and self._owed.keys() & node.input):
            return False
        first, second = (self._shapes.get(name) for name in node.input)
        return first is not None and first == second and len(first) == 4 and all(first)

    def _sum_with_bias(self, node: NodeProto) -> None:
        """Add two terms and a bias in one pass, as BiasDropout does outside training. The transposes cancel out."""
        total = node.output[0]
        bias = np.asarray(sum(self._owed.get(name, 0) for name in node.input))
        self._graph.initializer.append(numpy_helper.from_array(bias.ravel(), f"{total}/bias"))
        terms = [f"{total}/first", f"{total}/second"]
        for name, term in zip(node.input, terms, strict=True):
            source = _bare(name) if name in self._owed else name
            self._nodes.append(helper.make_node("Transpose", [source], [term], term, perm=[0, 2, 3, 1]))
        inputs, fused = [terms[0], f"{total}/bias", terms[1]], f"{total}/channels_last"
        self._nodes.append(helper.make_node("BiasDropout", inputs, [fused], fused, domain=_CONTRIBUTED))
        self._nodes.append(helper.make_node("Transpose", [fused], [total], f"{total}/transpose", perm=[0, 3, 1, 2]))

    def _add_owing(self, node: NodeProto, bias: NDArray[Any]) -> None:
        self._owed[node.output[0]] = bias
        node.output[0] = _bare(node.output[0])
        self._nodes.append(node)

    def _settle(self, *names: str) -> None:
        for name in names:
            if name in self._owed:
                # ONNX Runtime would fold an Add back into the convolution.
                negated = numpy_helper.from_array(-self._owed.pop(name), f"{name}/negated_bias")
                self._graph.initializer.append(negated)
                self._nodes.append(helper.make_node("Sub", [_bare(name), negated.name], [name], f"{name}/add_bias"))


def _bare(name: str) -> str:
    return f"{name}/without_bias"


def _is_max_pool(node: NodeProto) -> bool:
    return is_operator(node, "MaxPool") and len(node.output) == 1
