from collections import Counter

import numpy as np
import onnx
import pytest

from app.backends.ort.transformer import fuse_transformer, may_have_attention
from app.config.loader import load_settings
from app.models.loader import load_model

from ..models.checkpoints import SIZE, write_vit
from .networks import residual_network, run_on_cpu, transformer


def images(count, side=32):
    return {"input": np.random.default_rng(count).normal(size=(count, 3, side, side)).astype(np.float32)}


def fused_operators(path, side=32):
    """Also asserts that the answers stay the same, on other images and another batch size than the rewrite saw."""
    model = onnx.load(path)
    assert may_have_attention(model)
    fuse_transformer(model, images(1, side))
    onnx.checker.check_model(model)
    expected = run_on_cpu(path, images(3, side))
    answers = run_on_cpu(model.SerializeToString(), images(3, side))
    np.testing.assert_allclose(answers, expected, atol=1e-5 * np.abs(expected).max())
    return Counter(node.op_type for node in model.graph.node)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("activation", "gelu"), [("erf", "BiasGelu"), ("tanh", "FastGelu")])
def test_attention_layer_norm_and_gelu_are_fused_however_they_are_spelt(tmp_path, packed, activation, gelu):
    operators = fused_operators(transformer(packed=packed, activation=activation).save(tmp_path / "model.onnx"))
    assert (operators["MultiHeadAttention"], operators["SkipLayerNormalization"], operators[gelu]) == (2, 4, 2)
    # The biases of the patches, the queries and the classifier, and the positions.
    assert (operators["Softmax"], operators["Conv"], operators["Add"]) == (0, 0, 5)


def test_our_own_conversion_is_fused_up_to_its_last_layer_of_one_query(tmp_path):
    write_vit(tmp_path / "vit")
    spec = load_model(load_settings(model=str(tmp_path / "vit")).models[0], tmp_path / "cache")
    operators = fused_operators(spec.path, SIZE)
    assert (operators["MultiHeadAttention"], operators["SkipLayerNormalization"], operators["BiasGelu"]) == (2, 4, 2)


@pytest.mark.parametrize("difference", [{"score_bias": 1.0}, {"heads_first": False}])
def test_attention_that_only_looks_like_the_usual_one_is_kept(tmp_path, difference):
    operators = fused_operators(transformer(packed=False, **difference).save(tmp_path / "model.onnx"))
    assert (operators["MultiHeadAttention"], operators["Softmax"], operators["BiasGelu"]) == (0, 2, 2)


def test_an_activation_that_only_looks_like_gelu_is_kept(tmp_path):
    operators = fused_operators(transformer(activation="steeper").save(tmp_path / "model.onnx"))
    assert (operators["Erf"], operators["MultiHeadAttention"]) == (2, 2)


def test_patches_that_overlap_stay_a_convolution(tmp_path):
    operators = fused_operators(transformer(patch_stride=7).save(tmp_path / "model.onnx"))
    assert (operators["Conv"], operators["MultiHeadAttention"]) == (1, 2)


def test_a_convolutional_network_has_no_attention(tmp_path):
    assert not may_have_attention(onnx.load(residual_network().save(tmp_path / "model.onnx")))
