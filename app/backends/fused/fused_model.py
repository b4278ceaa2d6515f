"""A plan's program, made once and cached, and the device runner's model that runs it."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.cache import cache_key, cached_folder
from ...core.inputs import feed_inputs, trial_inputs, varies_by_request
from ...errors import ProviderError
from ...gpu.device import import_cupy
from ...gpu.launching import Queue
from ..device_runner import DeviceOutput
from ..ort.device_model import BoundSession, Inputs, OpenSession
from ..ort.session import open_session
from ..plan import MODEL_SHARE, Plan
from .cuda_device import CudaDevice
from .network import Network, Prepared
from .program import HANDED_OVER, Array, ValueType, following_constants
from .program_file import read_program, write_program
from .views import Unsupported, as_stored

_PROGRAM_VERSION = 3
_REMEMBERED_INPUTS = 64


class Translation(NamedTuple):
    """A folder of the cache. It holds a program, or else the reason why the model has none."""

    folder: Path
    tail: Path
    side: Path
    obstacle: Path


def _files_in(folder: Path) -> Translation:
    return Translation(folder, folder / "tail.onnx", folder / "side.onnx", folder / "obstacle.txt")


def translation(plan: Plan) -> Translation:
    spec, recipe = plan.spec, plan.spec.recipe
    outputs = spec.all_output_names
    steady = [tensor.name for tensor in spec.further_inputs if not varies_by_request(spec, tensor)]

    def write(folder: Path) -> None:
        from .translation import Task, translate

        feed = feed_inputs(spec, trial_inputs(spec, plan.settings.inputs), 1)
        feed[spec.image_input.name] = np.zeros((1, *recipe.input_shape), spec.image_input.dtype)
        value_type: ValueType = "float16" if plan.precision == "fp16" else "float32"
        files = _files_in(folder)
        try:
            made = translate(spec.path, Task(spec.image_input.name, recipe.layout, outputs, steady, value_type), feed)
        except Unsupported as error:
            files.obstacle.write_text(str(error), "utf-8")
            return
        write_program(made.program, folder)
        for path, model in ((files.tail, made.tail), (files.side, made.side)):
            if model:
                path.write_bytes(model.SerializeToString())

    key = cache_key(_PROGRAM_VERSION, spec.content_hash, recipe.layout, recipe.input_shape, outputs, plan.precision)
    return _files_in(cached_folder(plan.cache_dir / "fused" / key, write))


class _Pointer(NamedTuple):
    ptr: int


class FusedModel:
    layout = "nhwc"
    can_change_threads = True

    def __init__(self, plan: Plan, queue: Queue, *, why_no_cuda_graphs: str | None) -> None:
        files = translation(plan)
        self._spec, self._program = plan.spec, read_program(files.folder)
        self.notes: list[str] = []
        self.input_type, self.why_no_cuda_graphs = np.dtype(self._program.value_type), why_no_cuda_graphs
        self._device = CudaDevice(
            import_cupy(plan.cache_dir),
            queue,
            plan.memory_limit and int(plan.memory_limit * MODEL_SHARE),
            half=self.input_type == np.float16,
            tf32=bool(plan.options.get("use_tf32", True)),
            graphs=not why_no_cuda_graphs,
        )
        self._network = Network(self._program, self._device, plan.spec.optional_outputs)
        self._prepared: dict[int, Prepared] = {}
        self._following = following_constants(self._program)
        self._side = self._following and open_session(plan, files.side, {"CPUExecutionProvider": {}})
        self._side_values = lru_cache(_REMEMBERED_INPUTS)(self._run_side)
        self._followed: Inputs | None = None

    def prepare(self, size: int, tensor: int, inputs: Inputs) -> dict[str, DeviceOutput]:
        self._prepared[size] = prepared = self._network.prepare(size, tensor)
        return {
            name: DeviceOutput(_Pointer(prepared.addresses[name]), np.dtype(np.float32), result.offsets.values.size)
            for name, result in self._program.results.items()
        }

    def shape_of(self, result: str) -> tuple[int, ...]:
        """Return a result's shape without the batch."""
        return self._program.results[result].offsets.values.shape[1:]

    def enqueue(self, size: int, inputs: Inputs, also_read: Collection[str] = ()) -> None:
        if self._following and inputs != self._followed:
            self._follow(inputs)
        run, on_request, _ = self._prepared[size]
        run()
        for name in also_read:
            if name in on_request:
                on_request[name]()

    def close(self) -> None:
        self._prepared.clear()
        self._device.close()

    def _follow(self, inputs: Inputs) -> None:
        """Write what follows from the further inputs over the program's constants, which its CUDA graphs read."""
        self._followed = None
        for (name, constants), values in zip(self._following.items(), self._side_values(inputs), strict=True):
            for data in constants:
                if values.shape != data.values.shape:
                    raise ProviderError(f"the value of a further input has changed the shape of {name!r}")
                self._device.write(self._network.address_of(data), values)
        self._followed = inputs

    def _run_side(self, inputs: Inputs) -> list[Array]:
        assert self._side
        given = feed_inputs(self._spec, inputs, 1)
        feed = {tensor.name: given[tensor.name] for tensor in self._side.get_inputs()}
        return [as_stored(np.asarray(values)) for values in self._side.run(list(self._following), feed)]


class WithOrtTail:
    """This runs a fused model, and then in ONNX Runtime what its program has left."""

    can_change_threads = False

    def __init__(self, plan: Plan, first: FusedModel, open_session: OpenSession, queue: Queue) -> None:
        self._first, self._bound = first, BoundSession(plan, open_session, queue, first.why_no_cuda_graphs)
        names = [tensor.name for tensor in self._bound.session.get_inputs()]
        self._read = [name.removesuffix(HANDED_OVER) for name in names if name.endswith(HANDED_OVER)]
        self.layout, self.input_type, self.why_no_cuda_graphs = first.layout, first.input_type, first.why_no_cuda_graphs
        self.notes = first.notes

    def prepare(self, size: int, tensor: int, inputs: Inputs) -> dict[str, DeviceOutput]:
        outputs = self._first.prepare(size, tensor, inputs)
        read = {x + HANDED_OVER: ((size, *self._first.shape_of(x)), outputs[x].memory.ptr) for x in self._read}
        return outputs | self._bound.prepare(size, read, inputs)

    def enqueue(self, size: int, inputs: Inputs, also_read: Collection[str] = ()) -> None:
        self._first.enqueue(size, inputs, {*also_read, *self._read})
        self._bound.enqueue(size, inputs)

    def close(self) -> None:
        self._bound.close()
        self._first.close()
