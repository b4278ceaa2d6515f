"""An fp16 copy of a model, made once and cached."""

from pathlib import Path
from typing import TYPE_CHECKING

from ...system.cache import cache_key, cached_folder
from ..plan import Plan

if TYPE_CHECKING:
    from onnx import GraphProto

REWRITTEN = "rewritten"
"""The form with channels last, and with the biases taken out of the convolutions."""

_CONVERSION_VERSION = 3


def input_layout(plan: Plan) -> str:
    return "nhwc" if plan.form == REWRITTEN else plan.spec.recipe.layout


def half_precision_model(plan: Plan) -> Path:
    """Inputs and outputs keep their types, but for a tuned plan's image, which the GPU writes in fp16."""
    spec = plan.spec
    separate = plan.form == REWRITTEN and not plan.options.get("fuse_conv_bias")

    def convert(folder: Path) -> None:
        import onnx
        from onnxruntime.transformers.float16 import convert_float_to_float16

        from .biases import separate_biases

        model = onnx.load(spec.path)
        if separate:
            separate_biases(model)
        if input_layout(plan) != spec.recipe.layout:
            _take_channels_last(model.graph, spec.image_input.name)
        kept = [tensor.name for tensor in (*model.graph.input, *model.graph.output)]
        weights = {weight.name for weight in model.graph.initializer}
        converted = {spec.image_input.name, *weights} if plan.tuned else weights
        half = convert_float_to_float16(model, keep_io_types=[name for name in kept if name not in converted])
        onnx.save(half, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")

    key = cache_key(
        _CONVERSION_VERSION, spec.content_hash, plan.tuned, separate, spec.recipe.layout, input_layout(plan)
    )
    return cached_folder(plan.cache_dir / "fp16" / key, convert) / "model.onnx"


def _take_channels_last(graph: "GraphProto", name: str) -> None:
    """ONNX Runtime transposes the input for cuDNN. This transpose and that one cancel."""
    from onnx import helper

    from .biases import remove_named

    channels_first = f"{name}/channels_first"
    _read_instead(graph, name, channels_first)
    graph.node.insert(0, helper.make_node("Transpose", [name], [channels_first], channels_first, perm=[0, 3, 1, 2]))
    if sides := next(tensor for tensor in graph.input if tensor.name == name).type.tensor_type.shape.dim:
        sides.append(sides.pop(1))
    remove_named(graph.value_info, {name})


def _read_instead(graph: "GraphProto", old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _read_instead(attribute.g, old, new)
