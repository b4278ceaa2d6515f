import pytest

from ..heads.surfaces import classify
from ..support import as_flags


@pytest.fixture
def job(colour_model, tmp_path, monkeypatch):
    """Runs the command in this process, from `tmp_path`, and gives its exit status."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: classify(*arguments, *as_flags(colour_model), "--providers", "cpu")
