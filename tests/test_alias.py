"""The two names of the package, in each layout: a checkout, what a wheel unpacks, and an editable install."""

import json
import os
import shutil
import site
import subprocess
import sys

import pytest

from .support import ROOT

SHIM = ROOT / "shims" / "installed_app.py"


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    wheel, editable = tmp_path_factory.mktemp("wheel"), tmp_path_factory.mktemp("editable")
    shutil.copytree(ROOT / "app", wheel / "onnx_classify")
    for folder in (wheel, editable):
        shutil.copy(SHIM, folder / "app.py")
    return {"checkout": [ROOT], "wheel": [wheel], "editable": [editable, ROOT], "two": [wheel, editable]}


def python(folder, path, *arguments, status=0):
    """-S leaves out whatever copy of the project this environment has installed."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*path, *site.getsitepackages()]))}
    done = subprocess.run([sys.executable, "-S", *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return (done.stdout + done.stderr).strip()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("layout", ["checkout", "wheel", "editable", "two"])
@pytest.mark.parametrize("names", ["app, onnx_classify", "onnx_classify, app"])
def test_both_names_give_the_same_objects(tmp_path, layouts, layout, names):
    write(tmp_path, {"app/page.html": "a folder with no Python in it is not the user's package"})
    script = f"""
import {names}, importlib.util, logging
import app.system.host as old, onnx_classify.system.host as new
from app.errors import ClassifyError
assert app is onnx_classify and old is new and ClassifyError is onnx_classify.ClassifyError
assert logging.getLogger("app") is logging.getLogger("onnx_classify")
assert importlib.util.find_spec("app.missing") is None
print(old.__name__, old.__spec__.name)
"""
    assert python(tmp_path, layouts[layout], "-c", script).split() == ["onnx_classify.system.host"] * 2


@pytest.mark.parametrize(("layout", "name"), [("checkout", "app"), ("checkout", "onnx_classify"), ("wheel", "app")])
def test_either_name_runs_as_a_module(tmp_path, layouts, layout, name):
    assert "Usage: classify" in python(tmp_path, layouts[layout], "-m", name, "--help")


def test_a_module_within_runs_by_the_old_name(tmp_path, layouts, monkeypatch):
    monkeypatch.setenv("CLASSIFY_CONFIG", "absent.toml")
    assert "absent.toml" in python(tmp_path, layouts["wheel"], "-m", "app.healthcheck", status=1)


@pytest.mark.parametrize("steps", ["hold; configure; load", "hold; load; configure", "load; hold; configure"])
def test_a_handler_and_level_on_the_old_logger_apply(tmp_path, layouts, steps):
    code = {
        "hold": "old = logging.getLogger('app')",
        "configure": "old.addHandler(logging.StreamHandler()); old.setLevel('INFO'); old.propagate = False",
        "load": "import app.system.cache",
    }
    lines = ["import logging; logging.basicConfig()", *map(code.get, steps.split("; "))]
    assert (
        python(tmp_path, layouts["wheel"], "-c", "\n".join([*lines, "app.system.cache.logger.info('once')"])) == "once"
    )


@pytest.mark.parametrize("layout", ["wheel", "editable"])
@pytest.mark.parametrize(
    ("file", "module"), [("app.py", "app"), ("app/__init__.py", "app"), ("app/main.py", "app.main")]
)
def test_a_users_own_app_wins_even_from_later_on_the_path(tmp_path, layouts, layout, file, module):
    write(tmp_path / "theirs", {file: "print('theirs')"})
    script = f"""
import {module}, logging, onnx_classify.system.host
assert app is not onnx_classify and logging.getLogger("app") is not logging.getLogger("onnx_classify")
"""
    assert python(tmp_path, [*layouts[layout], tmp_path / "theirs"], "-c", script) == "theirs"


def test_a_users_own_app_runs_once_as_a_module(tmp_path, layouts):
    write(tmp_path / "theirs", {"app.py": "print(__name__)"})
    assert python(tmp_path, [*layouts["wheel"], tmp_path / "theirs"], "-m", "app") == "__main__"


def test_a_users_package_with_no_init_file_is_found_beside_the_shim(tmp_path):
    write(tmp_path / "site", {"app.py": SHIM.read_text(), "app/main.py": "print('theirs')"})
    assert python(tmp_path, [tmp_path / "site"], "-c", "import app.main") == "theirs"


def test_a_users_app_is_found_through_an_import_hook_as_setuptools_installs_one(tmp_path, layouts):
    write(tmp_path, {"project/source.py": "print('theirs')"})
    script = """
import importlib.util, sys
class Hook:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, "project/source.py") if name == "app" else None
sys.meta_path.append(Hook)
import app
"""
    assert python(tmp_path, layouts["wheel"], "-c", script) == "theirs"


@pytest.mark.parametrize(("ours", "other"), [("checkout", "wheel"), ("wheel", "checkout")])
def test_a_child_imports_the_copy_that_its_parent_runs(tmp_path, layouts, ours, other):
    write(tmp_path, {"app.py": "raise SystemExit('the app of the user was imported')"})
    script = f"""
import json, subprocess, sys
sys.path.insert(0, {str(layouts[ours][0])!r})
from onnx_classify.system import host
del sys.path[0]
command = [sys.executable, "-P", "-c", "from onnx_classify.system import host; print(host.__file__)"]
print(json.dumps([host.__file__, subprocess.check_output(command, env=host.child_environment(), text=True).strip()]))
"""
    parent, child = json.loads(python(tmp_path, [tmp_path, *layouts[other]], "-c", script))
    assert child == parent and parent.startswith(str(layouts[ours][0]))
