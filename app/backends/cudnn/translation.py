"""From an ONNX file to a program, and to a small model of whatever follows the last pooling and has no steps."""

import tempfile
from collections.abc import Container, Sequence
from pathlib import Path

import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.shape_inference import infer_shapes

from .fusion import fuse
from .matching import Matcher
from .program import Convolution, Program

# Unlike 1, it cannot be mistaken for an axis that broadcasts.
_SAMPLE_BATCH_SIZE = 5


def translate(
    path: Path, image: str, layout: str, size: tuple[int, int], outputs: Sequence[str]
) -> tuple[Program, ModelProto | None] | None:
    """None unless all convolutions have steps. The tail, if there is one, takes the program's results as inputs."""
    model = onnx.load(path, load_external_data=False)
    has_subgraph = any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute)
    if has_subgraph or all(node.op_type != "Conv" for node in model.graph.node):
        return None
    onnx.load_external_data_for_model(model, str(path.parent))
    matcher = Matcher(_simplified(model, image, (3, *size) if layout == "nchw" else (*size, 3)), image, layout)
    matcher.match()

    given = {name for name, value in matcher.values.items() if name in outputs or value.tensor.sides == (1, 1)}
    rest, needed = _nodes_behind(model.graph, outputs, given)
    if image in needed or any(node.op_type == "Conv" for node in rest):
        return None
    program = fuse(Program(matcher.steps, {name: matcher.values[name] for name in sorted(needed & given)}))
    if not any(isinstance(step, Convolution) for step in program.steps):
        return None
    return program, _tail(model, rest, needed, program, outputs) if rest else None


def _simplified(model: ModelProto, image: str, dimensions: tuple[int, ...]) -> GraphProto:
    """With fixed shapes, ONNX Runtime folds all arithmetic on shapes, and batch norm and padding into convolutions."""
    fixed = ModelProto()
    fixed.CopyFrom(model)
    graph = fixed.graph
    # Old models list their weights as inputs too, which would keep them from being folded.
    weights = {weight.name for weight in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in {image, *weights}]
    declared = next(entry for entry in graph.input if entry.name == image).type.tensor_type.shape.dim
    batch_size = (declared and declared[0].dim_value > 0 and declared[0].dim_value) or _SAMPLE_BATCH_SIZE
    del graph.input[:], graph.value_info[:]
    graph.input.extend([helper.make_tensor_value_info(image, TensorProto.FLOAT, (batch_size, *dimensions)), *inputs])
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    fixed.ir_version = max(fixed.ir_version, 4)

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.disable_prepacking", "1")
        onnxruntime.InferenceSession(fixed.SerializeToString(), options, providers=["CPUExecutionProvider"])
        simple = infer_shapes(onnx.load(options.optimized_model_filepath, load_external_data=False))
        onnx.load_external_data_for_model(simple, folder)
    return simple.graph


def _nodes_behind(graph: GraphProto, outputs: Sequence[str], given: Container[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that make the outputs from the given tensors, and every name that they need."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if any(name in needed and name not in given for name in node.output):
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1], needed


def _tail(
    model: ModelProto, nodes: list[NodeProto], needed: set[str], program: Program, outputs: Sequence[str]
) -> ModelProto:
    weights = [weight for weight in model.graph.initializer if weight.name in needed]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (None, *result.dimensions))
        for name, result in program.results.items()
    ]
    further = needed - {weight.name for weight in weights}
    inputs += [entry for entry in model.graph.input if entry.name in further]
    made = [entry for entry in model.graph.output if entry.name in outputs and entry.name not in program.results]
    graph = helper.make_graph(nodes, "tail", inputs, made, weights)
    return helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4), functions=model.functions
    )
