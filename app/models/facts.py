"""What an ONNX file declares."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from ..core.spec import TensorSpec

TFLITE_REMEDY = "convert it with `python -m tf2onnx.convert --tflite FILE.tflite --output model.onnx`"


class GraphFacts(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    content_hash: str
    file_sizes: dict[str, int]
    """The ONNX file and then its external data, relative to its folder."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    probabilities: tuple[str, ...]
    """The outputs that have been through a softmax or sigmoid already."""
    independent: tuple[str, ...] = ()
    """Those of them that end in a sigmoid."""
    rankings: tuple[str, ...] = ()
    """The outputs that hold the best classes or their scores, where a position is no longer a class."""
    finds_boxes: bool
    precision: Literal["fp32", "fp16", "int8"]
    metadata: dict[str, str]
    producer: str = ""
    input_ranges: dict[str, int] = {}
    """For an input that the graph itself scales or normalises, the white that it expects: 1 or 255."""
    quantisation: dict[str, tuple[float, int]] = {}
    """The step and the zero point of each output that is quantised."""
    wrapped: dict[str, tuple[str, ...]] = {}
    """The outputs that are a tensor inside a sequence or a map, each with the map's class names."""
    in_training_mode: bool = False
    scales_by_batch: bool = False
    """It quantises each batch by that batch's own range."""
