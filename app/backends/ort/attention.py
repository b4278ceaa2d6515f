"""Finds attention between linear layers, and puts MultiHeadAttention in its place."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from .graphs import Array, Editor, attribute, is_operator
from .proposals import Linear, Proposal, linear_making, nearly_equal, new_node, plain_bias

# With one input that varies, each of these only moves its values or scales them.
_REARRANGING = ("Reshape", "Transpose", "Split", "Slice", "Gather", "Squeeze", "Unsqueeze", "Identity", "Mul", "Div")
_UNCHANGING = ("Identity", "Cast")


class _Projection(NamedTuple):
    """What makes the queries, the keys or the values."""

    source: str
    matrix: Array
    bias: Array
    by_head: Array


def attentions(editor: Editor) -> Iterator[Proposal]:
    for mix in editor.nodes:
        if not (is_operator(mix, "MatMul") and len(editor.varying_inputs(mix)) == 2):
            continue
        softmax = editor.makers.get(_back_through(editor, mix.input[0], _UNCHANGING))
        if not (softmax and is_operator(softmax, "Softmax") and attribute(softmax, "axis", -1) in (-1, 3)):
            continue
        # The sum is for transformers' mask, which is all zeros for an image.
        product = editor.makers.get(_back_through(editor, softmax.input[0], ("Mul", "Div", "Add", *_UNCHANGING)))
        if not (product and is_operator(product, "MatMul")):
            continue
        operands = [*product.input, mix.input[1]]
        linears = [x for name in operands if (x := linear_making(editor, _back_through(editor, name, _REARRANGING)))]
        merged = editor.last_rearrangement(mix.output[0])
        if len(linears) == 3:
            following = _linear_reading(editor, merged)
            needs = [
                *operands,
                softmax.input[0],
                merged,
                *(x for linear in linears for x in linear),
                *(following or ()),
            ]
            yield Proposal(needs, partial(_fuse_attention, editor, linears, operands, softmax, merged, following))


def _back_through(editor: Editor, name: str, operators: tuple[str, ...]) -> str:
    while (node := editor.makers.get(name)) and is_operator(node, *operators):
        sources = editor.varying_inputs(node)
        if sources != [node.input[0]] and not (is_operator(node, "Mul", "Add") and len(sources) == 1):
            break
        name = sources[0]
    return name


def _linear_reading(editor: Editor, name: str) -> Linear | None:
    product = editor.only_reader(name)
    total = product and editor.only_reader(product.output[0])
    linear = linear_making(editor, total.output[0]) if total else None
    return linear if linear and linear.source == name and linear.bias else None


def _fuse_attention(
    editor: Editor, linears: list[Linear], operands: list[str], softmax: NodeProto, merged: str, after: Linear | None
) -> None:
    by_head = [editor.value(name) for name in operands]
    if any(part.ndim != 4 for part in by_head):
        return
    by_head[1] = by_head[1].swapaxes(2, 3)
    parts = [x for linear, seen in zip(linears, by_head, strict=True) if (x := _projection(editor, linear, seen))]
    if len(parts) < 3 or by_head[1].shape != by_head[2].shape or by_head[0].shape[:2] != by_head[1].shape[:2]:
        return
    query, key, value = parts
    scores = editor.value(softmax.input[0])
    scale = _ratio(scores, query.by_head @ key.by_head.swapaxes(2, 3))
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = _merge_heads(shares / shares.sum(-1, keepdims=True) @ value.by_head)
    if not scale or scale < 0 or not nearly_equal(editor.value(merged), mixed):
        return

    # With a bias, the operator first copies all three. The key's shifts a whole row of scores, which softmax undoes;
    # the value's comes out of the mixing unchanged, so the next layer can add it.
    biases: list[Array | None] = [query.bias, None, value.bias]
    if after and (later := plain_bias(editor, after)) is not None:
        total = editor.makers[after.output]
        moved = editor.add_weight(f"{merged}/moved_bias", later + value.bias @ editor.value(after.matrix))
        total.input[:] = [after.product, moved]
        biases[2] = None
    nodes, inputs = [], []
    for role, part, bias in zip(("query", "key", "value"), parts, biases, strict=True):
        name = f"{merged}/{role}"
        nodes.append(new_node("MatMul", [part.source, editor.add_weight(f"{name}/matrix", part.matrix)], [name]))
        if bias is not None and bias.any():
            nodes.append(new_node("Add", [name, editor.add_weight(f"{name}/bias", bias)], [f"{name}/biased"]))
        inputs.append(nodes[-1].output[0])
    heads = query.by_head.shape[1]
    editor.replace(merged, *nodes, new_node("MultiHeadAttention", inputs, [merged], num_heads=heads, scale=scale))


def _projection(editor: Editor, linear: Linear, seen: Array) -> _Projection | None:
    """The layer's columns of which `seen`, as [image, head, token, feature], is a multiple."""
    output, bias, flat = editor.value(linear.output), plain_bias(editor, linear), _merge_heads(seen)
    if bias is None or output.shape[:-1] != flat.shape[:-1]:
        return None
    for start in range(0, output.shape[-1], flat.shape[-1]):
        columns = slice(start, start + flat.shape[-1])
        if ratio := _ratio(flat, output[..., columns]):
            return _Projection(linear.source, editor.value(linear.matrix)[:, columns], bias[columns], seen / ratio)
    return None


def _merge_heads(values: Array) -> Array:
    return values.swapaxes(1, 2).reshape(len(values), values.shape[2], -1)


def _ratio(values: Array, base: Array) -> float | None:
    """The number that `base` was multiplied by, if that is how `values` came about."""
    if values.shape != base.shape or not base.any():
        return None
    ratio = float(np.sum(values * base, dtype=np.float64) / np.sum(base * base, dtype=np.float64))
    return ratio if nearly_equal(values, base * ratio) else None
