"""What the rewrites of an ONNX graph share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.shape_inference import infer_shapes

from ...system.host import available_cpus

Array = NDArray[Any]

CONTRIBUTED = "com.microsoft"
_LARGE_WEIGHT = 4096


def is_operator(node: NodeProto | None, *operators: str) -> bool:
    return node is not None and node.op_type in operators and not node.domain


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def has_subgraph(graph: GraphProto) -> bool:
    """A subgraph may read any tensor by its name."""
    return any(entry.HasField("g") for node in graph.node for entry in node.attribute)


def remove_named(entries: Any, names: set[str]) -> None:
    for place in reversed(range(len(entries))):
        if entries[place].name in names:
            del entries[place]


def split_off_weights(model: ModelProto) -> tuple[ModelProto, list[TensorProto]]:
    """A copy whose large fp32 weights are inputs, and those weights. Whatever copies a whole model is quick on it."""
    graph = model.graph
    large = [w for w in graph.initializer if w.data_type == TensorProto.FLOAT and np.prod(w.dims) > _LARGE_WEIGHT]
    names = {weight.name for weight in large}
    # Before IR version 4 every weight was an input too. We never feed one.
    weights = {weight.name for weight in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in weights]
    inputs += [helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims) for weight in large]
    small = [weight for weight in graph.initializer if weight.name not in names]
    light = helper.make_graph(graph.node, graph.name, inputs, graph.output, small, None, graph.value_info)
    light.sparse_initializer.extend(graph.sparse_initializer)
    versions = {"opset_imports": model.opset_import, "ir_version": max(model.ir_version, 4)}
    return helper.make_model(light, functions=model.functions, **versions), large


def prepare_for_rewriting(model: ModelProto) -> None:
    """Records the types, which the conversion to fp16 needs: inference stops at ONNX Runtime's own operators."""
    inferred = infer_shapes(split_off_weights(model)[0]).graph.value_info
    del model.graph.value_info[:]
    model.graph.value_info.extend(inferred)
    remove_named(model.graph.input, {weight.name for weight in model.graph.initializer})
    model.ir_version = max(model.ir_version, 4)
    if all(imported.domain != CONTRIBUTED for imported in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIBUTED, 1))


class Editor:
    """Finds its way around a graph, learns tensors' values by running it, and replaces nodes."""

    def __init__(self, model: ModelProto) -> None:
        self._model, graph = model, model.graph
        self.nodes = list(graph.node)
        self.makers = {name: node for node in self.nodes for name in node.output}
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._outputs = {output.name for output in graph.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        # What depends on an input's values, and not just on its shape.
        self.varying = {entry.name for entry in graph.input} - self._weights.keys()
        for node in self.nodes:
            if not is_operator(node, "Shape") and self.varying.intersection(node.input):
                self.varying.update(node.output)
                for name in node.input:
                    self._readers[name].append(node)
        self._values: dict[str, Array] = {}
        self._replacements: dict[str, list[NodeProto]] = {}

    def only_reader(self, name: str) -> NodeProto | None:
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and name not in self._outputs else None

    def last_rearrangement(self, name: str) -> str:
        """Follows a tensor for as long as it is only reshaped and transposed."""
        while (reader := self.only_reader(name)) and is_operator(reader, "Transpose", "Reshape", "Identity"):
            name = reader.output[0]
        return name

    def varying_inputs(self, node: NodeProto) -> list[str]:
        return [name for name in node.input if name in self.varying]

    def run(self, feed: Mapping[str, Array], names: Iterable[str]) -> None:
        """Makes those tensors' values known."""
        light, weights = split_off_weights(self._model)
        wanted = sorted(set(names) & self.makers.keys())
        light.graph.output.extend(helper.make_empty_tensor_value_info(n) for n in wanted if n not in self._outputs)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, available_cpus()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(light.SerializeToString(), options, providers=["CPUExecutionProvider"])
        self._values = {**feed, **{weight.name: numpy_helper.to_array(weight) for weight in weights}}
        self._values.update(zip(wanted, session.run(wanted, self._values), strict=True))

    def value(self, name: str) -> Array:
        return self._values[name] if name in self._values else numpy_helper.to_array(self._weights[name])

    def add_weight(self, name: str, values: Array) -> str:
        self._model.graph.initializer.append(numpy_helper.from_array(values, name))
        self._values[name] = values
        return name

    def replace(self, name: str, *nodes: NodeProto) -> None:
        """Puts these in the place of the node that makes `name`."""
        self._replacements[name] = list(nodes)

    def finish(self) -> None:
        """Applies the replacements, and drops whatever is no longer needed."""
        graph, needed, kept = self._model.graph, set(self._outputs), []
        for node in reversed([new for old in self.nodes for new in self._replacements.get(old.output[0], [old])]):
            if needed.intersection(filter(None, node.output)):
                kept.append(NodeProto.FromString(node.SerializeToString()))
                needed.update(node.input)
        del graph.node[:]
        graph.node.extend(reversed(kept))
        remove_named(graph.initializer, {weight.name for weight in graph.initializer} - needed)
        remove_named(graph.value_info, {entry.name for entry in graph.value_info} - needed)
