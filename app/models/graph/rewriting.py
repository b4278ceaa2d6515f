"""Makes the changes to a graph that `mending.py` asks for."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, helper, numpy_helper

from ...core.spec import TensorSpec
from . import data_flow
from .edits import read_instead, rename_tensor
from .nodes import load_inlined, remove_named

_INT8_ZERO = 128


def rewrite(
    source: Path, target: Path, new_input: tuple[TensorSpec, tuple[Any, ...], str] | None, *, widen_outputs: bool
) -> None:
    model = load_inlined(source, with_weights=True)
    remove_named(model.graph.input, data_flow.leftover_inputs(model.graph))
    _leave_training_mode(model.graph)
    _unwrap_outputs(model.graph)
    if widen_outputs:
        _widen_outputs(model.graph)
    if new_input:
        _replace_input(model.graph, *new_input)
    onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")


def _leave_training_mode(graph: GraphProto) -> None:
    for node in list(data_flow.training_nodes(graph)):
        if node.op_type == "Dropout":
            del node.input[2:]
            continue
        del node.output[1:]
        for attribute in node.attribute:
            if attribute.name == "training_mode":
                attribute.i = 0


def _unwrap_outputs(graph: GraphProto) -> None:
    for name, node in data_flow.wrappers(graph).items():
        node.op_type, node.domain = "Identity", ""
        del node.attribute[:]
        output = next(value for value in graph.output if value.name == name)
        element = output.type.sequence_type.elem_type.tensor_type.elem_type or TensorProto.FLOAT
        output.type.CopyFrom(helper.make_tensor_type_proto(element, None))
        del graph.value_info[:]


def _widen_outputs(graph: GraphProto) -> None:
    for output in graph.output:
        if output.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            rename_tensor(graph, output.name, narrow := f"{output.name}/bfloat16")
            graph.node.append(helper.make_node("Cast", [narrow], [output.name], narrow, to=TensorProto.FLOAT))
            output.type.tensor_type.elem_type = TensorProto.FLOAT
    del graph.value_info[:]


def _replace_input(graph: GraphProto, old: TensorSpec, shape: tuple[Any, ...], dtype: str) -> None:
    declared = next(value for value in graph.input if value.name == old.name)
    steps: list[tuple[str, Any, dict[str, Any]]] = []
    if old.dtype == "int8":
        steps += [("Cast", None, {"to": TensorProto.FLOAT}), ("Sub", np.float32(_INT8_ZERO), {})]
    if old.dtype != dtype:
        steps.append(("Cast", None, {"to": declared.type.tensor_type.elem_type}))
    if len(old.shape) == 3 and old.shape == shape[1:]:
        steps.append(("Gather", np.int64(0), {}))
    elif len(old.shape) == 3 and not all(isinstance(size, int) for size in old.shape[1:]):
        steps.append(("Gather", np.int64(0), {"axis": 1}))  # A Reshape can work out only one free axis.
    elif old.shape != shape:
        steps.append(("Reshape", np.array([size if isinstance(size, int) else -1 for size in old.shape]), {}))

    names = [old.name, *(f"{old.name}/mended_{number}" for number in range(len(steps)))]
    read_instead(graph, old.name, names[-1])
    for place, (operator, operand, attributes) in enumerate(steps):
        inputs, output = [names[place]], names[place + 1]
        if operand is not None:
            inputs.append(f"{output}_operand")
            graph.initializer.append(numpy_helper.from_array(np.asarray(operand), inputs[-1]))
        graph.node.insert(place, helper.make_node(operator, inputs, [output], output, **attributes))
    declared.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
