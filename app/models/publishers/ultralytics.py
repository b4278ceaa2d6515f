"""The class names and image size that Ultralytics writes into an exported file's metadata."""

import json
from dataclasses import replace

from ...config.loader import Table
from ...errors import ModelError
from ..labels.files import labels_from_value
from ..source import Source


def with_metadata(source: Source, model: str) -> Source:
    """Fall back on the metadata for whatever `source` does not tell."""
    metadata = source.facts.metadata
    labels, recipe = source.labels, source.recipe
    if "names" in metadata:
        origin = f"the metadata of {model}"
        source = replace(source, labels=lambda: labels() or labels_from_value(metadata["names"], origin))
    if "imgsz" in metadata:
        source = replace(source, recipe=lambda: recipe() or _recipe(metadata["imgsz"], model))
    return source


def _recipe(text: str, model: str) -> Table:
    try:
        size = json.loads(text.replace("(", "[").replace(")", "]"))
    except ValueError:
        size = None
    match [size] if isinstance(size, int) else size:
        case [int()] | [int(), int()] as sides:
            resize = "short_side" if sides[0] == sides[-1] else "stretch"
            return {"size": [sides[0], sides[-1]], "resize": resize, "crop_rounding": "half_even"}
    raise ModelError(f"the metadata of {model} has imgsz = {text!r:.60}, which is not a size; pass --recipe")
