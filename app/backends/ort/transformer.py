"""Gives a vision transformer ONNX Runtime's fused operators."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise

import numpy as np
from onnx import ModelProto, NodeProto

from .attention import attentions
from .graphs import Array, Editor, attribute, has_subgraph, is_operator, prepare_for_rewriting
from .proposals import Proposal, linear_making, nearly_equal, new_node, plain_bias

_SMOOTH = ("Add", "Mul", "Div", "Pow", "Erf", "Tanh", "Gelu")
_GELUS: dict[str, Callable[[float], float]] = {
    "BiasGelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "FastGelu": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def may_have_attention(model: ModelProto) -> bool:
    """By its structure alone, so it needs no weights."""
    return not has_subgraph(model.graph) and any(attentions(Editor(model)))


def fuse_transformer(model: ModelProto, sample: Mapping[str, Array]) -> None:
    """In place, on an fp32 model that may have attention. `sample` is an input without regularities."""
    prepare_for_rewriting(model)
    editor = Editor(model)
    # Attention comes first, since it changes biases that the layer norms take in.
    proposals = [*attentions(editor), *_gelus(editor), *_layer_norms(editor), *_patches(editor)]
    editor.run(sample, (name for proposal in proposals for name in proposal.needs))
    for proposal in proposals:
        proposal.apply()
    editor.finish()


def _gelus(editor: Editor) -> Iterator[Proposal]:
    for node in editor.nodes:
        if is_operator(node, "MatMul") and node.input[0] in editor.varying:
            result, pending, sources = node.input[0], {node.input[0]}, set[str]()
            while pending and len(sources) < 2:
                maker = editor.makers.get(name := pending.pop())
                if maker and is_operator(maker, *_SMOOTH) and not linear_making(editor, name):
                    pending.update(editor.varying_inputs(maker))
                else:
                    sources.add(name)
            if len(sources) == 1 and (linear := linear_making(editor, *sources)) and linear.bias:
                yield Proposal([result, *linear], partial(_fuse_gelu, editor, linear.output, result))


def _fuse_gelu(editor: Editor, source: str, result: str) -> None:
    linear, given, seen = linear_making(editor, source), editor.value(source), editor.value(result)
    if linear and (bias := plain_bias(editor, linear)) is not None and given.shape == seen.shape:
        # Two tokens show every feature.
        given, seen = (values.reshape(-1, len(bias))[[0, -1]] for values in (given, seen))
        for operator, function in _GELUS.items():
            if np.allclose(seen, np.vectorize(function)(given), rtol=1e-5, atol=1e-5):
                inputs = [linear.product, editor.add_weight(f"{result}/gelu_bias", bias)]
                editor.replace(result, new_node(operator, inputs, [result]))
                return


def _layer_norms(editor: Editor) -> Iterator[Proposal]:
    sums = set()
    for norm in editor.nodes:
        if not (
            is_operator(norm, "LayerNormalization") and len(norm.output) == 1 and attribute(norm, "axis", -1) == -1
        ):
            continue
        total = editor.makers.get(norm.input[0])
        is_sum = total and is_operator(total, "Add") and len(editor.varying_inputs(total)) == 2
        if total and is_sum and editor.varying_inputs(norm) == [norm.input[0]] and norm.input[0] not in sums:
            sums.add(norm.input[0])
            needs = [
                *norm.input[1:],
                *total.input,
                *(x for term in total.input for x in linear_making(editor, term) or ()),
            ]
            yield Proposal(needs, partial(_fuse_layer_norm, editor, total, norm))


def _fuse_layer_norm(editor: Editor, total: NodeProto, norm: NodeProto) -> None:
    """The residual sum, the bias of one of its terms, and the norm become one pass."""
    first, second = terms = list(total.input)
    shape, normed = editor.value(first).shape, norm.output[0]
    gain = editor.value(norm.input[1])
    shift = editor.value(norm.input[2]) if any(norm.input[2:]) else np.zeros_like(gain)
    if len(shape) != 3 or editor.value(second).shape != shape or not gain.shape == shift.shape == shape[2:]:
        return
    weights = [editor.add_weight(f"{normed}/gain", gain), editor.add_weight(f"{normed}/shift", shift)]
    for term, other in ((first, second), (second, first)):
        if (linear := linear_making(editor, term)) and (bias := plain_bias(editor, linear)) is not None:
            terms = [linear.product, other]
            weights.append(editor.add_weight(f"{normed}/bias", bias))
            break
    outputs, epsilon = [normed, "", "", total.output[0]], attribute(norm, "epsilon", 1e-5)
    editor.replace(total.output[0], new_node("SkipLayerNormalization", [*terms, *weights], outputs, epsilon=epsilon))
    editor.replace(normed)


def _patches(editor: Editor) -> Iterator[Proposal]:
    for conv in editor.nodes:
        if is_operator(conv, "Conv") and editor.varying_inputs(conv) == [conv.input[0]]:
            tokens = editor.last_rearrangement(conv.output[0])
            yield Proposal([*conv.input, tokens], partial(_fuse_patches, editor, conv, tokens))


def _fuse_patches(editor: Editor, conv: NodeProto, tokens: str) -> None:
    """cuDNN takes six times as long over the patches as a matrix product does."""
    image, kernel = editor.value(conv.input[0]), editor.value(conv.input[1])
    if image.ndim != 4 or image.shape[1] != kernel.shape[1] or any(np.mod(image.shape[2:], kernel.shape[2:])):
        return
    (_, channels, height, width), (features, _, rows, columns) = image.shape, kernel.shape
    strips = [-1, rows, width // columns, columns * channels]
    flat = [-1, height // rows * width // columns, rows * columns * channels]
    matrix = kernel.transpose(2, 3, 1, 0).reshape(-1, features)
    bias = editor.value(conv.input[2]) if any(conv.input[2:]) else np.zeros(features, kernel.dtype)
    patches = image.transpose(0, 2, 3, 1).reshape(strips).swapaxes(1, 2).reshape(flat)
    if not nearly_equal(editor.value(tokens), patches @ matrix + bias):
        return
    steps: list[tuple[str, Array | list[int]]] = [
        ("Transpose", [0, 2, 3, 1]),
        ("Reshape", np.array(strips, np.int64)),
        ("Transpose", [0, 2, 1, 3]),
        ("Reshape", np.array(flat, np.int64)),
        ("MatMul", matrix),
        ("Add", bias),
    ]
    names = [conv.input[0], *(f"{tokens}/patches_{place}" for place in range(1, len(steps))), tokens]
    nodes = [
        new_node(operator, [source], [made], perm=given)
        if isinstance(given, list)
        else new_node(operator, [source, editor.add_weight(f"{made}/operand", given)], [made])
        for (operator, given), (source, made) in zip(steps, pairwise(names), strict=True)
    ]
    editor.replace(tokens, *nodes)
