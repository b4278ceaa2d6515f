"""Proving a runner by real inferences on the photos in the package."""

from pathlib import Path

import numpy as np

from ..config.settings import Limits
from ..core.inputs import trial_inputs
from ..core.spec import ModelSpec
from ..formats.decode import decode, read_header
from ..heads.top_k import to_scores
from ..preprocess import Pixels, fit
from .ort.runner import Outputs, Runner

CHECK_PHOTOS = sorted((Path(__file__).parent / "check_photos").glob("*.jpg"))
_TOLERANCE = 0.03


class WrongAnswersError(Exception):
    """A faster way to run the model does not give its answers."""


class Proof:
    def __init__(self, runner: Runner, photos: int = len(CHECK_PHOTOS)) -> None:
        plan = runner.plan
        self._runner = runner
        self.inputs = trial_inputs(plan.spec, plan.settings.inputs)
        self._pictures = [_load(path, plan.spec) for path in CHECK_PHOTOS[:photos]]
        self.expected: Outputs | None = None

    def one_by_one(self) -> Outputs:
        """Different photos in turn, which exposes a replayed graph that keeps giving its first answer."""
        outputs = np.concatenate([self._runner.run([picture], self.inputs) for picture in self._pictures])
        self._compare(outputs, np.arange(len(outputs)))
        return outputs

    def batch(self, size: int, first_photo: int = 0) -> None:
        photos = (np.arange(size) + first_photo) % len(self._pictures)
        self._compare(self._runner.run([self._pictures[photo] for photo in photos], self.inputs), photos)

    def _compare(self, outputs: Outputs, photos: np.ndarray) -> None:
        if self.expected is None:
            return
        expected, activation = self.expected[photos], self._runner.plan.spec.activation
        if not np.isfinite(outputs).all():
            raise WrongAnswersError("it overflows on the check photos")
        output_error = np.abs(outputs - expected).max() / max(np.abs(self.expected).max(), 1e-6)
        score_error = np.abs(to_scores(outputs, activation) - to_scores(expected, activation)).max()
        error = output_error if activation == "none" else max(output_error, score_error)
        if error > _TOLERANCE:
            raise WrongAnswersError(f"its answers on the check photos are {error:.0%} off those of the CPU")


def _load(path: Path, spec: ModelSpec) -> Pixels:
    data = path.read_bytes()
    return fit(decode(data, read_header(data, Limits())), spec.recipe)
