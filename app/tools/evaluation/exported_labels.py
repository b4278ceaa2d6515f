"""Reads the JSON of Hugging Face, Label Studio, FiftyOne and COCO, and the XML of CVAT."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from ...core.safe_writing import explain_os_error
from ...core.user_text import heading_key, read_text
from ...errors import ConfigError
from .labelled_photos import LabelledPhotos, split_named
from .photo_locator import Locator, NamesNoPhotos
from .table import label_heading

SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml")
_PATH_KEYS = ("filename", "image", "path", "file", "imagepath", "filepath", "img")


class _Record(NamedTuple):
    photo: str
    labels: list[Any] | None
    """This is None if no field holds labels."""
    split: str = ""
    shoot: str = ""


def read_exported_labels(path: Path) -> LabelledPhotos:
    kind = path.suffix[1:].upper()
    try:
        records = _cvat_records(path) if kind == "XML" else _json_records(path)
    except (ValueError, RecursionError, ElementTree.ParseError) as error:
        raise ConfigError(f"{path} is not valid {kind} ({error}); export it again") from None
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(f"{path} is not laid out as a labelling tool does it; give a CSV of path,label") from None
    locator = Locator(path)
    locator.by_name = not any(locator.exists(record.photo) for record in records)
    if not any(locator.exists(record.photo) for record in records):
        raise NamesNoPhotos(path)
    if all(record.labels is None for record in records):
        raise ConfigError(f"{path} has paths but no labels; name the field that holds them `label`")
    labelled = LabelledPhotos(from_a_table=True)
    for record in records:
        photo = locator.locate(record.photo)
        names = (str(label).strip() for label in record.labels or () if label is not None)
        labelled.photos[photo] = tuple(dict.fromkeys([*labelled.photos.get(photo, ()), *filter(None, names)]))
        labelled.subfolders[photo] = record.shoot
        if split := split_named(record.split):
            labelled.splits[photo] = split
    return labelled


def _json_records(path: Path) -> list[_Record]:
    text = read_text(path, "label table")
    lines = [text] if path.suffix.lower() == ".json" else filter(str.strip, text.split("\n"))
    return [record for line in lines for record in _records(json.loads(line))]


def _records(document: Any) -> Iterator[_Record]:
    if isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys():
        yield from _coco_records(document)
        return
    if isinstance(document, dict) and document.keys() == {"classes", "labels"}:  # This is FiftyOne's.
        names = dict(enumerate(document["classes"] or ()))
        for photo, label in document["labels"].items():
            label = label["label"] if isinstance(label, dict) else label
            yield _Record(photo, [names[label] if names and isinstance(label, int) else label])
        return
    for entry in document if isinstance(document, list) else [document]:
        if isinstance(entry, dict):
            is_task = isinstance(entry.get("data"), dict)
            fields = {heading_key(key): value for key, value in (entry["data"] if is_task else entry).items()}
            if photo := next((fields[key] for key in _PATH_KEYS if isinstance(fields.get(key), str)), None):
                labels = _chosen_in_task(entry) if is_task else _labels_among(fields)
                yield _Record(photo, labels, str(fields.get("split", "")))


def _labels_among(fields: dict[str, Any]) -> list[Any] | None:
    if (key := label_heading(list(fields))) is None:
        return None
    value = fields[key]["choices"] if isinstance(fields[key], dict) else fields[key]
    labels = value if isinstance(value, list) else [value]
    if any(isinstance(label, dict | list) for label in labels):
        raise TypeError(key)
    return labels


def _chosen_in_task(task: dict[str, Any]) -> list[Any]:
    results = (each for done in task.get("annotations", ()) if not done.get("was_cancelled") for each in done["result"])
    return [choice for result in results for choice in result["value"].get("choices", ())]


def _cvat_records(path: Path) -> list[_Record]:
    """A photo's labels are those of its tags and shapes. An XML file states its own encoding."""
    with explain_os_error(f"cannot read label table {path}"):
        images = ElementTree.parse(path).findall("image[@name]")
    return [
        _Record(each.attrib["name"], [mark.get("label") for mark in each], each.get("subset", "")) for each in images
    ]


def _coco_records(document: dict[str, Any]) -> Iterator[_Record]:
    """A photo's labels are the categories of its annotations. Camera-trap sets also say where each was taken."""
    names = {category["id"]: category["name"] for category in document["categories"]}
    labels: dict[object, list[Any]] = {}
    for annotation in document["annotations"]:
        labels.setdefault(annotation["image_id"], []).append(names[annotation["category_id"]])
    for image in document["images"]:
        shoot = image.get("location", image.get("seq_id", ""))
        yield _Record(image["file_name"], labels.get(image["id"], []), shoot=str(shoot))
