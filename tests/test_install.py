"""The package as people install it, outside the checkout. These need a package index."""

import json
import os
import platform
import shutil
import subprocess
import sys

import pytest

from .photo_files import cat, save
from .serving.servers import serving, top_label
from .support import RED, ROOT, SAMPLE, as_flags, solid_image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(autouse=True)
def _outside_the_checkout(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)


def run(folder, *command, status=0):
    done = subprocess.run([str(part) for part in command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.scripts = folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
        run(folder, sys.executable, "-m", "venv", "venv")

    def pip(self, *arguments):
        run(self.folder, self.scripts / "python", "-m", "pip", *arguments)

    def classify(self, *arguments, status=0):
        return run(self.folder, self.scripts / "classify", *arguments, status=status)

    def label_the_sample(self, *arguments):
        result = json.loads(self.classify(SAMPLE, "--json", *arguments).stdout)
        return result["provider"], result["predictions"][0]["label"]

    def check_its_one_name(self, colour_model):
        python = self.scripts / "python"
        assert "No module named 'app'" in run(self.folder, python, "-c", "import app", status=1).stderr
        assert "Usage: classify" in run(self.folder, python, "-m", "onnx_classify", "--help").stdout

        (self.folder / "app").mkdir()
        (self.folder / "app" / "__init__.py").write_text("raise SystemExit('their own')")
        assert "their own" in run(self.folder, python, "-c", "import onnx_classify.api, app", status=1).stderr
        command = [self.scripts / "classify", "serve"]
        flags = as_flags({**colour_model, "providers": "cpu"})
        with serving(self.folder, *flags, command=command, env={"PYTHONPATH": os.curdir}) as server:
            assert top_label(server.predict(solid_image(RED))) == "red"


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")


def test_a_built_wheel_holds_every_file_and_classifies_with_no_extra(environment, colour_model):
    source = shutil.copytree(ROOT, environment.folder / "source", ignore=shutil.ignore_patterns(".*", "build"))
    (earlier_build := source / "build" / "lib" / "onnx_classify").mkdir(parents=True)
    (earlier_build / "deleted_since.py").touch()
    environment.pip("wheel", "--no-deps", "--wheel-dir", "dist", source)
    [wheel] = (environment.folder / "dist").iterdir()
    environment.pip("install", "--constraint", ROOT / "constraints.txt", wheel)

    def files(package):
        return {p.relative_to(package) for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts}

    [installed] = (environment.folder / "venv").glob("[Ll]ib/**/site-packages/onnx_classify")
    assert files(installed) == files(ROOT / "app")
    assert {file.name for file in installed.parent.glob("onnx_classify-*/licenses/*")} == {"LICENSE", "NOTICE"}
    assert environment.label_the_sample("--providers", "cpu") == ("cpu", "Egyptian cat")
    (environment.folder / "phone.heic").write_bytes(save(cat(), "HEIC"))
    assert "[heic]" in environment.classify("phone.heic", "--json", status=1).stdout
    environment.check_its_one_name(colour_model)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_a_git_url_installs_and_classifies(environment, colour_model):
    environment.pip("install", "--constraint", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}")
    assert environment.label_the_sample("--providers", "cpu") == ("cpu", "Egyptian cat")
    environment.check_its_one_name(colour_model)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or sys.platform != "linux" or sys.version_info >= (3, 14),
    reason="onnxruntime-openvino has no wheel for this platform",
)
def test_a_runtime_of_ones_own_is_used_with_its_options(environment):
    environment.pip("install", "--constraint", ROOT / "constraints.txt", ROOT)
    environment.pip("uninstall", "--yes", "onnxruntime-gpu", "onnxruntime")
    environment.pip("install", "onnxruntime-openvino==1.24.1")
    config = environment.folder / "openvino.toml"
    options = 'providers = ["openvino", "cpu"]\n[provider_options.openvino]\n'

    config.write_text(options + 'device_type = "CPU"\nnum_of_threads = 2\n')
    assert environment.label_the_sample("--config", config) == ("openvino", "Egyptian cat")
    assert "will run on openvino" in environment.classify("doctor", "--config", config).stdout

    config.write_text(options + 'device_type = "ABACUS"\n')
    assert environment.label_the_sample("--config", config) == ("cpu", "Egyptian cat")
    refused = environment.classify(SAMPLE, "--config", config, "--providers", "openvino", status=2)
    assert "no listed provider" in refused.stderr
