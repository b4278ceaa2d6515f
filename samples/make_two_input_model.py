"""Writes a small ONNX classifier that takes a second input beside the image.

    python samples/make_two_input_model.py two_input.onnx
    classify -m two_input.onnx --input s_id=0 --logits samples/sample.jpg

Its weights are random, so its ten classes mean nothing. `s_id`, from 0 to 3, picks a row of biases.
"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CLASSES, SOURCES, FEATURES = 10, 4, 8


def two_input_model() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    shapes = {"kernel": (FEATURES, 3, 3, 3), "head": (FEATURES, CLASSES), "biases": (SOURCES, CLASSES)}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["input", "kernel"], ["convolved"], strides=[2, 2]),
            helper.make_node("Relu", ["convolved"], ["active"]),
            helper.make_node("GlobalAveragePool", ["active"], ["pooled"]),
            helper.make_node("Flatten", ["pooled"], ["features"]),
            helper.make_node("Gather", ["biases", "s_id"], ["bias"]),
            helper.make_node("Gemm", ["features", "head", "bias"], ["logits"]),
        ],
        "two_input",
        [
            helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 3, 224, 224]),
            helper.make_tensor_value_info("s_id", TensorProto.INT32, [1]),
        ],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, CLASSES])],
        [numpy_helper.from_array(random.standard_normal(shape, np.float32), name) for name, shape in shapes.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "two_input.onnx"
    onnx.save(two_input_model(), path)
    print(path)
