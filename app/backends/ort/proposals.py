"""What a transformer's rewrites are made of.

Every exporter spells the heads' reshapes and GELU's formula in its own way. So the graph's structure only proposes a
place, and the values that one run gives there decide what it computes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, defs, helper

from .graphs import CONTRIBUTED, Array, Editor, is_operator


class Proposal(NamedTuple):
    needs: list[str]
    """The tensors whose values `apply` reads."""
    apply: Callable[[], None]


class Linear(NamedTuple):
    """Tensors' names. Without a bias, the product is the output."""

    source: str
    matrix: str
    product: str
    bias: str
    output: str


def linear_making(editor: Editor, output: str) -> Linear | None:
    node, product, bias = editor.makers.get(output), output, ""
    if node and is_operator(node, "Add") and len(editor.varying_inputs(node)) == 1:
        bias, product = sorted(node.input, key=editor.varying.__contains__)
        node = editor.makers.get(product)
    if node and is_operator(node, "MatMul") and editor.varying_inputs(node) == [node.input[0]]:
        return Linear(node.input[0], node.input[1], product, bias, output)
    return None


def plain_bias(editor: Editor, linear: Linear) -> Array | None:
    """None unless the layer has one matrix for all images, and one bias for all tokens."""
    matrix = editor.value(linear.matrix)
    bias = editor.value(linear.bias) if linear.bias else np.zeros(matrix.shape[-1], matrix.dtype)
    return bias if matrix.ndim == 2 and bias.shape == matrix.shape[1:] else None


def nearly_equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and bool(np.abs(first - second).max() <= 1e-4 * np.abs(first).max())


def new_node(operator: str, inputs: list[str], outputs: list[str], **attributes: Any) -> NodeProto:
    domain = "" if defs.has(operator) else CONTRIBUTED
    return helper.make_node(operator, inputs, outputs, f"{outputs[0]}/{operator}", domain=domain, **attributes)
