"""The seam for what is read from a model's outputs. HTTP processes import this, so it loads no NumPy."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ..errors import ImageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Outputs: TypeAlias = Mapping[str, "NDArray[Any]"]
"""A batch's outputs by name, one flat row an image."""

Wanted = dict[str, Any]
"""The heads that an image asks for, each with its option. A head has the name of the `Result` field that it fills."""

NOT_FINITE = ImageError(
    "inference_failed",
    "the model's output holds NaN or infinity; check its recipe and further inputs, or try --precision fp32",
)


class Head(Protocol):
    def read(self, outputs: Outputs, options: Sequence[Any]) -> Sequence[Any]:
        """For each image, plain data or an `ImageError`. An image whose option is None did not ask for it."""


def ask_for(top_k: int, logits: bool) -> Wanted:
    """From the options that users set."""
    return {"predictions": top_k, "logits": True} if logits else {"predictions": top_k}
