"""An fp16 copy of a model, made once and cached."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...core.cache import cache_key, cached_folder
from ..plan import Plan

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

REWRITTEN = "rewritten"
"""This is the form with channels last, and with the biases taken out of the convolutions."""

_CONVERSION_VERSION = 3


def input_layout(plan: Plan) -> str:
    return "nhwc" if plan.form == REWRITTEN else plan.spec.recipe.layout


def half_precision_model(plan: Plan) -> Path:
    """Return the copy's path. Inputs and outputs keep their types, but for a tuned plan's image, which is fp16."""
    spec = plan.spec
    separate = plan.form == REWRITTEN and not plan.options.get("fuse_conv_bias")

    def convert(folder: Path) -> None:
        import onnx

        from ...models.graph.nodes import load_inlined
        from .biases import separate_biases

        model, image = load_inlined(spec.path, with_weights=True), spec.image_input
        if separate:
            separate_biases(model)
        if input_layout(plan) != spec.recipe.layout:
            _take_channels_last(model.graph, image.name)
        half = _in_half_precision(model, {image.name} if plan.tuned else set())
        onnx.save(half, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")

    key = cache_key(
        _CONVERSION_VERSION, spec.content_hash, plan.tuned, separate, spec.recipe.layout, input_layout(plan)
    )
    return cached_folder(plan.cache_dir / "fp16" / key, convert) / "model.onnx"


def _in_half_precision(model: "ModelProto", inputs: set[str]) -> "ModelProto":
    """Convert the model to fp16. Of the graph's inputs and outputs, only `inputs` change their type."""
    from onnx import numpy_helper
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from ...models.graph.edits import split_off_weights
    from ...models.graph.nodes import remove_named

    # The converter makes a dozen passes over each weight, so it gets the large ones as inputs.
    light, weights = split_off_weights(model)
    names, largest = {weight.name for weight in weights}, np.finfo(np.float16).max
    kept = {tensor.name for tensor in (*light.graph.input, *light.graph.output)} - names - inputs
    half: ModelProto = convert_float_to_float16(light, keep_io_types=list(kept))
    remove_named(half.graph.input, names)
    for weight in weights:
        values = numpy_helper.to_array(weight).clip(-largest, largest).astype(np.float16)
        half.graph.initializer.append(numpy_helper.from_array(values, weight.name))
    return half


def _take_channels_last(graph: "GraphProto", name: str) -> None:
    """Make the input NHWC, by a transpose that cancels the one that ONNX Runtime adds for cuDNN."""
    from onnx import helper

    from ...models.graph.edits import read_instead
    from ...models.graph.nodes import remove_named

    channels_first = f"{name}/channels_first"
    read_instead(graph, name, channels_first)
    graph.node.insert(0, helper.make_node("Transpose", [name], [channels_first], channels_first, perm=[0, 3, 1, 2]))
    if sides := next(tensor for tensor in graph.input if tensor.name == name).type.tensor_type.shape.dim:
        sides.append(sides.pop(1))
    remove_named(graph.value_info, {name})
