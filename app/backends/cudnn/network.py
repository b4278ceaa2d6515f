"""A program in a device's memory, ready to run batches."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Protocol

from .buffers import lay_out
from .kernels import Call, kernel_source, result_call, step_call
from .program import Convolution, PerChannel, Program, Tensor

_MOST_VALUES = 2**31 - 1

Launch = Callable[[], None]
"""Queues work on the device, and does not wait for it."""


class Operands(NamedTuple):
    """A convolution's addresses."""

    source: int
    weights: int
    output: int
    bias: int | None
    residual: int | None


class Device(Protocol):
    def allocate(self, size: int) -> int: ...

    def upload(self, data: bytes) -> int: ...

    def compile(self, source: str) -> None:
        """Adds `to_float` and `to_half`."""

    def run_kernel(self, name: str, count: int, addresses: list[int], numbers: tuple[int, ...]) -> None: ...

    def convolution(self, step: Convolution, batch_size: int, operands: Operands) -> Launch: ...

    def record(self, launches: list[Launch]) -> Launch:
        """The same work as one launch."""


class Network:
    def __init__(self, program: Program, device: Device) -> None:
        self._program, self._device = program, device
        self._layout = lay_out(program)
        self._upload = cache(device.upload)
        self._room_for = self._block = 0
        device.compile(kernel_source(program))

    def prepare(self, batch_size: int, image: int) -> tuple[Launch, dict[str, int]]:
        """`image` is the address of the input: fp16, channels last. Also gives the results' addresses."""
        if batch_size * max(step.output.stored_values for step in self._program.steps) > _MOST_VALUES:
            raise MemoryError(f"a batch of {batch_size} makes a tensor too large for cuDNN")
        # Smaller batches share the block of a larger one, since only one runs at a time.
        if batch_size > self._room_for:
            self._block, self._room_for = self._device.allocate(self._layout.size * batch_size), batch_size

        def address(what: Tensor | PerChannel | None) -> int:
            if isinstance(what, Tensor):
                return self._block + self._layout.offsets[what.name] * batch_size
            return image if what is None else self._upload(what.values)

        def kernel(call: Call, target: int) -> Launch:
            addresses = [target, *map(address, call.reads)]
            return partial(
                self._device.run_kernel, call.kernel, call.items_per_image * batch_size, addresses, call.numbers
            )

        launches = []
        for step in self._program.steps:
            if isinstance(step, Convolution):
                operands = Operands(
                    address(step.inputs[0]),
                    self._upload(step.weights),
                    address(step.output),
                    None if step.bias is None else self._upload(step.bias),
                    address(step.inputs[1]) if len(step.inputs) > 1 else None,
                )
                launches.append(self._device.convolution(step, batch_size, operands))
            else:
                launches.append(kernel(step_call(step), address(step.output)))
        results = {}
        for name, result in self._program.results.items():
            call = result_call(result.tensor)
            results[name] = self._device.allocate(4 * call.items_per_image * batch_size)
            launches.append(kernel(call, results[name]))
        return self._device.record(launches), results
