"""An ONNX Runtime session that reads and writes fixed buffers on the GPU."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnxruntime

from ...core.failures import describe, is_out_of_memory
from ...core.inputs import feed_inputs
from ...core.spec import InputValue
from ...gpu.device import import_cupy
from ...gpu.launching import Queue
from ..device_runner import DeviceOutput
from ..plan import Plan
from .runner import check_rows
from .session import Session, placement_notes

_NO_GRAPH = -1
_NUMPY_NAMES = {"float": "float32", "double": "float64"}

Inputs = tuple[InputValue, ...]
Tensors = Mapping[str, tuple[tuple[int, ...], int]]
"""This gives the shape and the address of each tensor on the GPU."""
OpenSession = Callable[[int, bool], Session]
"""This opens a session on a CUDA stream, with or without CUDA graphs."""


class OrtDeviceModel:
    # A session captures its CUDA graphs anew for each thread.
    can_change_threads = False

    def __init__(
        self, plan: Plan, open_session: OpenSession, queue: Queue, *, layout: str, why_no_cuda_graphs: str | None
    ) -> None:
        self._spec, self._bound = plan.spec, BoundSession(plan, open_session, queue, why_no_cuda_graphs)
        self.layout, self.why_no_cuda_graphs = layout, self._bound.why_no_cuda_graphs
        self.input_type = _numpy_type(self._bound.session.get_inputs(), plan.spec.image_input.name)
        self.notes = placement_notes(self._bound.session, plan)

    def prepare(self, size: int, tensor: int, inputs: Inputs) -> dict[str, DeviceOutput]:
        shape = (size, *self._spec.recipe.model_copy(update={"layout": self.layout}).input_shape)
        return self._bound.prepare(size, {self._spec.image_input.name: (shape, tensor)}, inputs)

    def enqueue(self, size: int, inputs: Inputs, also_read: Collection[str] = ()) -> None:
        self._bound.enqueue(size, inputs)

    def close(self) -> None:
        self._bound.close()


@dataclass
class _Binding:
    tensors: Any
    options: Any
    inputs: Inputs = ()
    memory: dict[str, Any] = field(default_factory=dict)


class BoundSession:
    """A CUDA graph bakes in any further input that ONNX Runtime reads on the CPU, so other values run without it."""

    def __init__(self, plan: Plan, open_session: OpenSession, queue: Queue, why_no_cuda_graphs: str | None) -> None:
        self._plan, self._queue, self.why_no_cuda_graphs = plan, queue, why_no_cuda_graphs
        if not why_no_cuda_graphs:
            try:
                self.session = open_session(queue.stream.ptr, True)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.why_no_cuda_graphs = f"ONNX Runtime refuses them: {describe(error)}"
        if self.why_no_cuda_graphs:
            self.session = open_session(queue.stream.ptr, False)
        self._input_names = {tensor.name for tensor in self.session.get_inputs()}
        self._bindings: dict[int, tuple[_Binding, _Binding]] = {}

    def prepare(self, size: int, tensors: Tensors, inputs: Inputs) -> dict[str, DeviceOutput]:
        spec, device_id, session = self._plan.spec, self._plan.device_id, self.session
        names = [x.name for x in session.get_outputs() if x.name in spec.all_output_names]
        graph_id = _NO_GRAPH if self.why_no_cuda_graphs else size
        usual, other = (self._bind(tensors, inputs, size, number) for number in (graph_id, _NO_GRAPH))

        # An ordinary run comes first: it tells the outputs' shapes, and running out of memory here spoils no capture.
        for name in names:
            usual.tensors.bind_output(name, "cuda", device_id)
        session.run_with_iobinding(usual.tensors, _run_options(_NO_GRAPH))
        shapes = [output.shape() for output in usual.tensors.get_outputs()]
        usual.tensors.clear_binding_outputs()

        outputs = {}
        for name, output_shape in zip(names, shapes, strict=True):
            check_rows(output_shape, size)
            kind, count = _numpy_type(session.get_outputs(), name), math.prod(output_shape)
            memory = import_cupy(self._plan.cache_dir).cuda.alloc(count * kind.itemsize)
            for binding in (usual, other):
                binding.tensors.bind_output(name, "cuda", device_id, kind.type, output_shape, memory.ptr)
            outputs[name] = DeviceOutput(memory, kind, count // size)
        if graph_id != _NO_GRAPH:
            session.run_with_iobinding(usual.tensors, _run_options(graph_id))
        self._bindings[size] = usual, other
        return outputs

    def enqueue(self, size: int, inputs: Inputs) -> None:
        binding, other = self._bindings[size]
        if self._read_among(inputs) != binding.inputs:
            binding = other
            if self._read_among(inputs) != binding.inputs:
                self._queue.wait()  # The batch before may still read the values that these replace.
                self._bind_further_inputs(binding, inputs, size)
        self.session.run_with_iobinding(binding.tensors, binding.options)

    def close(self) -> None:
        self._bindings.clear()
        self.session = None

    def _bind(self, tensors: Tensors, inputs: Inputs, size: int, graph_id: int) -> _Binding:
        binding = _Binding(self.session.io_binding(), _run_options(graph_id))
        binding.options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        for name, (shape, address) in tensors.items():
            kind = _numpy_type(self.session.get_inputs(), name).type
            binding.tensors.bind_input(name, "cuda", self._plan.device_id, kind, shape, address)
        self._bind_further_inputs(binding, inputs, size)
        return binding

    def _bind_further_inputs(self, binding: _Binding, inputs: Inputs, size: int) -> None:
        """Copy the inputs to memory of our own, since replayed graphs write to free parts of the arena."""
        binding.inputs = ()
        for name, given in feed_inputs(self._plan.spec, inputs, size).items():
            if name in self._input_names:
                array = given.copy()
                binding.memory[name] = memory = import_cupy(self._plan.cache_dir).cuda.alloc(array.nbytes)
                self._queue.copy(memory.ptr, array.ctypes.data, array.nbytes)
                self._queue.wait()
                binding.tensors.bind_input(
                    name, "cuda", self._plan.device_id, array.dtype.type, array.shape, memory.ptr
                )
        binding.inputs = self._read_among(inputs)

    def _read_among(self, inputs: Inputs) -> Inputs:
        return tuple(value for value in inputs if value.name in self._input_names)


def _run_options(graph_id: int) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _numpy_type(tensors: Sequence[Any], name: str) -> np.dtype[Any]:
    element: str = next(tensor.type for tensor in tensors if tensor.name == name).removeprefix("tensor(")[:-1]
    return np.dtype(_NUMPY_NAMES.get(element, element))
