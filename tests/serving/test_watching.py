import asyncio
import os
from types import SimpleNamespace

import pytest

from onnx_classify.config.settings_loader import load_settings
from onnx_classify.core.spec import AsFound
from onnx_classify.errors import ClassifyError, ConfigError
from onnx_classify.serving.loading import load_specs
from onnx_classify.serving.metrics import Tally
from onnx_classify.serving.reloading import Reloader, SettingsSource, _renames_classes_alone
from onnx_classify.serving.watching import ModelFiles, files_of, stamp

from ..models.checkpoints import write_two_heads


def test_a_models_folder_changes_with_its_files_but_not_with_a_log(tmp_path):
    (folder := tmp_path / "model").mkdir()
    files = files_of(load_settings(model=folder, labels=tmp_path / "labels.txt", recipe=tmp_path / "recipe.toml"), [])
    for name in ("model/model.onnx", "model/classify.toml", "labels.txt", "recipe.toml", "model/server.log"):
        before = stamp(files)
        (tmp_path / name).write_text("new")
        assert (stamp(files) == before) == name.endswith(".log")


def test_a_config_that_was_a_pipe_is_not_read_again_as_empty():
    with pytest.raises(ConfigError, match="only once"):
        SettingsSource({"config": os.devnull}).read_again(load_settings())


@pytest.mark.parametrize(
    ("flags", "left", "message"),
    [
        ({}, "", "sets nothing"),
        ({}, "labels = 'labels.txt'", "no longer names a model"),
        ({"model": "other.onnx"}, "# to be written", "sets nothing"),
    ],
)
def test_a_config_that_has_lost_its_content_does_not_bring_back_the_defaults(tmp_path, flags, left, message):
    (config := tmp_path / "server.toml").write_text("labels = 'labels.txt'\nmodel = 'model.onnx'\n")
    before = (source := SettingsSource({"config": config, **flags})).read()
    assert source.read_again(before) == before
    config.write_text(left)
    with pytest.raises(ConfigError, match=message):
        source.read_again(before)


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_config_that_is_edited_just_after_it_was_read_is_not_missed(tmp_path, top_k):
    (config := tmp_path / "server.toml").write_text("top_k = 1\n")
    settings = (source := SettingsSource({"config": config, "watch": True})).read()
    config.write_text(f"top_k = {top_k}\n")
    reloader = Reloader(source, settings, lambda settings: SimpleNamespace(settings=settings), None, Tally())
    assert asyncio.run(reloader.is_due()) == (top_k == 2)


@pytest.mark.parametrize("kind", ["metadata", "maps"])
@pytest.mark.parametrize(
    ("tone", "logits", "waits"), [("ABC", "RGB", True), ("CBA", "RGB", True), ("ABC", "BGR", False)]
)
def test_renamed_classes_wait_for_the_labels_of_their_own_output(tmp_path, kind, tone, logits, waits):
    def load(inside, **labels):
        path = write_two_heads(tmp_path / "m.onnx", kind, inside)
        for name, names in labels.items():
            (tmp_path / f"{name}.txt").write_text("\n".join(names))
        outputs = {name: {"labels": tmp_path / f"{name}.txt"} for name in labels}
        return load_specs(load_settings(model=path, outputs=outputs))[0]

    old, new = load("rgb", tone="ABC", logits="RGB"), load("bgr", tone=tone, logits=logits)
    assert _renames_classes_alone(old, new) == waits


def spec_in(folder):
    files = (folder / "model.onnx", folder / "model.onnx.data")
    return SimpleNamespace(name="m", as_found=AsFound(files=files, labels=(None,)))


class Served:
    """A model's files, with the delivery that a server would have noted of them."""

    def __init__(self, folder, kind):
        self.folder, self.writes = folder, 0
        self.write("model.onnx", "model.onnx.data", "model_int8.onnx", "labels.json", "recipe.toml", "classify.toml")
        named = {"model": folder / "model.onnx", "labels": folder / "labels.json", "recipe": folder / "recipe.toml"}
        self.settings = load_settings(
            **{"folder": {"model": folder}, "beside": {"model": named["model"]}, "named": named}[kind]
        )
        self.spec = spec_in(folder)
        self.delivery = ModelFiles(self.settings.models[0], self.spec, self.stamps())

    def write(self, *names):
        self.writes += 1
        for name in names:
            (self.folder / name).write_text("x" * self.writes)

    def stamps(self):
        return stamp(files_of(self.settings, [self.spec]))

    def reload(self):
        """Return why the files are held back, or None once they have been taken."""
        try:
            self.delivery.check_whole(self.stamps())
        except ClassifyError as error:
            return error.message
        before, self.delivery = self.delivery, ModelFiles(self.settings.models[0], self.spec, self.stamps())
        self.delivery.follow(before)
        return None


@pytest.fixture(params=["folder", "beside", "named"])
def served(request, tmp_path):
    return Served(tmp_path, request.param)


@pytest.mark.parametrize("first", ["labels.json", "recipe.toml", "model.onnx.data"])
def test_no_file_goes_live_before_the_weights_that_it_belongs_to(served, first):
    served.write(first)
    assert f"since {first} has changed but model.onnx" in served.reload()
    served.write("model.onnx", "model.onnx.data")
    assert served.reload() is None


def test_weights_may_come_alone_and_their_labels_may_follow_once(served):
    served.write("model.onnx", "model.onnx.data")
    assert served.delivery.has_weights_alone(served.stamps())
    assert served.reload() is None
    for name in ("labels.json", "recipe.toml"):
        served.write(name)
        assert served.reload() is None
    served.write("labels.json")
    assert "half copied" in served.reload()
    served.write("model.onnx", "model.onnx.data", "recipe.toml")
    assert not served.delivery.has_weights_alone(served.stamps())


def test_a_file_that_is_gone_is_waited_for_even_under_new_weights(served):
    labels = (served.folder / "labels.json").read_bytes()
    (served.folder / "labels.json").unlink()
    assert "labels.json is gone" in served.reload()
    (served.folder / "labels.json").write_bytes(labels)
    assert served.reload() is None
    (served.folder / "recipe.toml").unlink()
    served.write("model.onnx", "model.onnx.data")
    assert "recipe.toml is gone" in served.reload()


def test_a_new_threshold_or_mode_needs_no_new_weights(served):
    served.write("classify.toml", "model_int8.onnx")
    (served.folder / "model.onnx").chmod(0o600)
    assert served.reload() is None


def test_the_labels_of_a_hub_model_have_no_weights_to_wait_for(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("old")
    settings = load_settings(model="someone/model", labels=labels)
    spec = spec_in(tmp_path)
    (tmp_path / "model.onnx.data").write_text("cached")
    delivery = ModelFiles(settings.models[0], spec, stamp(files_of(settings, [spec])))
    labels.write_text("newer")
    assert delivery.check_whole(stamp(files_of(settings, [spec]))) is None
