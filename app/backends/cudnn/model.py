"""A plan's program, made once and cached, and the device runner's model that runs it."""

import math
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ...core.spec import InputValue
from ...gpu.device import import_cupy
from ...gpu.launching import Queue
from ...system.cache import cache_key, cached_folder
from ..device_runner import DeviceOutput
from ..plan import MODEL_SHARE, Plan
from .cuda_device import CudaDevice
from .network import Launch, Network
from .program import Program

_PROGRAM_VERSION = 1


class Translation(NamedTuple):
    """Files, of which neither exists for a model that does not match."""

    program: Path
    tail: Path


def translation(plan: Plan) -> Translation:
    spec = plan.spec
    task = (spec.image_input.name, spec.recipe.layout, spec.recipe.size, spec.output_names)

    def files(folder: Path) -> Translation:
        return Translation(folder / "program.msgpack", folder / "tail.onnx")

    def write(folder: Path) -> None:
        from .translation import translate

        if translated := translate(spec.path, *task):
            program, tail = translated
            files(folder).program.write_bytes(msgspec.msgpack.encode(program))
            if tail:
                files(folder).tail.write_bytes(tail.SerializeToString())

    return files(cached_folder(plan.cache_dir / "cudnn" / cache_key(_PROGRAM_VERSION, spec.content_hash, task), write))


class _Pointer(NamedTuple):
    ptr: int


class CudnnModel:
    layout = "nhwc"
    input_type = np.dtype(np.float16)
    can_change_threads = True

    def __init__(self, plan: Plan, queue: Queue) -> None:
        self.notes: list[str] = []
        self._program = msgspec.msgpack.decode(translation(plan).program.read_bytes(), type=Program)
        limit = plan.memory_limit and int(plan.memory_limit * MODEL_SHARE)
        self._device = CudaDevice(import_cupy(plan.cache_dir), queue, limit)
        self._network = Network(self._program, self._device)
        self._graphs: dict[int, Launch] = {}

    def prepare(self, size: int, tensor: int, inputs: tuple[InputValue, ...]) -> dict[str, DeviceOutput]:
        self._graphs[size], addresses = self._network.prepare(size, tensor)
        return {
            name: DeviceOutput(_Pointer(addresses[name]), np.dtype(np.float32), math.prod(result.dimensions))
            for name, result in self._program.results.items()
        }

    def enqueue(self, size: int, inputs: tuple[InputValue, ...]) -> None:
        self._graphs[size]()

    def close(self) -> None:
        self._graphs.clear()
        self._device.close()
