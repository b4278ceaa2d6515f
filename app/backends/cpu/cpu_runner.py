"""Running a batch on the CPU: one image a core, or all cores on each operator while images are few."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from ...core.failures import describe
from ...core.host import available_cpus
from ...heads.head import Outputs
from ..backend import Batch
from ..ort.runner import OrtRunner
from ..ort.session import Session
from ..plan import OPENVINO, Plan

# A quicker model gains less from another core than it costs to hand each image to a thread.
_WORTH_A_THREAD_SECONDS = 0.001
# However many cores share out each operator, they run a model at most about this many times as fast as one does.
_BEST_SHARED_SPEED_UP = 6


class CpuRunner(OrtRunner):
    def __init__(self, plan: Plan, open_session: Callable[..., Session]) -> None:
        super().__init__(plan, open_session)
        self._open_session, self._cores = open_session, available_cpus()
        self._one_thread: OrtRunner | None = None
        self._in_pairs: OrtRunner | None = None
        # OpenVINO has threads and a queue of its own. With twice the callers, none of them waits for the GIL.
        self._pool = ThreadPoolExecutor(self._cores * (2 if plan.form == OPENVINO else 1), "classify-core")

    def expect_many(self, seconds_per_image: float) -> None:
        chosen = self.plan.settings.session.intra_op_threads or self.plan.spec.fixed_batch_size
        if (
            chosen
            or self._one_thread
            or seconds_per_image < _WORTH_A_THREAD_SECONDS
            or not self._spreads(self.max_batch_size)
        ):
            return
        for_a_core = self.plan.with_session(intra_op_threads=1)
        try:
            self._one_thread = OrtRunner(for_a_core, self._open_session)
        except Exception as error:
            self.notes.append(f"the cores share each image, since a second session failed: {describe(error)}")
            return
        # A core that has finished its images then goes on with the next batch's, and waits for no other core.
        self.can_launch_ahead = True
        if self.plan.half and self.max_batch_size >= 2 * self._cores:
            # In bf16 a core waits for the weights, which two images can share. Without this session it is only slower.
            with suppress(Exception):
                self._in_pairs = OrtRunner(for_a_core, partial(self._open_session, images=2))

    def best_count(self, waiting: int) -> int:
        count = super().best_count(waiting)
        return count - count % self._cores if self._one_thread and count > self._cores else count

    def launch(self, batch: Batch) -> Callable[[], Outputs]:
        count = len(batch.pictures)
        if self._one_thread and self._spreads(count):
            pairs = self._in_pairs if count >= 2 * self._cores and not count % 2 else None
            runner, size = (pairs, 2) if pairs else (self._one_thread, 1)
            runs = [self._pool.submit(runner.run, part) for part in _split(batch, size)]
            return lambda: _joined([run.result() for run in runs])
        if self.plan.form == OPENVINO and not self.plan.spec.fixed_batch_size:  # It is compiled for a single image.
            return lambda: _joined([self.run(image) for image in _split(batch, 1)])
        return super().launch(batch)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._one_thread = self._in_pairs = None
        super().close()

    def _spreads(self, images: int) -> bool:
        """Tell whether this many images finish sooner on a core each, though other cores may then be idle."""
        return self._cores > 1 and images > min(self._cores // 2, _BEST_SHARED_SPEED_UP)


def _split(batch: Batch, size: int) -> list[Batch]:
    return [batch._replace(pictures=batch.pictures[at : at + size]) for at in range(0, len(batch.pictures), size)]


def _joined(runs: list[Outputs]) -> Outputs:
    """Join the rows without NumPy, which would hand the GIL over for each run while the cores wait for more."""
    joined = {}
    for name, first in runs[0].items():
        parts = [outputs[name] for outputs in runs]
        values = bytearray().join([rows.tobytes() for rows in parts])
        joined[name] = np.frombuffer(values, first.dtype).reshape(sum(map(len, parts)), first.shape[1])
    return joined
