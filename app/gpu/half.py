"""An fp16 copy of a model, made once and cached."""

from pathlib import Path

from ..cache import cache_key, cached_folder
from ..plan import Plan

_CONVERSION_VERSION = 1


def half_precision_model(plan: Plan) -> Path:
    """Inputs and outputs keep their types, but for a tuned plan's image, which the GPU writes in fp16."""
    spec = plan.spec

    def convert(folder: Path) -> None:
        import onnx
        from onnxruntime.transformers.float16 import convert_float_to_float16

        model = onnx.load(spec.path)
        kept = [tensor.name for tensor in (*model.graph.input, *model.graph.output)]
        weights = {weight.name for weight in model.graph.initializer}
        converted = {spec.image_input.name, *weights} if plan.tuned else weights
        half = convert_float_to_float16(model, keep_io_types=[name for name in kept if name not in converted])
        onnx.save(half, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")

    key = cache_key(_CONVERSION_VERSION, spec.content_hash, plan.tuned)
    return cached_folder(plan.cache_dir / "fp16" / key, convert) / "model.onnx"
