import os

import pytest

from app.config.loader import load_settings
from app.errors import ConfigError
from app.serving.reloading import SettingsSource
from app.serving.watching import files_of, stamp


def test_a_models_folder_changes_with_its_files_but_not_with_a_log(tmp_path):
    (folder := tmp_path / "model").mkdir()
    files = files_of(load_settings(model=folder, labels=tmp_path / "labels.txt", recipe=tmp_path / "recipe.toml"), [])
    for name in ("model/model.onnx", "model/classify.toml", "labels.txt", "recipe.toml", "model/server.log"):
        before = stamp(files)
        (tmp_path / name).write_text("new")
        assert (stamp(files) == before) == name.endswith(".log")


def test_a_config_that_was_a_pipe_is_not_read_again_as_empty():
    with pytest.raises(ConfigError, match="only once"):
        SettingsSource({"config": os.devnull}).read_again()
