"""An ONNX Runtime session that reads and writes fixed buffers on the GPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from ...core.inputs import feed_inputs
from ...core.spec import InputValue
from ...gpu.device import import_cupy
from ...gpu.launching import Queue
from ..device_runner import DeviceModel, DeviceOutput
from ..plan import Plan
from .runner import check_rows
from .session import Session, placement_notes

_NO_GRAPH = -1
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class OrtDeviceModel:
    # A session captures its CUDA graphs anew for each thread.
    can_change_threads = False

    def __init__(
        self, plan: Plan, open_session: Callable[[int], Session], queue: Queue, *, layout: str, graphs: bool
    ) -> None:
        """`open_session` takes the stream. With `graphs`, each batch size is captured once and then replayed."""
        session = open_session(queue.stream.ptr)
        self._spec, self._bound = plan.spec, _BoundSession(plan, session, graphs)
        self.layout = layout
        self.input_type = _numpy_type(session.get_inputs(), plan.spec.image_input.name)
        self.notes = placement_notes(session, plan)

    def prepare(self, size: int, tensor: int, inputs: tuple[InputValue, ...]) -> dict[str, DeviceOutput]:
        sides = self._spec.recipe.size
        shape = (size, 3, *sides) if self.layout == "nchw" else (size, *sides, 3)
        return self._bound.prepare(size, {self._spec.image_input.name: (shape, tensor)}, inputs)

    def enqueue(self, size: int, inputs: tuple[InputValue, ...]) -> None:
        self._bound.enqueue(size, inputs)

    def close(self) -> None:
        self._bound.close()


class WithOrtTail:
    """Another model, and then a session that reads its outputs."""

    can_change_threads = False

    def __init__(self, plan: Plan, first: DeviceModel, session: Session, *, graphs: bool) -> None:
        self._spec, self._first, self._bound = plan.spec, first, _BoundSession(plan, session, graphs)
        self._shapes = {tensor.name: tensor.shape[1:] for tensor in session.get_inputs()}
        self.layout, self.input_type = first.layout, first.input_type
        self.notes = [*first.notes, *placement_notes(session, plan)]

    def prepare(self, size: int, tensor: int, inputs: tuple[InputValue, ...]) -> dict[str, DeviceOutput]:
        outputs = self._first.prepare(size, tensor, inputs)
        read = {name: ((size, *self._shapes[name]), output.memory.ptr) for name, output in outputs.items()}
        outputs |= self._bound.prepare(size, read, inputs)
        return {name: outputs[name] for name in self._spec.output_names}

    def enqueue(self, size: int, inputs: tuple[InputValue, ...]) -> None:
        self._first.enqueue(size, inputs)
        self._bound.enqueue(size, inputs)

    def close(self) -> None:
        self._bound.close()
        self._first.close()


class _BoundSession:
    def __init__(self, plan: Plan, session: Session, graphs: bool) -> None:
        self._plan, self._session, self._graphs = plan, session, graphs
        self._input_names = {tensor.name for tensor in session.get_inputs()}
        self._bindings: dict[int, tuple[Any, Any]] = {}

    def prepare(
        self, size: int, tensors: Mapping[str, tuple[tuple[int, ...], int]], inputs: tuple[InputValue, ...]
    ) -> dict[str, DeviceOutput]:
        """`tensors` has the shape and the address of each input that lies on the GPU."""
        device_id, session = self._plan.device_id, self._session
        names = [tensor.name for tensor in session.get_outputs() if tensor.name in self._plan.spec.output_names]
        binding = session.io_binding()
        for name, (shape, address) in tensors.items():
            binding.bind_input(name, "cuda", device_id, _numpy_type(session.get_inputs(), name).type, shape, address)
        self._bind_further_inputs(binding, inputs, size)

        # An ordinary run first: it tells the outputs' shapes, and running out of memory here spoils no capture.
        for name in names:
            binding.bind_output(name, "cuda", device_id)
        session.run_with_iobinding(binding, _run_options(_NO_GRAPH))
        shapes = [output.shape() for output in binding.get_outputs()]
        binding.clear_binding_outputs()

        outputs = {}
        for name, output_shape in zip(names, shapes, strict=True):
            check_rows(output_shape, size)
            kind, count = _numpy_type(session.get_outputs(), name), math.prod(output_shape)
            memory = import_cupy(self._plan.cache_dir).cuda.alloc(count * kind.itemsize)
            binding.bind_output(name, "cuda", device_id, kind.type, output_shape, memory.ptr)
            outputs[name] = DeviceOutput(memory, kind, count // size)
        if self._graphs:
            session.run_with_iobinding(binding, _run_options(size))
        run_options = _run_options(size if self._graphs else _NO_GRAPH)
        run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._bindings[size] = binding, run_options
        return outputs

    def enqueue(self, size: int, inputs: tuple[InputValue, ...]) -> None:
        binding, run_options = self._bindings[size]
        self._bind_further_inputs(binding, inputs, size)
        self._session.run_with_iobinding(binding, run_options)

    def close(self) -> None:
        self._bindings.clear()
        self._session = None

    def _bind_further_inputs(self, binding: Any, inputs: tuple[InputValue, ...], size: int) -> None:
        if inputs:
            for name, array in feed_inputs(self._plan.spec, inputs, size).items():
                if name in self._input_names:
                    binding.bind_cpu_input(name, array)
            binding.synchronize_inputs()


def _run_options(graph_id: int) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _numpy_type(tensors: Sequence[Any], name: str) -> np.dtype[Any]:
    element: str = next(tensor.type for tensor in tensors if tensor.name == name).removeprefix("tensor(")[:-1]
    return np.dtype(_NUMPY_NAMES.get(element, element))
