"""Compares a copy's outputs with the original's on the CPU."""

from pathlib import Path
from typing import Any

import numpy as np

from ...config.settings import ModelSettings
from ...core.failures import describe, is_out_of_memory
from ...core.inputs import bind_inputs, feed_inputs, trial_inputs
from ...core.spec import InputValue, ModelSpec
from ..probe import check_tensor
from ..side_session import open_side_session
from .static_graph import Array, CannotShapeError

# These are shares of an output's largest value. Rounding differs between batch sizes, and far more below fp32.
_TOLERANCES = {"fp32": 2e-4, "fp16": 2e-2, "int8": 5e-2}

Inputs = tuple[InputValue, ...]


class Proof:
    def __init__(self, spec: ModelSpec, settings: ModelSettings) -> None:
        self._spec, self._size = spec, spec.fixed_batch_size or 1
        self._images = check_tensor(spec)
        self._usual = trial_inputs(spec, settings.inputs)
        self._cases: list[tuple[list[int], Inputs, list[Array]]] = []

    def feed(self, photos: list[int] | None = None, inputs: Inputs | None = None) -> dict[str, Array]:
        """Return the original's inputs for one run, with these photos repeated to fill its batch."""
        images = self._images[np.resize(photos or [0], self._size)]
        return {self._spec.image_input.name: images, **feed_inputs(self._spec, inputs or self._usual, self._size)}

    def run_original(self) -> None:
        session = open_side_session(self._spec.path, optimise=False)
        try:
            first = self._case(session, [0, 1, 2], self._unusual_inputs())
        except Exception:
            # A further input may be an index into a table of one row.
            first = self._case(session, [0, 1, 2], self._usual)
        if self._usual:
            second = self._case(session, [3, 0], self._usual)
        else:
            last = self._case(session, [3], ())[2]
            second = [3, 0], (), [np.concatenate([new, old[:1]]) for new, old in zip(last, first[2], strict=True)]
        self._cases = [first, second, ([3], self._usual, [rows[:1] for rows in second[2]])]

    def check(self, path: Path, *, any_batch: bool) -> None:
        """Raise `CannotShapeError` unless the copy at `path` gives the original's outputs."""
        try:
            session = open_side_session(path, optimise=False)
            found = [
                self._as_one_batch(session, photos, inputs) if any_batch else self._case(session, photos, inputs)[2]
                for photos, inputs, _ in self._cases
            ]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CannotShapeError(f"its copy does not run: {describe(error)}") from None
        for outputs, (_, _, expected) in zip(found, self._cases, strict=True):
            for name, ours, theirs in zip(self._spec.all_output_names, outputs, expected, strict=True):
                margin = _TOLERANCES[self._spec.precision] * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
                if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, margin, equal_nan=True):
                    raise CannotShapeError(f"its copy gives other values for {name!r}")
        if not any(np.isfinite(expected[0]).any() for _, _, expected in self._cases):
            raise CannotShapeError("it gives no numbers to compare a copy by")

    def _as_one_batch(self, session: Any, photos: list[int], inputs: Inputs) -> list[Array]:
        feed = self.feed(photos, inputs) | {self._spec.image_input.name: self._images[photos]}
        outputs = session.run(self._spec.all_output_names, feed)
        return [np.asarray(output, np.float64).reshape(len(output), -1) for output in outputs]

    def _case(self, session: Any, photos: list[int], inputs: Inputs) -> tuple[list[int], Inputs, list[Array]]:
        """Run the photos in batches of the original's size, and return a row for each from every output."""
        feeds = [self.feed(photos[start : start + self._size], inputs) for start in range(0, len(photos), self._size)]
        runs = [session.run(self._spec.all_output_names, feed) for feed in feeds]
        outputs = [[np.reshape(output, (self._size, -1)) for output in each] for each in zip(*runs, strict=True)]
        return photos, inputs, [np.concatenate(parts, dtype=np.float64)[: len(photos)] for parts in outputs]

    def _unusual_inputs(self) -> Inputs:
        """Return values that are not zero, since a zero hides whatever is added or multiplied wrongly."""
        values = {}
        for usual in self._usual:
            fractions = np.linspace(0.5, 1, int(np.prod(usual.shape))).reshape(usual.shape)
            values[usual.name] = fractions if np.dtype(usual.dtype).kind == "f" else np.ones(usual.shape, usual.dtype)
        return bind_inputs(self._spec, values)
