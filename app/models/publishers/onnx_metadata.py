"""Reads what an exporter has written into the ONNX file: ONNX's `Image.*` keys, Custom Vision's and Ultralytics'."""

import json
from dataclasses import replace
from functools import partial

from ...config.settings_loader import Table
from ...core.named_recipes import IMAGENET_COLOURS, RAW_PIXELS
from ...errors import ModelError
from ..found_model import FoundModel
from ..labels.label_files import labels_from_value

_FORMAT, _RANGE = "image.bitmappixelformat", "image.nominalpixelrange"
_CHANNELS = {"rgb8": "rgb", "bgr8": "bgr", "gray8": "gray"}
_RANGES: dict[str, Table] = {
    "nominalrange_0_255": RAW_PIXELS,
    "normalized_0_1": {},
    "normalized_1_1": {"mean": 0.5, "std": 0.5},
    "nominalrange_16_235": {"scale": 219 / 255, "mean": -16},
}
_CUSTOM_VISION = "customvision.preprocess."
_CROPS = {"fullimageshorterside": "short_side", "nocrop": "stretch"}
_YOLOV5: Table = {"resize": "short_side", "filter": "cv2_linear", **IMAGENET_COLOURS}


def with_metadata(source: FoundModel, model: str) -> FoundModel:
    """Fall back on the metadata, or on the keys of a map of scores, for whatever `source` does not tell."""
    metadata = source.facts.metadata
    labels, recipe = source.labels, source.recipe
    maps = {name: keys for name, keys in source.facts.wrapped.items() if keys}
    map_keys = {name: partial(labels_from_value, keys, f"the graph of {model}") for name, keys in maps.items()}
    source = replace(source, map_keys=map_keys)
    if "names" in metadata:
        origin = f"the metadata of {model}"
        source = replace(source, labels=lambda: labels() or labels_from_value(metadata["names"], origin))
    elif len(set(maps.values())) == 1:  # These keys also name the scores that feed the map.
        source = replace(source, labels=lambda: labels() or map_keys[min(maps)]())
    declares_pixels = bool(metadata.keys() & {_FORMAT, _RANGE})
    if not (declares_pixels or "imgsz" in metadata or metadata.keys() >= {"stride", "names"}):
        return source
    # The metadata was written for this very graph, and a publisher's config for the network that it came from.
    if source.recipe_origin is None or (source.recipe_origin == "publisher" and declares_pixels):
        return replace(source, recipe=lambda: _recipe(metadata, model), recipe_origin="metadata")
    return replace(source, recipe=lambda: recipe() or _recipe(metadata, model))


def _recipe(metadata: dict[str, str], model: str) -> Table:
    if "imgsz" in metadata:
        return _ultralytics_recipe(metadata["imgsz"], model)
    if "stride" in metadata and "names" in metadata:
        return _YOLOV5
    try:
        channels = {"channels": _CHANNELS[metadata[_FORMAT].lower()]} if _FORMAT in metadata else {}
        return channels | _RANGES[metadata.get(_RANGE, "NominalRange_0_255").lower()] | _custom_vision(metadata)
    except (KeyError, ValueError) as error:
        raise ModelError(
            f"the metadata of {model} describes its pixels as {error}, which is not known here; pass --recipe"
        ) from None


def _custom_vision(metadata: dict[str, str]) -> Table:
    given = {key.removeprefix(_CUSTOM_VISION): value for key, value in metadata.items() if value not in ("", "null")}
    fields: Table = {}
    if "cropmethod" in given and given.get("resizemethod", "").lower() != "stretch":
        fields["resize"] = _CROPS[given["cropmethod"].lower()]
    for key, unchanged in (("mean", 0), ("std", 1)):
        values = [float(value) for value in given.get(f"normalize{key}", str(unchanged)).strip("[]").split(",")]
        if set(values) != {unchanged}:
            fields[key] = values
    return fields


def _ultralytics_recipe(text: str, model: str) -> Table:
    try:
        size = json.loads(text.replace("(", "[").replace(")", "]"))
    except ValueError:
        size = None
    match [size] if isinstance(size, int) else size:
        case [int()] | [int(), int()] as sides:
            resize = "short_side" if sides[0] == sides[-1] else "stretch"
            return {"size": [sides[0], sides[-1]], "resize": resize, "crop_rounding": "half_even"}
    raise ModelError(f"the metadata of {model} has imgsz = {text!r:.60}, which is not a size; pass --recipe")
