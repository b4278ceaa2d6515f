"""A model's file that is replaced while it is being read."""

import numpy as np
import pytest
from onnx import TensorProto

from onnx_classify.config.settings_loader import load_settings
from onnx_classify.errors import ModelError
from onnx_classify.models import model_loader

from .checkpoints import write_graph


@pytest.mark.parametrize(("step", "dtype"), [("mended", TensorProto.INT32), ("probe", TensorProto.FLOAT)])
def test_nothing_of_the_new_file_is_cached_for_the_old(tmp_path, monkeypatch, step, dtype):
    def write(classes):
        tail, matrix = [("MatMul", ["x", "matrix"], "y", {})], np.eye(3, classes, dtype=np.float32)
        return write_graph(tmp_path / "m.onnx", dtype=dtype, tail=tail, outputs=[("y", ("n", classes))], matrix=matrix)

    settings, real = load_settings(model=write(3)).models[0], getattr(model_loader, step)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="has changed"):
        patch.setattr(model_loader, step, lambda *arguments: write(4) and real(*arguments))
        model_loader.load_model(settings, tmp_path / "cache")
    write(3)
    assert model_loader.load_model(settings, tmp_path / "cache").classes == 3
