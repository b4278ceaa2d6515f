"""Installed as app.py. It gives way to the user's own `app` if there is one, and is otherwise `onnx_classify`."""

import importlib
import runpy
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path


def is_this_shim(file: Path) -> bool:
    """Told by content, since a second installation may be on the path too."""
    return file.is_file() and b"def is_this_shim" in file.read_bytes()


def find_users_app() -> ModuleSpec | None:
    """What `import app` would find if neither this file nor a checkout of ours were on the path."""
    entries = [entry for entry in sys.path if not Path(entry, "onnx_classify.py").exists()]
    elsewhere = [entry for entry in entries if not is_this_shim(Path(entry, "app.py"))]
    for finder in sys.meta_path:
        spec = finder.find_spec("app", elsewhere) if hasattr(finder, "find_spec") else None
        if spec and spec.origin not in (None, __file__):
            return spec
    # A folder with no __init__.py loses to this file wherever it lies. One with no Python in it is not a package.
    folders = [Path(entry, "app").absolute() for entry in entries]
    spec = ModuleSpec("app", None)
    spec.submodule_search_locations = [str(folder) for folder in folders if any(folder.rglob("*.py"))]
    return spec if spec.submodule_search_locations else None


class UsersApp:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self._spec if name == "app" else None


if users_app := find_users_app():
    sys.meta_path.insert(0, UsersApp(users_app))
    sys.modules.pop("app", None)
else:
    importlib.import_module("onnx_classify.alias")

if __name__ == "__main__":
    runpy.run_module("app", run_name="__main__", alter_sys=True)
else:
    importlib.import_module("app")
