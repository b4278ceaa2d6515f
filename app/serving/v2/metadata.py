"""What a client reads to configure itself."""

import math

from msgspec import Struct

from ...core.spec import ModelSpec, TensorSpec
from ...version import VERSION
from ..service import Model

DATATYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
}
FILES_INPUT = "image"
TENSOR_VERSION = "tensor"
"""Under this version a model shows its graph's inputs alone, for clients that insist on one input."""
_PLATFORM = "onnxruntime_onnx"


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(Struct):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


SERVER = ServerMetadata("onnx-classify", VERSION, ["binary_tensor_data", "classification", "model_configuration"])


def describe(model: Model, version: str) -> ModelMetadata:
    spec = model.spec
    tensor = TensorMetadata(spec.image_input.name, DATATYPES[spec.image_input.dtype], [-1, *spec.recipe.input_shape])
    further = [
        TensorMetadata(each.name, DATATYPES[each.dtype], [-1, *one_image_shape(spec, each)])
        for each in spec.further_inputs
    ]
    inputs = [TensorMetadata(FILES_INPUT, "BYTES", [-1, 1]), *further, *[tensor] * (tensor.name != FILES_INPUT)]
    shape = output_shape(spec, model.engine.status().classes or -1)
    output = TensorMetadata(spec.output.name, DATATYPES[spec.output.dtype], [-1, *shape])
    return ModelMetadata(
        spec.name, ["1"], _PLATFORM, [tensor, *further] if version == TENSOR_VERSION else inputs, [output]
    )


def configuration(model: Model, version: str, max_images: int) -> dict[str, object]:
    """Triton's own."""
    spec, metadata = model.spec, describe(model, version)
    further = {tensor.name for tensor in spec.further_inputs}
    has_choice = len(metadata.inputs) > 1 + len(further)

    def configured(tensor: TensorMetadata) -> dict[str, object]:
        data_type = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        return {"name": tensor.name, "data_type": f"TYPE_{data_type}", "dims": tensor.shape[1:]}

    def configured_input(tensor: TensorMetadata) -> dict[str, object]:
        is_image = tensor.name not in further
        layout = spec.recipe.layout.upper() if is_image and tensor.datatype != "BYTES" else "NONE"
        return {**configured(tensor), "format": f"FORMAT_{layout}", "optional": is_image and has_choice}

    return {
        "name": spec.name,
        "platform": _PLATFORM,
        "max_batch_size": max_images,
        "input": [*map(configured_input, metadata.inputs)],
        "output": [*map(configured, metadata.outputs)],
    }


def one_image_shape(spec: ModelSpec, tensor: TensorSpec) -> list[int]:
    """`tensor`'s shape without its batch axis, and at least one-dimensional."""
    batched = tensor.shape[:1] in ((1,), spec.image_input.shape[:1])
    return [size if isinstance(size, int) else -1 for size in tensor.shape[batched:]] or [1]


def output_shape(spec: ModelSpec, classes: int) -> list[int]:
    shape = one_image_shape(spec, spec.output)
    return shape if math.prod(shape) == classes and min(shape) > 0 else [classes]
