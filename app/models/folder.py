"""Writes and reads our own model folder, which holds an ONNX file with its labels and recipe."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..config.settings import OutputSettings
from ..config.settings_loader import Table
from ..core.recipe import RECIPE_VERSION
from ..core.safe_writing import explain_os_error
from ..core.spec import ModelSpec
from ..core.user_text import read_text
from ..errors import ClassifyError, ConfigError
from .card import Card, label_entries
from .found_model import FoundModel
from .graph.summary import CARD_KEY
from .labels.imagenet import with_imagenet
from .labels.label_files import Labels, read_labels
from .manifest import FOLDER_VERSION, Reading, fingerprint, read_manifest, short
from .manifest import MANIFEST_FILE as MANIFEST_FILE
from .manifest import MODEL_FILE as MODEL_FILE
from .manifest import RECIPE_FILE as RECIPE_FILE
from .recipes import check_keeps_colours, read_recipe_file

TAGS_FILE = "selected_tags.csv"
LABEL_FILES = ("labels.json", "labels.txt", "labels.csv", TAGS_FILE)
DISTANCE_OUTPUT = "distance"
"""This is a learnt model's second output, and `unknown_above` is its threshold."""
ANOMALY_OUTPUT = "anomaly_map"
"""This is an anomaly model's second output, which holds each patch's distance from the nearest normal one."""
_SINGLE_FILE_BYTES = 2_000_000_000  # Protobuf stops at 2 GiB.
_PHOTO_NAME = re.compile(r"(?i)\w\.(jpe?g|png|webp|tiff?|bmp|gif|heic|avif)\b")
_HOW_TO_EDIT = "# These files belong together. To change one yourself, delete its line.\n"


def write_model_folder(spec: ModelSpec, folder: Path) -> None:
    """Write a folder that `-m` reads back as the same model. A half-written one fails its fingerprints."""
    import tomli_w

    from .graph.inspection import content_hash

    card = _card_of(spec)
    manifest: Table = {"version": FOLDER_VERSION, "converted": spec.converted}
    manifest |= card.model_dump(include=set(Reading.model_fields), exclude_defaults=True)
    texts = {RECIPE_FILE: tomli_w.dumps({"version": RECIPE_VERSION, **spec.recipe.to_table()})}
    if card.labels:
        texts[LABEL_FILES[0]] = _label_file(card.labels)
    for number, name in enumerate(card.outputs, 1):
        if name in card.output_labels:
            manifest["outputs"][name]["labels"] = file = f"labels-{number}.json"
            texts[file] = _label_file(card.output_labels[name])
    with explain_os_error(f"cannot write the model folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        _write_graph(spec, card, draft := folder / f"{MODEL_FILE}.partial")
        (folder / LABEL_FILES[0]).unlink(missing_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        prints = {MODEL_FILE: short(content_hash(draft)), **{name: fingerprint(folder / name) for name in texts}}
        text = f"{tomli_w.dumps(manifest)}\n{_HOW_TO_EDIT}{tomli_w.dumps({'fingerprints': prints})}"
        (folder / MANIFEST_FILE).write_text(text, encoding="utf-8")
        draft.replace(folder / MODEL_FILE)


def _card_of(spec: ModelSpec) -> Card:
    labels = {
        head.output.name: label_entries(Labels(head.labels, spec.name, head.wordnet_ids))
        for head in spec.heads
        if head.labels
    }
    fields: Table = {"activation": spec.activation, "labels": labels.get(spec.output.name)}
    if spec.further_heads:
        outputs = {head.output.name: OutputSettings(activation=head.activation) for head in spec.heads}
        fields = {"outputs": outputs, "output_labels": labels}
    return Card(
        recipe=spec.recipe.to_table(),
        output_name=",".join(head.output.name for head in spec.heads),
        converted=spec.converted,
        headless=spec.headless,
        unknown_above=spec.unknown_above,
        **fields,
    )


def _write_graph(spec: ModelSpec, card: Card, path: Path) -> None:
    from .graph.inspection import external_files, write_with_card
    from .graph.nodes import load_inlined

    weights = external_files(spec.path)
    if weights and spec.converted and sum(weights.values()) < _SINGLE_FILE_BYTES:
        # Separate weights open faster, but people copy the ONNX file alone.
        write_with_card(load_inlined(spec.path, with_weights=True).SerializeToString(), card.to_text(), path)
        return
    for name in weights:
        (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(shutil.SameFileError):
            shutil.copyfile(spec.path.parent / name, path.parent / name)
    write_with_card(spec.path.read_bytes(), card.to_text(), path)


def _label_file(entries: list[Any]) -> str:
    lines = ",\n".join(f"  {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
    return f"[\n{lines}\n]\n"


def with_folder_files(source: FoundModel, folder: Path) -> FoundModel:
    """Lay the files of `write_model_folder`, or the same written by hand, over what the model itself says."""
    manifest = read_manifest(folder, source.facts)
    # With no manifest to vouch for them, the files may have been here before the model was copied in.
    rival = source if manifest is None and CARD_KEY in source.facts.metadata else None
    if manifest is not None:
        source = replace(source, recipe=partial(read_recipe_file, folder / RECIPE_FILE), recipe_origin="saved")
    elif (folder / RECIPE_FILE).exists():
        origin = source.recipe_origin if source.recipe_origin == "saved" and rival else "file"
        source = replace(source, recipe=partial(_recipe_by_hand, folder / RECIPE_FILE, source), recipe_origin=origin)
    if label_files := [path for name in LABEL_FILES if _names_classes(path := folder / name)]:
        source = replace(source, labels=partial(_agreed_labels, label_files, rival))
    if manifest is None:
        return source
    files = {name: folder / output.labels for name, output in manifest.outputs.items() if output.labels}
    # The manifest replaces a card as a whole, so that taking a line out of it has an effect.
    keys = Reading.model_fields.keys() & (Reading.model_fields if manifest.fingerprints else manifest.model_fields_set)
    source = replace(source, **{key: getattr(manifest, key) for key in keys})
    return replace(source, output_labels={name: partial(read_labels, path) for name, path in files.items()})


def rival_label_file(draft: Path, folder: Path) -> Path | None:
    """Return a label file of the user's in `folder` that would have the model of `draft` refused there."""
    ours = draft / LABEL_FILES[0]
    for path in (folder / name for name in LABEL_FILES[1:] if ours.exists()):
        try:
            if _names_classes(path):
                _agreed_labels([ours, path], None)
        except ClassifyError:
            return path
    return None


def _recipe_by_hand(path: Path, under: FoundModel) -> Table:
    fields = read_recipe_file(path)
    if under.recipe_origin == "saved" and CARD_KEY in under.facts.metadata and fields != under.recipe():
        raise ConfigError(
            f"{path} differs from the recipe inside {under.path.name}; pass --recipe {path} to use it, or move it away"
        )
    if not any(front.white for front in under.facts.fronts.values()):
        check_keeps_colours(fields, under.recipe, f"recipe file {path}")
    return fields


def _names_classes(path: Path) -> bool:
    """Tell whether a file names classes, since a `labels.csv` is as often a table of labelled photos."""
    if path.name != "labels.csv" or not path.exists():
        return path.exists()
    try:
        return not _PHOTO_NAME.search(read_text(path, "label file"))
    except ConfigError:
        return True  # Reading it as labels names the fault.


def _agreed_labels(paths: list[Path], rival: FoundModel | None) -> Labels:
    first, *others = (with_imagenet(read_labels(path)) for path in paths)
    for other in filter(None, [*others, rival.labels() if rival else None]):
        if other.names != first.names:
            pairs = enumerate(zip(first.names, other.names, strict=False))
            differences = (f"class {index} is {one!r:.60} or {two!r:.60}" for index, (one, two) in pairs if one != two)
            difference = next(differences, f"they have {len(first.names):,} and {len(other.names):,} names")
            raise ConfigError(
                f"{first.origin} and {other.origin} disagree ({difference}); remove the file that is wrong, or name "
                "the right one with --labels"
            )
    return first
