"""Checking a runner by real inferences on the photos in the package."""

from collections.abc import Callable

import numpy as np

from ..config.settings import Limits
from ..core.inputs import trial_inputs
from ..core.photos import CHECK_PHOTOS
from ..formats.decode import decode, read_header
from ..heads.base import Outputs
from ..heads.top_k import real_values, to_scores
from ..preprocess import fit
from .base import Batch, Runner

_TOLERANCE = 0.03


class WrongAnswersError(Exception):
    """A faster way to run the model does not give its answers."""


class Check:
    def __init__(self, runner: Runner, expected: Outputs | None = None, photos: int = len(CHECK_PHOTOS)) -> None:
        """`expected` has the reference's outputs for each photo, if the runner is held to them."""
        spec = runner.plan.spec
        files = [path.read_bytes() for path in CHECK_PHOTOS[:photos]]
        self._runner, self._expected = runner, expected
        self._pictures = [fit(decode(data, read_header(data, Limits())), spec.recipe) for data in files]
        self.inputs = trial_inputs(spec, runner.plan.settings.inputs)

    def one_by_one(self) -> Outputs:
        """Different photos in turn, which exposes a replayed graph that keeps giving its first answer."""
        runs = [self.batch(1, photo) for photo in range(len(self._pictures))]
        return {name: np.concatenate([outputs[name] for outputs in runs]) for name in runs[0]}

    def batch(self, size: int, first_photo: int = 0) -> Outputs:
        return self._launch(size, first_photo)()

    def two_at_once(self) -> None:
        """A batch of another size, queued behind one that runs, must not disturb it."""
        for wait in [self._launch(self._runner.max_batch_size, 0), self._launch(1, 1)]:
            wait()

    def _launch(self, size: int, first_photo: int) -> Callable[[], Outputs]:
        photos = (np.arange(size) + first_photo) % len(self._pictures)
        wait = self._runner.launch(Batch([self._pictures[photo] for photo in photos], self.inputs))
        return lambda: self._compared(wait(), photos)

    def _compared(self, outputs: Outputs, photos: np.ndarray) -> Outputs:
        spec, reference = self._runner.plan.spec, self._expected or {}
        heads = {head.output.name: head for head in spec.heads}
        for name, every in reference.items():
            found, expected = outputs[name], every[photos].astype(np.float64)
            if not np.isfinite(found).all():
                raise WrongAnswersError("it overflows on the check photos")
            if name == spec.extra_outputs.get("heat_map"):
                # It shows the best class, and rounding may turn a near tie either way.
                same = outputs[spec.output.name].argmax(axis=1) == reference[spec.output.name][photos].argmax(axis=1)
                found, expected = found[same], expected[same]
            error = np.abs(found - expected).max(initial=0) / max(np.abs(every).max(), 1e-6)
            if (head := heads.get(name)) and head.activation != "none":
                ours, theirs = (to_scores(real_values(head, rows), head.activation) for rows in (found, expected))
                error = max(error, np.abs(ours - theirs).max())
            if error > _TOLERANCE:
                raise WrongAnswersError(f"its answers on the check photos are {error:.0%} off those of the CPU")
        return outputs
