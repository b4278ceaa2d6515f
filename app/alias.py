"""Importing this makes `app`, the package's first name, give the same modules and logger as `onnx_classify`."""

import importlib.util
import logging
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Alias:
    def find_spec(self: Any, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        real = importlib.util.find_spec(_real_name(name)) if name.startswith("app.") else None
        return real and ModuleSpec(name, self, origin=real.origin, is_package=bool(real.submodule_search_locations))

    def create_module(self, spec: ModuleSpec) -> None:
        """The default will do, since `exec_module` puts the real one in its place."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_real_name(module.__name__))

    def get_code(self, name: str) -> Any:
        """For `python -m`."""
        real: Any = importlib.util.find_spec(_real_name(name))
        return real.loader.get_code(real.name)


def _real_name(name: str) -> str:
    return name.replace("app", "onnx_classify", 1)


sys.meta_path.insert(0, _Alias())
sys.modules["app"] = sys.modules["onnx_classify"]

_logger, _old = logging.getLogger("onnx_classify"), logging.getLogger("app")
_logger.handlers += _old.handlers
_logger.propagate &= _old.propagate
_logger.setLevel(_old.level or _logger.level)
_old.__dict__ = _logger.__dict__  # for code that already holds the old one
logging.root.manager.loggerDict["app"] = _logger
