"""Builds the graph of an anomaly model, which compares each patch of a photo with a bank of normal patches."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.spec import ANOMALY_LABEL, ModelSpec
from ...errors import ConfigError
from ..folder import ANOMALY_OUTPUT
from .backbones import add_unit, as_backbone
from .new_head import write_learnt
from .open_graph import OpenGraph

# Early layers see fine texture and later ones see shapes. The last ones know more of the object than of the patch.
_DEPTHS = (3 / 12, 5 / 12, 7 / 12, 9 / 12)
_CONVOLUTION_STRIDE = 16
_SLOPE = 6.0
"""The log odds of `anomaly` rise by this much between the threshold and twice the threshold."""


class PatchBank(NamedTuple):
    normal: str
    whitening: NDArray[Any]
    """Patches are multiplied by this matrix, which plays down the ways in which normal ones differ."""
    patches: NDArray[Any]
    """Each row is a normal patch, whitened and at unit length."""
    threshold: float


class _Patches(NamedTuple):
    tensor: str
    """This tensor holds a row of unit length for each patch of each photo."""
    rows: int
    columns: int
    width: int


def anomaly_chances(worst_distances: NDArray[Any], threshold: float) -> NDArray[np.float64]:
    """Return the score that the graph gives `anomaly`, for each photo's worst patch."""
    return np.asarray(1 / (1 + np.exp(-_SLOPE * (worst_distances / threshold - 1))), np.float64)


def with_patches_as_embedding(base: ModelSpec, cache_dir: Path) -> tuple[ModelSpec, int]:
    """Return a model whose embedding is all its patches in a row, and the length of one patch."""
    graph = OpenGraph(base)
    patches = _add_patches(graph)
    length = patches.rows * patches.columns * patches.width
    rows = graph.reshape(patches.tensor, -1, length)
    return as_backbone(graph, rows, length, cache_dir, "all patches", _DEPTHS), patches.width


def write_with_bank(base: ModelSpec, bank: PatchBank, folder: Path) -> None:
    graph = OpenGraph(base)
    patches, node = _add_patches(graph), graph.node
    graph.drop_outputs()
    whitened = add_unit(graph, node("MatMul", patches.tensor, bank.whitening.astype(np.float32)), 2)
    likeness = node("MatMul", whitened, np.ascontiguousarray(bank.patches.T, np.float32))
    distances = node("Sub", np.array(1, np.float32), graph.reduce_rows("ReduceMax", likeness, axis=2))
    worst = graph.reshape(graph.reduce_rows("ReduceMax", distances), -1, 1)
    signs = np.array([-1, 1], np.float32) * _SLOPE / 2
    logits = node("Sub", node("Mul", worst, signs / np.float32(bank.threshold)), signs)
    grid = graph.reshape(distances, -1, patches.rows, patches.columns)
    graph.add_output(logits, 2, "logits")
    graph.add_output(grid, (patches.rows, patches.columns), ANOMALY_OUTPUT)
    write_learnt(base, graph.finished(), (bank.normal, ANOMALY_LABEL), folder)


def _add_patches(graph: OpenGraph) -> _Patches:
    found = _token_map(graph) or _convolution_map(graph)
    if not found:
        raise ConfigError(
            f"{graph.spec.name} shows no grid of patches, which learning from normal photos needs; give --base a "
            "vision transformer or a convolutional network, or leave it out"
        )
    grid, (width, rows, columns) = found
    # Adding the mean of the neighbours makes a patch depend less on where the grid happens to cut.
    around = graph.node("AveragePool", grid, kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[1, 1])
    flat = graph.reshape(graph.node("Add", grid, around), -1, width, rows * columns)
    return _Patches(add_unit(graph, graph.node("Transpose", flat, perm=[0, 2, 1]), 2), rows, columns, width)


def _token_map(graph: OpenGraph) -> tuple[str, tuple[int, ...]] | None:
    """Sum a transformer's tokens over several depths. Return that map, with channels first, and one photo's shape."""
    nodes, shapes = graph.model.graph.node, graph.shapes
    cut = next((shapes.get(node.output[0], ()) for node in nodes if node.op_type == "Conv"), ())
    if len(cut) != 4:
        return None
    _, width, rows, columns = cut
    residual_sums = [
        (node.output[0], shape[1])
        for node in nodes
        if node.op_type == "Add" and all(map(graph.follows_the_image, node.input))
        if len(shape := shapes.get(node.output[0], ())) == 3 and shape[2] == width and shape[1] >= rows * columns
    ]
    if not residual_sums:
        return None
    [(tokens, _)] = Counter(count for _, count in residual_sums).most_common(1)
    sums = [name for name, count in residual_sums if count == tokens]
    # A layer has two sums. Our converters leave out those of the last layer, which matters little here.
    layers = sums[1::2] or sums
    chosen = dict.fromkeys(layers[math.ceil(depth * len(layers)) - 1] for depth in _DEPTHS)
    total, *others = (add_unit(graph, graph.as_float(name), 2) for name in chosen)
    for other in others:
        total = graph.node("Add", total, other)
    # The class token and any registers come first.
    total = graph.node("Slice", total, *np.array([[tokens - rows * columns], [tokens], [1]], np.int64))
    return graph.reshape(graph.node("Transpose", total, perm=[0, 2, 1]), -1, width, rows, columns), cut[1:]


def _convolution_map(graph: OpenGraph) -> tuple[str, tuple[int, ...]] | None:
    """Return the last of the widest maps at a sixteenth of the picture's size, or else at the next finer step."""
    nodes, shapes = graph.model.graph.node, graph.shapes
    least = max(2, graph.spec.recipe.size[0] // _CONVOLUTION_STRIDE)
    made = {shapes.get(node.output[0], ()) for node in nodes if node.op_type == "Conv"}
    if not (fitting := [shape for shape in made if len(shape) == 4 and shape[2] >= least]):
        return None
    shape = min(fitting, key=lambda each: (each[2], -each[1]))
    last = [node.output[0] for node in nodes if shapes.get(node.output[0]) == shape]
    return graph.as_float([name for name in last if graph.follows_the_image(name)][-1]), shape[1:]
