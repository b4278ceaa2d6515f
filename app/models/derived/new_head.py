"""Puts a linear head of ours in place of a model's own."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.safe_writing import explain_os_error
from ...core.spec import ModelSpec, TensorSpec
from ..folder import DISTANCE_OUTPUT, MODEL_FILE, write_model_folder
from .backbones import add_unit
from .open_graph import OpenGraph
from .store import copy_weights

_CLASS_SHARE = 0.5


class Boundary(NamedTuple):
    """Tells how far an embedding lies from the learnt photos, and from which distance on it is unknown.

    The distance is the share of the embedding that no mixture of those photos explains, plus half of the cosine
    distance to the nearest class. The first part suits a class of several kinds, and the second a narrow one.
    """

    directions: NDArray[Any]
    """Each row is a class's mean embedding, at unit length."""
    span: NDArray[Any]
    """Each row is an axis of the learnt embeddings, and is shorter where few of them reach along it."""
    threshold: float

    def distances(self, units: NDArray[Any]) -> NDArray[Any]:
        return self.combine(np.square(units @ self.span.T).sum(axis=1), (units @ self.directions.T).max(axis=1))

    @staticmethod
    def combine(explained: NDArray[Any], likeness: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(1 - explained + _CLASS_SHARE * (1 - likeness))


class LinearHead(NamedTuple):
    """Holds a learnt head. Each array has a row for each label."""

    labels: tuple[str, ...]
    matrix: NDArray[Any]
    bias: NDArray[Any]
    boundary: Boundary


def write_with_new_head(base: ModelSpec, head: LinearHead, folder: Path) -> None:
    graph = with_new_head(base, head.matrix, head.bias, head.boundary)
    write_learnt(base, graph, head.labels, folder, head.boundary.threshold)


def write_learnt(
    base: ModelSpec, graph: bytes, labels: tuple[str, ...], folder: Path, unknown_above: float | None = None
) -> None:
    """Write the model folder of a graph that was made from that of `base`, and that gives `logits`."""
    with explain_os_error(f"cannot write the model folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".learning-", dir=folder) as scratch:
            copy_weights(base, Path(scratch))
            path = Path(scratch, MODEL_FILE)
            path.write_bytes(graph)
            spec = ModelSpec(
                name=folder.name,
                path=path,
                content_hash="",
                image_input=base.image_input,
                output=TensorSpec(name="logits", dtype="float32", shape=(None, len(labels))),
                recipe=base.recipe,
                labels=labels,
                converted=base.converted,
                unknown_above=unknown_above,
            )
            write_model_folder(spec, folder)


def with_new_head(spec: ModelSpec, matrix: NDArray[Any], bias: NDArray[Any], boundary: Boundary | None = None) -> bytes:
    """Return the ONNX file whose `logits` are `embedding @ matrix.T + bias`. A `boundary` adds its distance."""
    graph = OpenGraph(spec)
    embedding, _ = graph.embedding()
    graph.drop_outputs()
    logits = graph.node("Gemm", embedding, matrix.astype(np.float32), bias.astype(np.float32), transB=1)
    outputs = [(logits, len(matrix), "logits")]
    if boundary is not None:
        outputs.append((_add_distance(graph, embedding, boundary), 1, DISTANCE_OUTPUT))
    for output in outputs:  # They are named last, since the embedding may hold one of these names.
        graph.add_output(*output)
    return graph.finished()


def _add_distance(graph: OpenGraph, embedding: str, boundary: Boundary) -> str:
    node, reduce = graph.node, graph.reduce_rows
    units = add_unit(graph, embedding)
    inside = reduce("ReduceL2", node("MatMul", units, boundary.span.T.astype(np.float32)))
    nearest = reduce("ReduceMax", node("MatMul", units, (_CLASS_SHARE * boundary.directions.T).astype(np.float32)))
    return node("Sub", np.array(1 + _CLASS_SHARE, np.float32), node("Add", node("Mul", inside, inside), nearest))
