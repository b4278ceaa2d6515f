"""The model's output, untouched."""

from collections.abc import Sequence

import numpy as np

from ..core.spec import ModelSpec
from ..errors import ImageError
from .base import NOT_FINITE, Outputs


class Logits:
    def __init__(self, spec: ModelSpec) -> None:
        self._output = spec.output.name

    def read(self, outputs: Outputs, options: Sequence[bool | None]) -> list[list[float] | ImageError | None]:
        rows = outputs[self._output]
        finite = np.asarray(np.isfinite(rows).all(axis=1))
        return [
            (row.tolist() if sound else NOT_FINITE) if asked else None
            for row, asked, sound in zip(rows, options, finite, strict=True)
        ]
