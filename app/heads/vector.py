"""One of the graph's outputs, untouched: the logits, or the embedding."""

from collections.abc import Sequence

import numpy as np

from ..errors import ImageError
from .base import NOT_FINITE, Outputs


class Vector:
    def __init__(self, output: str) -> None:
        self._output = output

    def read(self, outputs: Outputs, options: Sequence[bool | None]) -> list[list[float] | ImageError | None]:
        rows = outputs[self._output]
        finite = np.asarray(np.isfinite(rows).all(axis=1))
        return [
            (row.tolist() if sound else NOT_FINITE) if asked else None
            for row, asked, sound in zip(rows, options, finite, strict=True)
        ]
