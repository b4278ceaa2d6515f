"""Running batches of pictures on one rung."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.inputs import feed_inputs
from ...core.spec import InputValue
from ...errors import ProviderError
from ...gpu.device import sharing_the_gpu
from ...preprocess import to_tensor
from ...system.host import available_cpus
from ..plan import Plan
from .providers import GPU_RUNGS
from .session import open_session, placement_notes

Outputs = NDArray[Any]
"""The model's output, one flat row an image."""

_WORTH_A_THREAD_SECONDS = 0.005


def nothing() -> None:
    pass


class Runner:
    """A plain `session.run` on tensors made by the CPU."""

    can_launch_ahead = False

    def __init__(self, plan: Plan, **extra_options: Any) -> None:
        self.plan = plan
        self.max_batch_size = plan.max_batch_size
        self._batch_note: str | None = None
        self._turn = sharing_the_gpu if plan.rung in GPU_RUNGS else nullcontext
        with self._turn():
            self.session = open_session(plan, **extra_options)
        self.notes = placement_notes(self.session, plan)

    def run(
        self, pictures: Sequence[Any], inputs: tuple[InputValue, ...], meanwhile: Callable[[], None] = nothing
    ) -> Outputs:
        """`meanwhile` is the caller's other work, which a GPU lets us do while it computes."""
        meanwhile()
        spec = self.plan.spec
        return self.run_tensor(to_tensor(pictures, spec.recipe, spec.image_input.dtype), inputs)

    def launch_ahead(self, pictures: Sequence[Any], inputs: tuple[InputValue, ...]) -> None:
        """From `meanwhile`: a hint that the next `run` will be for these very pictures."""

    def run_tensor(self, tensor: NDArray[Any], inputs: tuple[InputValue, ...]) -> Outputs:
        spec, count = self.plan.spec, len(tensor)
        size = self.padded_size(count)
        if size > count:
            tensor = np.concatenate([tensor, np.repeat(tensor[-1:], size - count, axis=0)])
        feed = {spec.image_input.name: tensor, **feed_inputs(spec, inputs, size)}
        with self._turn():
            output = np.asarray(self.session.run([spec.output.name], feed)[0])
        check_rows(output.shape, size)
        return output.reshape(size, -1)[:count]

    def limit_batches(self, size: int, cause: str) -> str:
        """Returns the note that says so, which replaces any earlier one."""
        self.max_batch_size = max(1, size)
        self._batch_note = f"batches hold at most {self.max_batch_size}, since {cause}"
        return self._batch_note

    def all_notes(self) -> list[str]:
        return [*self.notes, self._batch_note] if self._batch_note else list(self.notes)

    def expect_many(self, seconds_per_image: float) -> None:
        """Called once, before the warm-up."""

    def close(self) -> None:
        with self._turn():
            self.session = None

    def padded_size(self, count: int) -> int:
        if self.plan.spec.fixed_batch_size:
            return self.plan.spec.fixed_batch_size
        # cuDNN stalls for half a second on every batch size that is new to it.
        return min(1 << (count - 1).bit_length(), self.max_batch_size) if self.plan.rung == "cuda" else count

    def best_count(self, waiting: int) -> int:
        """How many of the waiting pictures to run now."""
        return min(waiting, self.max_batch_size)

    def warm_up_sizes(self) -> list[int]:
        """The batch sizes that are slow the first time, largest first."""
        if self.plan.rung != "cuda":
            return []
        return sorted({self.padded_size(count) for count in range(1, self.max_batch_size + 1)}, reverse=True)


class CpuRunner(Runner):
    """Where there is an image for every core, each runs its own share: that beats sharing out every operator."""

    _one_thread: Runner | None = None

    def expect_many(self, seconds_per_image: float) -> None:
        self._cores = available_cpus()
        chosen = self.plan.settings.session.intra_op_threads or self.plan.spec.fixed_batch_size
        if not chosen and 1 < self._cores <= self.max_batch_size and seconds_per_image > _WORTH_A_THREAD_SECONDS:
            self._one_thread = Runner(self.plan.with_session(intra_op_threads=1))
            self._pool = ThreadPoolExecutor(self._cores)

    def best_count(self, waiting: int) -> int:
        count = super().best_count(waiting)
        return count - count % self._cores if self._one_thread and count > self._cores else count

    def run_tensor(self, tensor: NDArray[Any], inputs: tuple[InputValue, ...]) -> Outputs:
        if self._one_thread is None or len(tensor) % self._cores:
            return super().run_tensor(tensor, inputs)
        run = partial(self._one_thread.run_tensor, inputs=inputs)
        return np.concatenate(list(self._pool.map(run, np.split(tensor, self._cores))))

    def close(self) -> None:
        self._one_thread = None
        super().close()


def check_rows(shape: Sequence[int], batch_size: int) -> None:
    if batch_size > 1 and tuple(shape[:1]) != (batch_size,):
        raise ProviderError(f"the model gave an output of shape {list(shape)} for a batch of {batch_size}")


def open_runner(plan: Plan) -> Runner:
    if plan.tuned:
        from .device_runner import DeviceRunner

        return DeviceRunner(plan)
    return CpuRunner(plan) if plan.rung == "cpu" else Runner(plan)
