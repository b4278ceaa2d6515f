"""The seam for what is read from a model's outputs. The command imports this as it starts, so it stays light."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from ..errors import ImageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..core.spec import ModelSpec
    from ..preprocess import Pixels

Option = TypeVar("Option")

Outputs: TypeAlias = Mapping[str, "NDArray[Any]"]
"""A batch's outputs are kept by name, and each has one flat row for an image."""


class RankedOutputs(dict[str, "NDArray[Any]"]):
    """A runner may give these outputs, with the best classes of some already found, as by `gpu/ranking.py`."""

    ranked: Mapping[str, "NDArray[Any]"]


NOT_FINITE = ImageError(
    "inference_failed",
    "the model's output holds NaN or infinity; check its recipe and further inputs",
)


class RunningModel(NamedTuple):
    """A head is opened for this, and opened again whenever the graph or the provider changes."""

    spec: "ModelSpec"
    why_no_added_outputs: str = ""
    """This is the message for a head whose `added_output` the graph turns out to lack."""


class Photo(Protocol):
    """A head that needs the picture gets this view of an image that the model has answered."""

    @property
    def picture(self) -> "Pixels":
        """Return the resized and cropped RGB pixels that the model saw."""

    def upright_size(self) -> tuple[int, int]:
        """Return the width and height of the whole photo."""

    def upright_pixels(self, longest_side: int) -> "Pixels":
        """Decode the whole photo again, and shrink it if a side is longer than `longest_side`."""

    def infer(self, pictures: Sequence["Pixels"]) -> "NDArray[Any]":
        """Run the model on other pictures of its size, and return a row of its raw output for each."""


class Head(Generic[Option]):
    """A head fills one field of `Result`. It overrides `read`, `finish` or both, and has a line in `registry.py`."""

    added_output: ClassVar[str | None] = None
    """The head reads this key of the spec's `extra_outputs`, which the runtime adds to the graph once it is needed."""
    needs_picture: ClassVar[bool] = False
    """The engine keeps the picture, and calls `finish` on another thread than the model's."""
    is_slow: ClassVar[bool] = False
    """`finish` may take seconds or call `Photo.infer`, so the quick heads must not queue behind it."""

    def __init__(self, model: RunningModel) -> None:
        self.spec = model.spec

    def read(self, outputs: Outputs, options: Sequence[Option | None]) -> Sequence[Any]:
        """Return plain data or an `ImageError` for each image of a batch. One whose option is None did not ask."""
        return [None] * len(options)

    def finish(self, value: Any, option: Option, photo: Photo) -> Any:
        """Return the field for one image, given the `value` that `read` gave. It may raise `ImageError`."""
        return value
