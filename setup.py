"""The package is described in pyproject.toml. This only keeps an earlier build's files out of the next."""

import shutil

from setuptools import setup

shutil.rmtree("build/lib/onnx_classify", ignore_errors=True)
setup()
