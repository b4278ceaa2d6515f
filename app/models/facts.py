"""What an ONNX file declares."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from ..core.spec import TensorSpec


class GraphFacts(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    content_hash: str
    file_sizes: dict[str, int]
    """The ONNX file and then its external data, relative to its folder."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    probabilities: tuple[str, ...]
    """The outputs that have been through a softmax or sigmoid already."""
    rankings: tuple[str, ...] = ()
    """The outputs that hold the best classes or their scores, where a position is no longer a class."""
    finds_boxes: bool
    precision: Literal["fp32", "fp16", "int8"]
    metadata: dict[str, str]
