"""Makes models without classes, whose embedding is what `learn` learns from."""

from pathlib import Path

import numpy as np
from onnx import helper

from ...core.cache import cache_key, cached_files
from ...core.spec import ModelSpec, TensorSpec
from .open_graph import OpenGraph
from .store import derived_path

# Adding this to a length keeps a vector of zeros from giving NaN. It is the least that fp16 holds in full.
_LEAST_LENGTH = np.array(1e-4, np.float32)


def with_broad_embedding(base: ModelSpec, cache_dir: Path) -> ModelSpec:
    """Return the base with the class token from before its last layer beside its embedding, if it has such a token.

    DINOv2's last layer sets every kind apart, so that two breeds of dog are hardly more alike than a dog and a chair.
    One layer earlier, the token still shows what they share.
    """
    if not (base.converted and base.headless):
        return base
    graph = OpenGraph(base)
    norm = graph.makers[graph.before_reshaping(base.output.name)]
    if norm.op_type != "LayerNormalization":
        return base
    # Our converters cut the class token out of the last layer's input, and add that layer's two results to it.
    token = graph.makers[norm.input[0]]
    while token.op_type == "Add":
        token = graph.makers.get(token.input[1], norm)
    if token.op_type != "Slice":
        return base
    last, width = graph.embedding()
    assert width
    settings = {each.name: helper.get_attribute_value(each) for each in norm.attribute}
    earlier = graph.node(norm.op_type, token.output[0], *norm.input[1:], **settings)
    parts = (add_unit(graph, part) for part in (last, graph.reshape(earlier, -1, width)))
    return as_backbone(graph, graph.node("Concat", *parts, axis=1), 2 * width, cache_dir, "broad")


def as_backbone(graph: OpenGraph, rows: str, width: int, cache_dir: Path, *identity: object) -> ModelSpec:
    """Return a model whose only output is the embedding `rows`. It is cached under `identity`."""
    base = graph.spec
    graph.drop_outputs()
    name = graph.add_output(rows, width, "embedding")
    path = derived_path(base, cache_dir, base.recipe.size, *identity)
    cached_files(path, lambda: {path: graph.finished()})
    kept = (
        "name",
        "external_files",
        "image_input",
        "further_inputs",
        "recipe",
        "converted",
        "one_at_a_time",
        "precision",
    )
    return ModelSpec(
        **{key: getattr(base, key) for key in kept},
        path=path,
        content_hash=cache_key(base.content_hash, path.name),
        output=TensorSpec(name=name, dtype="float32", shape=(base.image_input.shape[0], width)),
        activation="none",
        headless=True,
        extra_outputs={"embedding": name},
        default_heads={"embedding": True},
    )


def add_unit(graph: OpenGraph, vectors: str, axis: int = 1) -> str:
    """Scale each vector to a length of 1."""
    return graph.node("Div", vectors, graph.node("Add", graph.reduce_rows("ReduceL2", vectors, axis), _LEAST_LENGTH))
