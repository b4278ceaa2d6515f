"""Holds what an ONNX file declares, as plain data."""

from typing import Literal

from pydantic import BaseModel

from ...core.spec import TensorSpec

TFLITE_REMEDY = "convert it with `python -m tf2onnx.convert --tflite FILE.tflite --output model.onnx`"
PRODUCER = "onnx-classify"
CARD_KEY = "onnx_classify"
"""Under this key, the metadata of an ONNX file that we wrote holds its recipe and labels."""


class Front(BaseModel, frozen=True, defer_build=True):
    """A front is what a graph's first nodes show of its own preprocessing."""

    white: int | None = None
    """If it scales or normalises pixels, this is the brightest that it expects: 1 or 255."""
    takes_bgr: bool = False
    size: tuple[int, int] | None = None
    """If it resizes the image, this is the height and width that it makes."""
    resize: Literal["stretch", "short_side"] = "stretch"


class GraphFacts(BaseModel, frozen=True, defer_build=True):
    content_hash: str
    file_sizes: dict[str, int]
    """This lists the ONNX file and then its external data, relative to its folder."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    probabilities: tuple[str, ...]
    """These outputs have been through a softmax or sigmoid already."""
    independent: tuple[str, ...] = ()
    """These outputs end in a sigmoid, so each class has a chance of its own."""
    rankings: tuple[str, ...] = ()
    """These outputs hold the best classes or their scores, so a position is no longer a class."""
    finds_boxes: bool
    precision: Literal["fp32", "fp16", "int8"]
    metadata: dict[str, str]
    producer: str = ""
    name: str = ""
    """The graph's name tells its exporter even after another tool has become the producer."""
    opset: int | None = None
    fronts: dict[str, Front] = {}
    """Each input has a front, under its name."""
    quantisation: dict[str, tuple[float, int]] = {}
    """Each quantised output has its step and its zero point here."""
    wrapped: dict[str, tuple[str, ...]] = {}
    """These outputs are a tensor inside a sequence or a map. Each is listed with the map's class names."""
    has_leftover_inputs: bool = False
    """The exporter left inputs that nothing reads. They are not among `inputs`."""
    in_training_mode: bool = False
    scales_by_batch: bool = False
    """The graph quantises each batch by that batch's own range."""
