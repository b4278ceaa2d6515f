"""Gives the folder app/ its installed name in a checkout or an editable install. A wheel does not need this file."""

import importlib.util
import runpy
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location("onnx_classify", Path(__file__).with_name("app") / "__init__.py")
assert spec and spec.loader
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

if __name__ == "__main__":
    runpy.run_module(spec.name, run_name="__main__", alter_sys=True)
