"""Gives a model another input size, so that it can see smaller details."""

import logging
import math
from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from ...core.cache import cache_key, cached_files
from ...core.spec import ModelSpec
from ...errors import ConfigError
from ..convert.dinov2 import resized_positions
from .open_graph import OpenGraph
from .store import derived_path

logger = logging.getLogger(__name__)


def at_size(spec: ModelSpec, side: int, cache_dir: Path) -> ModelSpec:
    """Return the model for square pictures of `side` pixels, or of the next multiple of its patch."""
    if spec.recipe.size == (side, side):
        return spec
    opened = OpenGraph(spec)
    graph = opened.model.graph
    # A transformer that PyTorch exported for us has its number of patches in many places.
    is_traced = opened.model.producer_name == "pytorch" and any(node.op_type == "Softmax" for node in graph.node)
    sides = spec.image_input.shape[2:] if spec.recipe.layout == "nchw" else spec.image_input.shape[1:3]
    if (is_traced or not spec.converted) and any(isinstance(each, int) for each in sides):
        raise ConfigError(
            f"the graph of {spec.name} takes only {spec.image_input}, so --size cannot change it; export it with a "
            "free height and width, or leave --size out"
        )
    if spec.converted and (fitting := _resize_tokens(opened, side)) != side:
        logger.info("using a size of %d, since %s cuts the picture into whole patches", fitting, spec.name)
        side = fitting
    recipe = spec.recipe.model_copy(update={"size": (side, side), "resize_to": None})
    [image] = (entry for entry in graph.input if entry.name == spec.image_input.name)
    for dimension, size in zip(image.type.tensor_type.shape.dim[1:], recipe.input_shape, strict=True):
        dimension.dim_value = size
    del graph.value_info[:]
    path = derived_path(spec, cache_dir, "size", side)
    cached_files(path, lambda: {path: opened.finished()})
    image_input = spec.image_input.model_copy(update={"shape": (spec.image_input.shape[0], *recipe.input_shape)})
    changes = {"path": path, "content_hash": cache_key(spec.content_hash, path.name), "image_input": image_input}
    return spec.model_copy(update={**changes, "recipe": recipe})


def _resize_tokens(opened: OpenGraph, side: int) -> int:
    """Change the number of patches, if the graph is a transformer of our converters, and return the side that fits."""
    graph = opened.model.graph
    cutting = next(node for node in graph.node if node.op_type == "Conv")
    flattening = _reader_of(graph, cutting)
    if flattening.op_type != "Reshape":
        return side
    patch = next(helper.get_attribute_value(entry) for entry in cutting.attribute if entry.name == "strides")[0]
    count = math.ceil(side / patch)
    adding = flattening
    while adding.op_type != "Add":
        adding = _reader_of(graph, adding)
    weights = {weight.name: weight for weight in graph.initializer}
    folder = str(opened.spec.path.parent)
    _, width, rows, columns = opened.shapes[cutting.output[0]]
    positions = numpy_helper.to_array(weights[adding.input[1]], folder).reshape(1, -1, width)
    replacements = {
        flattening.input[1]: np.array([0, width, count * count], np.int64),
        adding.input[1]: resized_positions(positions, (rows, columns), (count, count)),
    }
    for name, values in replacements.items():
        weights[name].CopyFrom(numpy_helper.from_array(values, name))
    return int(count * patch)


def _reader_of(graph: GraphProto, maker: NodeProto) -> NodeProto:
    return next(node for node in graph.node if maker.output[0] in node.input)
