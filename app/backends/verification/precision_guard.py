"""The model in fp32 on the CPU, which fp16 and bf16 are held to on the user's own photos."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ...core.failures import describe
from ...heads.head import Outputs
from ..backend import Batch, Runner
from ..plan import Plan
from ..rungs import REFERENCE, backend_for
from .agreement import disagreement, for_real_photos

COMPARED_PHOTOS = 8
# This many overflows in a row are run on the CPU, and one more is earned by every so many images.
_MOST_RERUNS, _IMAGES_A_RERUN = 3, 10_000


class NeedsFp32Error(Exception):
    """The faster plan does not give this model's answers on the user's photos."""


def open_reference(plan: Plan) -> Runner:
    on_cpu = Plan(spec=plan.spec, settings=plan.settings, cache_dir=plan.cache_dir, rung=REFERENCE)
    return backend_for(REFERENCE).open(on_cpu)


class HalfPrecisionGuard:
    """The guard holds a CPU session until the first photos are compared, and again once an image has overflowed."""

    def __init__(self, plan: Plan, usual: Outputs, require_unchanged: Callable[[], None]) -> None:
        """Start opening the session in the background. `usual` has its outputs for the check photos."""
        self._plan, self._usual, self._require_unchanged = plan, usual, require_unchanged
        self._reference: Future[Runner] | None = None
        self._reruns_left = float(_MOST_RERUNS)
        self._images_at_last_rerun = 0
        self.photos_to_compare = COMPARED_PHOTOS
        self._opening()

    def wait_until_open(self) -> None:
        self._opening().exception()

    def compare(self, batch: Batch, outputs: Outputs) -> None:
        """Raise NeedsFp32Error if photos of this batch get other answers in fp32. Overflows are left to `rerun`."""
        if not self.photos_to_compare:
            return
        if error := self._opening().exception():
            raise NeedsFp32Error(f"{self._plan.precision} cannot be compared with it on the CPU: {describe(error)}")
        reference, finite = self._opening().result(), np.flatnonzero(_finite_rows(outputs))
        # They are spread over the batch, since neighbours are often alike.
        chosen = finite[np.linspace(0, len(finite) - 1, min(len(finite), self.photos_to_compare)).astype(int)]
        for start in range(0, len(chosen), reference.max_batch_size):
            rows = chosen[start : start + reference.max_batch_size]
            expected = reference.launch(batch._replace(pictures=[batch.pictures[row] for row in rows]))()
            found = {name: outputs[name][rows] for name in expected}
            if difference := disagreement(
                self._plan.spec, found, expected, for_real_photos(self._plan.precision), self._usual
            ):
                raise NeedsFp32Error(f"in {self._plan.precision} {difference} on the first photos")
        self.photos_to_compare -= len(chosen)
        if not self.photos_to_compare:
            self.close()

    def rerun(self, batch: Batch, images_so_far: int) -> Outputs:
        """Run one picture that has overflowed. Raise NeedsFp32Error if that is too common, or the CPU is not listed."""
        try:
            outputs = self._opening().result().launch(batch)()
        except Exception:
            self.close()  # The next image gets another try.
            raise
        if _finite_rows(outputs).all():  # Otherwise the image is at fault, and must not slow the others down.
            earned = (images_so_far - self._images_at_last_rerun) / _IMAGES_A_RERUN
            self._reruns_left = min(self._reruns_left + earned, _MOST_RERUNS) - 1
            self._images_at_last_rerun = images_so_far
            if self._reruns_left < 0 or REFERENCE not in self._plan.settings.providers:
                raise NeedsFp32Error(f"{self._plan.precision} overflows on real photos")
        return outputs

    def close(self) -> None:
        reference, self._reference = self._reference, None
        if reference and not reference.exception():
            reference.result().close()

    def _opening(self) -> Future[Runner]:
        def work() -> Runner:
            runner = open_reference(self._plan)
            self._require_unchanged()
            return runner

        if self._reference is None:
            self._reference = (thread := ThreadPoolExecutor(1, "classify-reference")).submit(work)
            thread.shutdown(wait=False)
        return self._reference


def _finite_rows(outputs: Outputs) -> np.ndarray:
    return np.asarray(np.all([np.isfinite(rows).all(axis=1) for rows in outputs.values()], axis=0))
