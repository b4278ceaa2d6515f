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
CLASSIFY = [sys.executable, "-m", "onnx_classify"]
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


def write_residual_model(path, *, skip="same", size=32):
    """A stem, a pool and two residual blocks, with random weights. The second block adds what `skip` names."""
    chance, nodes, weights = np.random.default_rng(0), [], {}

    def add(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(*shape):
        weights[name := f"w{len(weights)}"] = chance.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        return name

    def conv(source, inputs, outputs, side):
        return add("Conv", source, weight(outputs, inputs, side, side), weight(outputs), pads=[side // 2] * 4)

    stem = add("MaxPool", add("Relu", conv("input", 3, 8, 3)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    first = add("Relu", add("Add", conv(add("Relu", conv(stem, 8, 8, 3)), 8, 16, 1), conv(stem, 8, 16, 1)))
    branch = conv(first, 16, 16, 3)
    skipped = {
        "same": lambda: first,
        "itself": lambda: branch,
        "broadcast": lambda: add("GlobalAveragePool", first),
        "constant": lambda: weight(16, 1, 1),
    }[skip]()
    second = add("Mul", add("Relu", add("Add", skipped, branch)), add("Sigmoid", branch))
    nodes.append(helper.make_node("Flatten", [add("GlobalAveragePool", second)], ["logits"]))
    inputs = [("input", TensorProto.FLOAT, ["n", 3, size, size])]
    return write_model(path, nodes, inputs, [("logits", TensorProto.FLOAT, ["n", 16])], weights)
