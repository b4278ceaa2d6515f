"""The heads that give an image's best classes, as lists of indices and scores."""

from collections.abc import Sequence

from ..core.spec import HeadSpec
from ..errors import ImageError
from .head import NOT_FINITE, Head, Outputs, RunningModel
from .registry import Cut
from .top_k import Best, TopK, YesOrNo


class Predictions(Head[Cut]):
    """This ranks the model's first output. A model without classes gives empty lists."""

    def __init__(self, model: RunningModel) -> None:
        self._top_k = None if model.spec.headless else _open_top_k(model.spec)

    def read(self, outputs: Outputs, options: Sequence[Cut | None]) -> Sequence[Best | ImageError]:
        return self._top_k.read(outputs, options) if self._top_k else [([], [])] * len(options)


class FurtherPredictions(Head[Cut]):
    """This ranks each output after the first, where several are read."""

    def __init__(self, model: RunningModel) -> None:
        self._top_ks = [_open_top_k(output) for output in model.spec.further_heads]

    def read(self, outputs: Outputs, options: Sequence[Cut | None]) -> list[Sequence[Best | ImageError] | ImageError]:
        by_image = zip(*(top_k.read(outputs, options) for top_k in self._top_ks), strict=True)
        return [NOT_FINITE if NOT_FINITE in found else found for found in by_image]


def _open_top_k(spec: HeadSpec) -> TopK:
    return YesOrNo(spec) if spec.yes_or_no else TopK(spec)
