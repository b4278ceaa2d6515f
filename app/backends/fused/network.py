"""A program in a device's memory, ready to run batches."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from .buffers import lay_out
from .calls import Call, kernel_source, result_call, step_call
from .program import IMAGE, Array, Convolution, Data, Linear, Program, Step, Tensor

_MOST_VALUES = 2**31 - 1
# The compiler uses one core for each source.
_SOURCES = 8

Launch = Callable[[], None]
"""Queues work on the device, and does not wait for it."""


class Operands(NamedTuple):
    """The addresses of a product or a convolution."""

    source: int
    weights: int
    output: int
    bias: int | None
    residual: int | None


class Device(Protocol):
    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def write(self, address: int, values: Array) -> None:
        """Copy after the work that is queued, and wait for that."""

    def compile(self, sources: Sequence[str]) -> None:
        """Compile each source behind the device's own `intrinsics.cu`."""

    def kernel(self, source: int, call: Call, batch_size: int, addresses: list[int]) -> Launch: ...

    def linear(self, step: Linear, batch_size: int, operands: Operands) -> Launch: ...

    def convolution(self, step: Convolution, batch_size: int, operands: Operands) -> Launch: ...

    def record(self, launches: list[Launch]) -> Launch:
        """Return the same work as one launch."""


class Prepared(NamedTuple):
    run: Launch
    on_request: dict[str, Launch]
    """What writes each optional result, after `run`."""
    addresses: dict[str, int]
    """Where each result is written."""


class Network:
    def __init__(self, program: Program, device: Device, optional: Collection[str] = ()) -> None:
        self._program, self._device, self._optional = program, device, optional
        self._layout, value_bytes = lay_out(program), np.dtype(program.value_type).itemsize
        self.address_of = cache(self._upload)
        self._room_for = self._block = 0
        self._results: dict[str, int] = {}
        self._calls = {x: step_call(x, value_bytes) for x in program.steps if not isinstance(x, Linear | Convolution)}
        self._result_calls = {name: result_call(result) for name, result in program.results.items()}
        distinct = {call.kernel: call for call in (*self._calls.values(), *self._result_calls.values())}
        calls, count = sorted(distinct.values(), key=lambda call: call.kernel), min(_SOURCES, len(distinct) // 4 + 1)
        self._source_of = {call.kernel: place % count for place, call in enumerate(calls)}
        device.compile([kernel_source(calls[first::count], value_bytes) for first in range(count)])

    def prepare(self, batch_size: int, image: int) -> Prepared:
        """`image` is the address of the input, which has its channels last and the program's type."""
        if batch_size * max(step.output.stored_values for step in self._program.steps) > _MOST_VALUES:
            raise MemoryError(f"a batch of {batch_size} makes a tensor too large for cuDNN")
        # Smaller batches share the memory of a larger one, since only one runs at a time.
        if batch_size <= self._room_for:
            return self._prepare(batch_size, image, self._block, self._results)
        sizes = [self._layout.size, *(4 * result.offsets.values.size for result in self._program.results.values())]
        with ExitStack() as unless_it_works:
            addresses = []
            for size in sizes:
                addresses.append(self._device.allocate(size * batch_size))
                unless_it_works.callback(self._device.free, addresses[-1])
            block, results = addresses[0], dict(zip(self._program.results, addresses[1:], strict=True))
            prepared = self._prepare(batch_size, image, block, results)
            unless_it_works.pop_all()
        self._room_for, self._block, self._results = batch_size, block, results
        return prepared

    def _prepare(self, batch_size: int, image: int, block: int, results: dict[str, int]) -> Prepared:
        def address(what: Tensor | Data) -> int:
            if isinstance(what, Data):
                return self.address_of(what)
            return image if what.name == IMAGE else block + self._layout.offsets[what.name] * batch_size

        def kernel(call: Call, target: int) -> Launch:
            return self._device.kernel(
                self._source_of[call.kernel], call, batch_size, [target, *map(address, call.reads)]
            )

        def launch(step: Step) -> Launch:
            if not isinstance(step, Linear | Convolution):
                return kernel(self._calls[step], address(step.output))
            source, *residual = map(address, step.inputs)
            bias = address(step.bias) if step.bias else None
            operands = Operands(source, address(step.weights), address(step.output), bias, next(iter(residual), None))
            if isinstance(step, Linear):
                return self._device.linear(step, batch_size, operands)
            return self._device.convolution(step, batch_size, operands)

        launches = [launch(step) for step in self._program.steps]
        writes = {name: kernel(call, results[name]) for name, call in self._result_calls.items()}
        on_request = {name: writes.pop(name) for name in self._optional if name in writes}
        return Prepared(self._device.record([*launches, *writes.values()]), on_request, results)

    def _upload(self, data: Data) -> int:
        address = self._device.allocate(data.values.nbytes)
        self._device.write(address, data.values)
        return address
