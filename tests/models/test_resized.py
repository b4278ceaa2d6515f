import json

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save_file

from onnx_classify.config.settings_loader import load_settings
from onnx_classify.errors import ConfigError
from onnx_classify.models.derived.resized import at_size
from onnx_classify.models.model_loader import load_model


def converted_dinov2(folder, side, depth=1):
    shapes = {"embeddings.cls_token": (1, 1, 16), "embeddings.position_embeddings": (1, 17, 16)}
    layers = {"embeddings.patch_embeddings.projection": (16, 3, 7, 7), "layernorm": (16,)}
    parts = ("attention.query", "attention.key", "attention.value", "output.dense")
    for layer in (f"encoder.layer.{number}" for number in range(depth)):
        layers |= {f"{layer}.{name}": (16, 16) for name in (*(f"attention.{x}" for x in parts), "mlp.fc1", "mlp.fc2")}
        layers |= {f"{layer}.norm{number}": (16,) for number in (1, 2)}
        shapes |= {f"{layer}.layer_scale{number}.lambda1": (16,) for number in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    folder.mkdir()
    # A weight's name seeds it, so that models of different depths share their first layers.
    weights = {name: np.random.default_rng([*name.encode()]).normal(0, 0.25, shape) for name, shape in shapes.items()}
    save_file({name: values.astype(np.float32) for name, values in weights.items()}, folder / "model.safetensors")
    config = {"model_type": "dinov2", "architectures": ["Dinov2Model"], "hidden_size": 16, "num_attention_heads": 2}
    (folder / "config.json").write_text(
        json.dumps({**config, "num_hidden_layers": depth, "image_size": 28, "patch_size": 7})
    )
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "ViTImageProcessor", "size": side})
    )
    settings = load_settings(model=folder, cache_dir=folder.parent / "cache")
    return load_model(settings.models[0], settings.cache_dir, needs_head=False)


def test_a_resized_transformer_equals_one_that_was_converted_at_that_size(tmp_path):
    resized = at_size(converted_dinov2(tmp_path / "small", 28), 40, tmp_path / "cache")
    direct = converted_dinov2(tmp_path / "large", 42)
    feed = {"input": np.random.default_rng(1).standard_normal((2, 3, 42, 42), np.float32)}
    ours, theirs = (onnxruntime.InferenceSession(spec.path).run(None, feed)[0] for spec in (resized, direct))
    assert resized.recipe.size == (42, 42)
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_a_transformer_that_pytorch_exported_keeps_its_size(tmp_path):
    spec = converted_dinov2(tmp_path / "base", 28)
    model = onnx.load(spec.path)
    model.producer_name = "pytorch"
    onnx.save(model, path := tmp_path / "exported.onnx")
    with pytest.raises(ConfigError, match="--size cannot change it"):
        at_size(spec.model_copy(update={"path": path}), 42, tmp_path / "cache")
