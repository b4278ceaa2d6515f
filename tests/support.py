"""Tiny real models and images, and the command as a user runs it."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "samples" / "sample.jpg"
COFFEE = ROOT / "samples" / "coffee.jpg"
CLASSIFY = [sys.executable, "-m", "app"]
RED, GREEN, BLUE = (220, 20, 20), (20, 220, 20), (20, 20, 220)


def write_model(path, nodes, inputs, outputs, weights=None):
    """`inputs` and `outputs` are (name, element type, shape); `weights` maps names to arrays."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(*tensor) for tensor in inputs],
        [helper.make_tensor_value_info(*tensor) for tensor in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid("", 17), *(helper.make_opsetid(d, 1) for d in {node.domain for node in nodes} if d)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def write_colour_model(path, batch="batch", size=32, gain=10.0):
    """Logit i is `gain` times the mean of channel i, so classes 0, 1 and 2 are red, green and blue."""
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("Mul", ["means", "gain"], ["logits"]),
    ]
    inputs = [("input", TensorProto.FLOAT, [batch, 3, size, size])]
    return write_model(path, nodes, inputs, [("logits", TensorProto.FLOAT, [batch, 3])], {"gain": np.float32(gain)})


def solid_image(colour, size=(48, 40), format="JPEG", **options):
    buffer = io.BytesIO()
    Image.new("RGB", size, colour).save(buffer, format, **options)
    return buffer.getvalue()


def as_flags(settings):
    return [part for key, value in settings.items() for part in (f"--{key.replace('_', '-')}", str(value))]


def run_classify(*arguments, env=None, text=True, **options):
    command = [*CLASSIFY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=text, env={**os.environ, **(env or {})}, **options)
