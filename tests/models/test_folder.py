import shutil

import numpy as np
import pytest

from app.errors import ConfigError, ModelError
from app.models.folder import write_model_folder

from .checkpoints import IMAGES, run, write_external, write_graph, write_json, write_timm_resnet


def described(spec):
    return spec.model_dump(exclude={"name", "path", "external_files", "content_hash"})


def test_a_converted_model_needs_nothing_but_its_folder(load, tmp_path):
    expected = write_timm_resnet(tmp_path / "source", classes=1000)
    spec = load(tmp_path / "source")
    write_model_folder(spec, tmp_path / "out")
    shutil.rmtree(tmp_path / "source")
    shutil.rmtree(tmp_path / "cache")
    assert described(load(tmp_path / "out")) == described(spec)
    alone = shutil.copy(tmp_path / "out" / "model.onnx", tmp_path / "alone.onnx")
    np.testing.assert_allclose(run(load(alone), IMAGES), expected, atol=1e-4)


def test_a_users_model_keeps_its_weights_settings_and_odd_labels(load, tmp_path):
    write_json(tmp_path / "names.json", ['0: "猫"', "two\nlines", "n01440764 tench"])
    model = write_external(tmp_path / "source" / "mine.onnx")
    spec = load(model, labels=tmp_path / "names.json", activation="sigmoid", recipe={"resize": "pad"})
    write_model_folder(spec, tmp_path / "out")
    shutil.rmtree(tmp_path / "source")
    copy = load(tmp_path / "out")
    assert (described(copy), copy.content_hash) == (described(spec), spec.content_hash)
    write_model_folder(copy, tmp_path / "out")
    assert load(tmp_path / "out") == copy


def test_the_stored_activation_belongs_to_the_stored_output(load, tmp_path):
    tail = [("Identity", ["x"], "raw", {}), ("Softmax", ["x"], "ready", {})]
    model = write_graph(tmp_path / "m.onnx", tail=tail, outputs=[("raw", ("n", 3)), ("ready", ("n", 3))])
    write_model_folder(load(model, output_name="ready"), tmp_path / "out")
    assert load(tmp_path / "out").activation == "none"
    assert load(tmp_path / "out", output_name="raw").activation == "softmax"


def test_a_folder_can_be_put_together_by_hand(load, tmp_path):
    write_external(tmp_path / "mine" / "birds.onnx")
    (tmp_path / "mine" / "labels.txt").write_text("hen\nowl\njay\n")
    (tmp_path / "mine" / "recipe.toml").write_text("mean = 0.5\n")
    spec = load(tmp_path / "mine")
    assert (spec.labels, spec.recipe.mean) == (("hen", "owl", "jay"), (0.5,))


def test_a_folder_that_is_incomplete_or_from_a_later_release_is_refused(load, tmp_path):
    write_model_folder(load(write_graph(tmp_path / "m.onnx")), tmp_path / "out")
    (tmp_path / "out" / "recipe.toml").unlink()
    with pytest.raises(ModelError, match=r"lost its recipe\.toml"):
        load(tmp_path / "out")
    (tmp_path / "out" / "classify.toml").write_text("version = 2")
    with pytest.raises(ConfigError, match="upgrade onnx-classify"):
        load(tmp_path / "out")


def test_a_folder_that_cannot_be_written_is_named(load, tmp_path):
    model = write_graph(tmp_path / "m.onnx")
    with pytest.raises(ConfigError, match="cannot write the model folder"):
        write_model_folder(load(model), model / "out")
