"""The tuned path: uint8 pictures are normalised on the GPU into fixed buffers, and the model replays as a graph."""

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from ...core.inputs import feed_inputs
from ...core.spec import InputValue
from ...gpu.device import (
    DevicePicture,
    Queue,
    alone_on_the_gpu,
    compile_kernel,
    import_cupy,
    picture_constants,
    pinned_array,
    sharing_the_gpu,
)
from ...gpu.libraries import load_for
from ...preprocess import to_tensor
from ..plan import Plan
from .cuda import MODEL_SHARE
from .runner import Outputs, Runner, check_rows, nothing

# Each costs time at the start, and a batch is padded up to the next.
_BATCH_SIZES = (1, 4, 8, 16, 32, 48, 64, 96, 128)
_LARGEST_PADDED = 16
_NO_GRAPH = -1
_UPLOAD_PICTURES = 16
_UPLOAD_THREADS = 4
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class _Bound(NamedTuple):
    """Everything for one batch size. A captured graph remembers these addresses."""

    binding: Any
    run_options: Any
    device_output: Any
    host_outputs: NDArray[Any]
    """One for each side."""


class _Side(NamedTuple):
    """The host memory of a batch under way. There are two, so that the next batch can queue behind it."""

    addresses: NDArray[np.uint64]
    pictures: NDArray[np.uint8]
    done: Any


class _Launched(NamedTuple):
    pictures: Sequence[Any]
    outputs: NDArray[Any]
    done: Any


class DeviceRunner(Runner):
    def __init__(self, plan: Plan) -> None:
        load_for(plan.rung)
        self._cupy = cupy = import_cupy(plan.cache_dir)
        spec, recipe = plan.spec, plan.spec.recipe.model_copy(update={"layout": plan.input_layout})
        # A graph would bake in any further input that ONNX Runtime reads on the CPU; TensorRT keeps only one graph.
        self._replay = plan.rung == "cuda" and not spec.further_inputs and plan.options.get("enable_cuda_graph", True)
        with sharing_the_gpu():
            cupy.cuda.Device(plan.device_id).use()
            self._queue = Queue(cupy)
        stream = self._queue.stream.ptr
        super().__init__(plan, has_user_compute_stream=True, user_compute_stream=stream, enable_cuda_graph=self._replay)
        with sharing_the_gpu():
            self._input_type = _numpy_type(self.session.get_inputs(), spec.image_input.name)
            self._picture_bytes = math.prod(recipe.size) * 3
            self._fit_memory_limit()
            self._sides = [
                _Side(
                    pinned_array(cupy, (self.max_batch_size,), np.uint64),
                    pinned_array(cupy, (self.max_batch_size, *recipe.size, 3), np.uint8),
                    self._queue.new_event(),
                )
                for _ in range(2)
            ]
            self._uploaded = cupy.cuda.alloc(self.max_batch_size * self._picture_bytes)
            self._tensor = cupy.cuda.alloc(self.max_batch_size * self._picture_bytes * self._input_type.itemsize)
            self._table = self._upload_table()
            self._normalise = compile_kernel(
                cupy, "pictures", "normalise", picture_constants(recipe, self._input_type.itemsize)
            )
        self._stagers = ThreadPoolExecutor(_UPLOAD_THREADS)
        self._side = 0
        self._ahead: _Launched | None = None
        self._bound: dict[int, _Bound] = {}
        self.can_launch_ahead = bool(self._replay)
        if plan.rung == "cuda" and spec.further_inputs:
            self.notes.append("it runs without CUDA graphs, since it has further inputs")

    def run(
        self, pictures: Sequence[Any], inputs: tuple[InputValue, ...], meanwhile: Callable[[], None] = nothing
    ) -> Outputs:
        launched, self._ahead = self._ahead, None
        if launched is None or launched.pictures is not pictures:
            if launched is not None:
                with sharing_the_gpu():
                    launched.done.synchronize()  # it was given up, but still reads its side
            launched = self._launch(pictures, inputs)
        meanwhile()
        with sharing_the_gpu():
            launched.done.synchronize()
        return launched.outputs.copy()

    def launch_ahead(self, pictures: Sequence[Any], inputs: tuple[InputValue, ...]) -> None:
        # Whatever fails here will fail again in `run`, where it is dealt with.
        with contextlib.suppress(Exception):
            self._ahead = self._launch(pictures, inputs)

    def close(self) -> None:
        self._stagers.shutdown()
        with sharing_the_gpu():
            self._bound.clear()
        super().close()

    def _launch(self, pictures: Sequence[Any], inputs: tuple[InputValue, ...]) -> _Launched:
        size = self.padded_size(len(pictures))
        self._side = 1 - self._side
        side = self._sides[self._side]
        if size not in self._bound:
            with alone_on_the_gpu():
                self._fill_input(side, pictures, size)
                self._bound[size] = self._bind(size, inputs)
        binding, run_options, device_output, host_outputs = self._bound[size]
        outputs = host_outputs[self._side, : len(pictures)]
        with sharing_the_gpu():
            self._fill_input(side, pictures, size)
            self._bind_further_inputs(binding, inputs, size)
            self.session.run_with_iobinding(binding, run_options)
            self._queue.copy(outputs.ctypes.data, device_output.ptr, outputs.nbytes)
            side.done.record(self._queue.stream)
        return _Launched(pictures, outputs, side.done)

    def padded_size(self, count: int) -> int:
        return next(size for size in reversed(self.warm_up_sizes()) if size >= count)

    def best_count(self, waiting: int) -> int:
        """Padding a large batch wastes more than it saves: the next size down runs now, and the rest follows."""
        count = min(waiting, self.max_batch_size)
        exact = (size for size in self.warm_up_sizes() if _LARGEST_PADDED <= size <= count)
        return next(exact, count)

    def warm_up_sizes(self) -> list[int]:
        smaller = [] if self.plan.spec.fixed_batch_size else [n for n in _BATCH_SIZES if n < self.max_batch_size]
        return [self.max_batch_size, *reversed(smaller)]

    def _fit_memory_limit(self) -> None:
        """Our buffers, and three batches of waiting pictures, get half of what the model's share leaves."""
        if self.plan.memory_limit and not self.plan.spec.fixed_batch_size:
            allowance = self.plan.memory_limit * (1 - MODEL_SHARE) / 2
            per_image = self._picture_bytes * (4 + self._input_type.itemsize)
            size = self.max_batch_size
            while size > 1 and size * per_image > allowance:
                size //= 2
            if size < self.max_batch_size:
                self.limit_batches(size, "gpu_mem_limit leaves no room for more")

    def _upload_table(self) -> Any:
        spec = self.plan.spec
        every_byte = np.repeat(np.arange(256, dtype=np.uint8), 3).reshape(1, 256, 3)
        recipe = spec.recipe.model_copy(update={"layout": "nhwc"})
        table = to_tensor([every_byte], recipe, spec.image_input.dtype).astype(self._input_type)
        memory = self._cupy.cuda.alloc(table.nbytes)
        self._queue.copy(memory.ptr, table.ctypes.data, table.nbytes)
        self._queue.wait()
        return memory

    def _fill_input(self, side: _Side, pictures: Sequence[Any], size: int) -> None:
        addresses = [picture.address if type(picture) is DevicePicture else 0 for picture in pictures]
        on_host = [place for place, address in enumerate(addresses) if not address]

        def stage(start: int) -> NDArray[Any]:
            piece = [pictures[place] for place in on_host[start : start + _UPLOAD_PICTURES]]
            return np.stack(piece, out=side.pictures[start : start + len(piece)])

        # One core copies more slowly than the bus, so several gather pieces while earlier ones cross it.
        starts = range(0, len(on_host), _UPLOAD_PICTURES)
        for start, piece in zip(starts, (self._stagers.map if len(starts) > 1 else map)(stage, starts), strict=True):
            self._queue.copy(self._uploaded.ptr + start * self._picture_bytes, piece.ctypes.data, piece.nbytes)
        for offset, place in enumerate(on_host):
            addresses[place] = self._uploaded.ptr + offset * self._picture_bytes
        side.addresses[:size] = addresses + addresses[:1] * (size - len(addresses))
        arguments = tuple(map(np.uint64, (side.addresses.ctypes.data, self._table.ptr, self._tensor.ptr)))
        self._normalise((32, size), (256,), arguments, stream=self._queue.stream)

    def _bind(self, size: int, inputs: tuple[InputValue, ...]) -> _Bound:
        spec, device_id = self.plan.spec, self.plan.device_id
        shape = (size, 3, *spec.recipe.size) if self.plan.input_layout == "nchw" else (size, *spec.recipe.size, 3)
        binding = self.session.io_binding()
        binding.bind_input(spec.image_input.name, "cuda", device_id, self._input_type.type, shape, self._tensor.ptr)
        self._bind_further_inputs(binding, inputs, size)

        # An ordinary run first: it tells the output's shape, and running out of memory here spoils no capture.
        binding.bind_output(spec.output.name, "cuda", device_id)
        self.session.run_with_iobinding(binding, _run_options(_NO_GRAPH))
        output_shape = binding.get_outputs()[0].shape()
        check_rows(output_shape, size)

        output_type = _numpy_type(self.session.get_outputs(), spec.output.name)
        host_outputs = pinned_array(self._cupy, (2, size, math.prod(output_shape) // size), output_type)
        device_output = self._cupy.cuda.alloc(host_outputs[0].nbytes)
        binding.clear_binding_outputs()
        binding.bind_output(spec.output.name, "cuda", device_id, output_type.type, output_shape, device_output.ptr)
        if self._replay:
            self.session.run_with_iobinding(binding, _run_options(size))
        self._queue.wait()
        run_options = _run_options(size if self._replay else _NO_GRAPH)
        run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return _Bound(binding, run_options, device_output, host_outputs)

    def _bind_further_inputs(self, binding: Any, inputs: tuple[InputValue, ...], size: int) -> None:
        if inputs:
            for name, array in feed_inputs(self.plan.spec, inputs, size).items():
                binding.bind_cpu_input(name, array)
            binding.synchronize_inputs()


def _run_options(graph_id: int) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _numpy_type(tensors: Sequence[Any], name: str) -> np.dtype[Any]:
    element: str = next(tensor.type for tensor in tensors if tensor.name == name).removeprefix("tensor(")[:-1]
    return np.dtype(_NUMPY_NAMES.get(element, element))
