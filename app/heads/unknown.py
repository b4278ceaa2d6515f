"""Tells when a photo is none of a learnt model's classes."""

from collections.abc import Sequence

from ..core.spec import ModelSpec
from .base import Outputs


class Unknown:
    """Whether an image's embedding is further from every class than the model's threshold."""

    def __init__(self, spec: ModelSpec) -> None:
        self._output, self._threshold = spec.extra_outputs["unknown"], spec.unknown_above

    def read(self, outputs: Outputs, options: Sequence[bool | None]) -> list[bool]:
        return [not distance <= self._threshold for [distance] in outputs[self._output].tolist()]
