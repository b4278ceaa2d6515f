import os
import signal
from pathlib import Path

import pytest

from onnx_classify.gpu.driver import driver

pytest_plugins = ["tests.browser", "tests.bucket"]

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(autouse=True, scope="session")
def _no_settings_from_the_shell():
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ:
            if name.startswith("CLASSIFY_") and name != "CLASSIFY_CACHE_DIR":
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True, scope="session")
def _children_hear_ctrl_c():
    """A script's background job ignores SIGINT, and so would every process that the tests start."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """Third-party photos, format samples and reference answers, which may not be copied into the project."""
    if not (SHARED / "photos").is_dir():
        pytest.skip("no ../shared folder of reference material beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def colour_model(tmp_path_factory):
    """The `model` and `labels` settings of a tiny model that names an image's strongest colour."""
    from .support import write_colour_model

    folder = tmp_path_factory.mktemp("colour")
    (folder / "colours.txt").write_text("red\ngreen\nblue\n")
    return {"model": str(write_colour_model(folder / "colour.onnx")), "labels": str(folder / "colours.txt")}


@pytest.fixture(scope="session")
def default_model():
    """The default model, or on an offline host the copy that TEST_DEFAULT_MODEL names."""
    return os.environ.get("TEST_DEFAULT_MODEL", "microsoft/resnet-50")


@pytest.fixture
def device(monkeypatch):
    """Makes `gpu` and `other-gpu` rungs that run on a fake device."""
    from .fakes import Device

    return Device().install(monkeypatch, "gpu", "other-gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver().gpus:
        pytest.skip("needs an NVIDIA GPU")
