import pytest

from app.config.settings import ModelSettings
from app.models.loader import load_model


@pytest.fixture
def load(tmp_path):
    """`load_model` with a cache of its own."""
    return lambda model, **settings: load_model(ModelSettings(model=str(model), **settings), tmp_path / "cache")
