import numpy as np
import onnxruntime
import pytest

from onnx_classify.backends.fused.translation import Task, translate
from onnx_classify.models.derived.backbones import with_broad_embedding
from onnx_classify.models.derived.new_head import Boundary, LinearHead, write_with_new_head
from onnx_classify.models.derived.resized import at_size
from onnx_classify.tools.training.unknown_threshold import unit

from .test_resized import converted_dinov2

FEED = {"input": np.random.default_rng(1).standard_normal((2, 3, 42, 42), np.float32)}


def outputs_of(path):
    return onnxruntime.InferenceSession(path).run(None, FEED)


def test_a_broad_embedding_is_that_of_all_layers_beside_that_of_all_but_the_last(tmp_path):
    whole, shorter = (converted_dinov2(tmp_path / str(depth), 42, depth) for depth in (2, 1))
    [broad] = outputs_of(with_broad_embedding(whole, tmp_path / "cache").path)
    assert broad == pytest.approx(np.hstack([unit(outputs_of(each.path)[0]) for each in (whole, shorter)]), abs=1e-4)


def test_a_head_on_a_broad_embedding_of_another_size_keeps_the_fused_form(tmp_path):
    cache = tmp_path / "cache"
    base = with_broad_embedding(at_size(converted_dinov2(tmp_path / "base", 28, 2), 42, cache), cache)
    [vectors] = outputs_of(base.path)
    boundary = Boundary(unit(vectors), unit(vectors)[:1], 0.5)
    write_with_new_head(base, LinearHead(("a", "b"), vectors, np.zeros(2), boundary), tmp_path / "learnt")
    logits, distances = outputs_of(path := tmp_path / "learnt" / "model.onnx")
    assert logits == pytest.approx(vectors @ vectors.T, abs=1e-4)
    assert distances[:, 0] == pytest.approx(boundary.distances(unit(vectors)), abs=1e-3)
    task = Task("input", "nchw", ["logits", "distance"], (), "float16")
    assert translate(path, task, {"input": FEED["input"][:1]}).tail is None
