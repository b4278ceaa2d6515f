"""The tuned path: uint8 pictures are normalised on the GPU into a fixed buffer, which the model reads in place."""

import math
from array import array
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..config.settings import Limits
from ..core.recipe import Recipe
from ..core.spec import InputValue
from ..errors import ProviderError
from ..gpu.decoding import open_device_decoders
from ..gpu.device import DevicePicture, alone_on_the_gpu, compile_kernel, import_cupy, pinned_array, sharing_the_gpu
from ..gpu.launching import Queue
from ..gpu.ranking import MOST_CLASSES, Ranker
from ..heads.head import Outputs, RankedOutputs
from ..images.decoders.decoder import Decoders, InputTensor
from ..preprocess import to_tensor
from .backend import Batch, Runner
from .plan import Plan

# A batch is padded up to the next of these sizes. There are few, since each costs time at the start.
_BATCH_SIZES = (1, 4, 8, 16, 32, 48, 64, 96, 128)
_LARGEST_PADDED = 16
_UPLOAD_PICTURES = 16
_UPLOAD_THREADS = 4
_ELEMENTS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}


class DeviceOutput(NamedTuple):
    memory: Any
    """This is CuPy's pointer to one row an image."""
    dtype: np.dtype[Any]
    width: int


class DeviceModel(Protocol):
    """A device model turns the input tensor into outputs, on the stream that it was opened with."""

    layout: str
    input_type: np.dtype[Any]
    notes: list[str]
    can_change_threads: bool
    why_no_cuda_graphs: str | None

    def prepare(self, size: int, tensor: int, inputs: tuple[InputValue, ...]) -> dict[str, DeviceOutput]:
        """Get ready for a batch size, while no other thread uses the GPU. `tensor` is the input's lasting address."""

    def enqueue(self, size: int, inputs: tuple[InputValue, ...], also_read: Collection[str] = ()) -> None:
        """Queue a batch. An optional output need be written only if `also_read` names it."""

    def close(self) -> None: ...


@dataclass
class _Slot:
    """A slot is the host memory of a batch under way. There are two, so that the next batch can queue behind it."""

    addresses: NDArray[np.uint64]
    pictures: NDArray[np.uint8]
    done: Any
    outputs: dict[str, NDArray[Any]]
    """An output gets its rows when it is first read."""
    rankers: dict[str, Ranker] | None = None
    running: Batch | None = None
    """Holding the batch also keeps its pictures' memory from being used again."""
    tensors: Sequence[NDArray[Any]] = ()
    """Clients' tensors are kept here, since the driver may read pageable memory after its call has returned."""


class DeviceRunner(Runner):
    can_launch_ahead = True

    def __init__(self, plan: Plan, open_model: Callable[[Queue], DeviceModel]) -> None:
        super().__init__(plan)
        self._cupy = cupy = import_cupy(plan.cache_dir)
        self._picture_bytes = math.prod(plan.spec.recipe.size) * 3
        with sharing_the_gpu():
            cupy.cuda.Device(plan.device_id).use()
            self._queue = Queue(cupy)
            self._model = open_model(self._queue)
            self.notes, self.can_change_threads = self._model.notes, self._model.can_change_threads
            self.uses_cuda_graphs = not self._model.why_no_cuda_graphs
            self.why_no_cuda_graphs = self._model.why_no_cuda_graphs or ""
            self._fit_memory_limit()
            recipe = plan.spec.recipe.model_copy(update={"layout": self._model.layout})
            most, element_bytes = self.max_batch_size, self._model.input_type.itemsize
            self._slots = [
                _Slot(
                    pinned_array(cupy, (most,), np.uint64),
                    pinned_array(cupy, (most, *recipe.size, 3), np.uint8),
                    self._queue.new_event(),
                    {},
                )
                for _ in range(2)
            ]
            self._uploaded = cupy.cuda.alloc(most * self._picture_bytes)
            self._tensor = cupy.cuda.alloc(most * math.prod(recipe.input_shape) * element_bytes)
            self._table = self._upload_table()
            self._normalise = compile_kernel(cupy, "normalise", "normalise", _constants(recipe, element_bytes))
        self._stagers = ThreadPoolExecutor(_UPLOAD_THREADS)
        self._outputs: dict[int, dict[str, DeviceOutput]] = {}
        self._always_read = plan.spec.output_names

    def launch(self, batch: Batch) -> Callable[[], Outputs]:
        count = len(batch.pictures)
        size = self.padded_size(count)
        self._slots.reverse()
        slot = self._slots[0]
        if slot.running:  # That batch was given up, but may still read its slot.
            self._wait_for(slot)
        if size not in self._outputs:
            self._prepare(slot, batch, size)
        slot.running, made = batch, self._outputs[size]
        with sharing_the_gpu():
            outputs = {
                name: self._rows(slot, name, made[name])[:count] for name in (*self._always_read, *batch.also_read)
            }
            rankers = self._rankers(slot, made)
            self._fill_input(slot, batch.pictures, size)
            self._model.enqueue(size, batch.inputs, batch.also_read)
            for name, rows in outputs.items():
                self._queue.copy(rows.ctypes.data, made[name].memory.ptr, rows.nbytes)
            for name, ranker in rankers.items():
                ranker.start(self._queue, made[name].memory.ptr, count)
            self._queue.record(slot.done)

        def wait() -> Outputs:
            self._wait_for(slot)
            found = RankedOutputs({name: _copy_holding_the_gil(rows) for name, rows in outputs.items()})
            found.ranked = {name: _copy_holding_the_gil(ranker.ranked[:count]) for name, ranker in rankers.items()}
            return found

        return wait

    def open_decoders(self, limits: Limits, cpu_threads: int) -> Decoders:
        plan = self.plan
        budget = min(limits.device_decode_bytes, plan.spare_memory or limits.device_decode_bytes)
        return open_device_decoders(
            self._cupy,
            plan.device_id,
            plan.spec.recipe,
            plan.settings,
            limits,
            budget=budget,
            cpu_threads=cpu_threads,
            model_queue=self._queue,
        )

    def best_count(self, waiting: int) -> int:
        """Round a large batch down to a size that needs no padding, which would waste more than it saves."""
        count = min(waiting, self.max_batch_size)
        exact = (size for size in self.warm_up_sizes() if _LARGEST_PADDED <= size <= count)
        return next(exact, count)

    def warm_up_sizes(self) -> list[int]:
        smaller = [] if self.plan.spec.fixed_batch_size else [n for n in _BATCH_SIZES if n < self.max_batch_size]
        return [self.max_batch_size, *reversed(smaller)]

    def close(self) -> None:
        self._stagers.shutdown()
        with sharing_the_gpu():
            with suppress(RuntimeError):  # After a fault on the GPU there is nothing to wait for.
                self._queue.wait()
            self._model.close()
            self._outputs.clear()
            self._uploaded = self._tensor = self._table = None
            with suppress(RuntimeError):
                self._cupy.get_default_memory_pool().free_all_blocks()

    def _rows(self, slot: _Slot, name: str, output: DeviceOutput) -> NDArray[Any]:
        if name not in slot.outputs:
            slot.outputs[name] = pinned_array(self._cupy, (len(slot.addresses), output.width), output.dtype)
        rows = slot.outputs[name]
        if rows.shape[1] != output.width:
            raise ProviderError(f"the model's output {name!r} has rows whose length depends on the batch's size")
        return rows

    def _rankers(self, slot: _Slot, made: dict[str, DeviceOutput]) -> dict[str, Ranker]:
        if slot.rankers is None:
            spec = self.plan.spec
            slot.rankers = {
                head.output.name: Ranker(self._cupy, output.width, head.activation, len(slot.addresses))
                for head in (() if spec.headless else spec.heads)
                if (output := made[head.output.name]).dtype == np.float32 and output.width <= MOST_CLASSES
                if head.quantisation is None
            }
        return slot.rankers

    def _wait_for(self, slot: _Slot) -> None:
        with sharing_the_gpu():
            slot.done.synchronize()
        slot.running = None

    def _prepare(self, slot: _Slot, batch: Batch, size: int) -> None:
        with alone_on_the_gpu():
            self._fill_input(slot, batch.pictures, size)
            outputs = self._model.prepare(size, self._tensor.ptr, batch.inputs)
            self._queue.wait()
        self._outputs[size] = outputs

    def _fit_memory_limit(self) -> None:
        """Leave room for our buffers, and for three batches of waiting pictures."""
        if self.plan.spare_memory and not self.plan.spec.fixed_batch_size:
            per_image = self._picture_bytes * (4 + self._model.input_type.itemsize)
            while self.max_batch_size > 1 and self.max_batch_size * per_image > self.plan.spare_memory:
                self.max_batch_size //= 2
            if self.max_batch_size < self.plan.max_batch_size:
                self.notes.append(f"gpu_mem_limit leaves room for batches of {self.max_batch_size}")

    def _upload_table(self) -> Any:
        spec = self.plan.spec
        every_byte = np.repeat(np.arange(256, dtype=np.uint8), 3).reshape(1, 256, 3)
        recipe = spec.recipe.model_copy(update={"layout": "nhwc"})
        table = to_tensor([every_byte], recipe, spec.image_input.dtype).astype(self._model.input_type)
        memory = self._cupy.cuda.alloc(table.nbytes)
        self._queue.copy(memory.ptr, table.ctypes.data, table.nbytes)
        self._queue.wait()
        return memory

    def _fill_input(self, slot: _Slot, pictures: Sequence[Any], size: int) -> None:
        addresses = [picture.address if type(picture) is DevicePicture else 0 for picture in pictures]
        tensors = self._upload(slot, pictures, addresses) if 0 in addresses else []
        slot.addresses[:size] = array("Q", addresses + addresses[:1] * (size - len(addresses)))
        arguments = (slot.addresses.ctypes.data, self._table.ptr, self._tensor.ptr)
        self._queue.launch(self._normalise.kernel, (32, size), 256, *arguments)
        slot.tensors = [self._copy_tensor(pictures[place], place) for place in tensors]

    def _upload(self, slot: _Slot, pictures: Sequence[Any], addresses: list[int]) -> list[int]:
        """Copy the pictures that lie on the host, and fill in their addresses. Return the places of any tensors."""
        on_host = [place for place, address in enumerate(addresses) if not address]
        tensors = [place for place in on_host if type(pictures[place]) is InputTensor]
        for place in tensors:  # Any picture will do, since the tensor overwrites its values.
            addresses[place] = self._uploaded.ptr
        on_host = [place for place in on_host if not addresses[place]]

        def stage(start: int) -> NDArray[Any]:
            piece = [pictures[place] for place in on_host[start : start + _UPLOAD_PICTURES]]
            return np.stack(piece, out=slot.pictures[start : start + len(piece)])

        # One core copies more slowly than the bus, so several gather pieces while earlier ones cross it.
        starts = range(0, len(on_host), _UPLOAD_PICTURES)
        for start, piece in zip(starts, (self._stagers.map if len(starts) > 1 else map)(stage, starts), strict=True):
            self._queue.copy(self._uploaded.ptr + start * self._picture_bytes, piece.ctypes.data, piece.nbytes)
        for offset, place in enumerate(on_host):
            addresses[place] = self._uploaded.ptr + offset * self._picture_bytes
        return tensors

    def _copy_tensor(self, tensor: NDArray[Any], place: int) -> NDArray[Any]:
        if (layout := self._model.layout) != self.plan.spec.recipe.layout:
            tensor = tensor.transpose((1, 2, 0) if layout == "nhwc" else (2, 0, 1))
        tensor = np.ascontiguousarray(tensor, self._model.input_type)
        self._queue.copy(self._tensor.ptr + place * tensor.nbytes, tensor.ctypes.data, tensor.nbytes)
        return tensor


def _constants(recipe: Recipe, element_size: int) -> dict[str, Any]:
    """Return the names in capitals that `normalise.cu` needs."""
    return {
        "HEIGHT": recipe.size[0],
        "WIDTH": recipe.size[1],
        "CHANNELS": recipe.channel_count,
        "BGR": int(recipe.channels == "bgr"),
        "CHANNELS_LAST": int(recipe.layout == "nhwc"),
        "ELEMENT": _ELEMENTS[element_size],
    }


def _copy_holding_the_gil(rows: NDArray[Any]) -> NDArray[Any]:
    """Copy without NumPy, which releases the GIL: the GPU would run dry while this thread waits to get it back."""
    return np.ndarray(rows.shape, rows.dtype, bytearray(rows.data))
