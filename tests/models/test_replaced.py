"""A model's file that is replaced while it is being read, or before it is run."""

import numpy as np
import pytest
from onnx import TensorProto

from onnx_classify import Classifier
from onnx_classify.config.settings_loader import load_settings
from onnx_classify.errors import ModelError
from onnx_classify.models import model_loader, repository

from ..heads.surfaces import classify
from ..serving.volume import Volume
from .checkpoints import write_graph, write_timm_resnet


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


def test_a_checkpoint_that_is_swapped_while_it_is_converted_is_neither_run_nor_cached(tmp_path, monkeypatch):
    def point_at(version):
        (tmp_path / "live").unlink(missing_ok=True)
        (tmp_path / "live").symlink_to(version)

    for version in ("old", "new"):
        write_timm_resnet(tmp_path / version)
    point_at("old")
    real = repository.convert_into
    monkeypatch.setattr(repository, "convert_into", lambda *arguments: point_at("new") or real(*arguments))
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        Classifier(tmp_path / "live", cache_dir=tmp_path / "cache")
    assert not list((tmp_path / "cache").rglob("*.onnx"))


@pytest.mark.parametrize("cache", ["cache", "."])
def test_new_weights_do_not_run_under_the_labels_that_were_read_before(tmp_path, cache):
    (folder := tmp_path / "models").mkdir()
    volume, files = Volume(folder), {"model": folder / "model.onnx", "labels": folder / "labels.txt"}
    settings = load_settings(**files, providers="cpu", cache_dir=tmp_path / cache)
    spec = model_loader.load_model(settings.models[0], settings.cache_dir)
    volume.swap("german")
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        Classifier.from_settings(settings, "few", spec)


def test_a_mended_copy_of_old_weights_does_not_get_the_new_labels(tmp_path, monkeypatch):
    volume, real = Volume(tmp_path), model_loader.probe
    write_graph(tmp_path / "english/model.onnx", dtype=TensorProto.INT32)
    monkeypatch.setattr(model_loader, "probe", lambda *arguments: volume.swap("german") or real(*arguments))
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        Classifier(tmp_path / "model.onnx", labels=tmp_path / "labels.txt", cache_dir=tmp_path / "cache")


def test_pull_writes_no_folder_of_new_weights_and_old_labels(tmp_path, monkeypatch):
    volume, real = Volume(tmp_path), Classifier.close
    monkeypatch.setattr(Classifier, "close", lambda classifier: volume.swap("german") or real(classifier))
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        classify("pull", *volume.flags[1:], "--providers", "cpu", "--output", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
