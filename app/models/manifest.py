"""Reads a model folder's `classify.toml`, which says how its model is read and ties its files together."""

import hashlib
import json
from pathlib import Path

from pydantic import BaseModel, FiniteFloat

from ..config.settings import ModelSettings, OutputNames, OutputSettings, Settings
from ..config.settings_loader import read_versioned, validate
from ..core.spec import Activation
from ..errors import ModelError
from .graph.summary import CARD_KEY, GraphFacts
from .labels.label_files import read_labels
from .recipes import read_recipe_file

FOLDER_VERSION = 2
MODEL_FILE = "model.onnx"
MANIFEST_FILE = "classify.toml"
RECIPE_FILE = "recipe.toml"
_FINGERPRINT_DIGITS = 16


class Reading(BaseModel, extra="forbid", defer_build=True):
    """These fields have the names of those in `FoundModel` that they set."""

    activation: Activation | None = None
    output_name: OutputNames | None = None
    outputs: dict[str, OutputSettings] = {}
    converted: bool = False
    headless: bool = False
    unknown_above: FiniteFloat | None = None


class Manifest(Reading):
    fingerprints: dict[str, str] | None = None
    """These hashes tie the folder's files together. Version 1 has none."""


def read_manifest(folder: Path, facts: GraphFacts) -> Manifest | None:
    """Return the folder's manifest, if it has one, and refuse a folder whose files do not belong together."""
    path = folder / MANIFEST_FILE
    if not path.exists():
        return None
    document = read_versioned(path, "model file", FOLDER_VERSION)
    if document.keys() & {*Settings.model_fields, *ModelSettings.model_fields} - Manifest.model_fields.keys():
        return None  # It is a user's config of the same name.
    manifest = validate(Manifest, document, str(path))
    if manifest.fingerprints is None and CARD_KEY in facts.metadata:
        raise ModelError(
            f"{path} was not written for the model beside it, so the folder may be half copied; copy the whole folder "
            "again, or if you wrote that file yourself, end it with the line [fingerprints]"
        )
    for name in (RECIPE_FILE, *(manifest.fingerprints or ())):
        if not (folder / name).exists():
            raise ModelError(f"the model folder {folder} has lost its {name}; copy the whole folder again")
    for name, expected in (manifest.fingerprints or {}).items():
        if expected != (short(facts.content_hash) if name == MODEL_FILE else fingerprint(folder / name)):
            raise ModelError(
                f"{folder / name} is not the one that the model was saved with, so the folder may be half copied; copy "
                f"the whole folder again, or if you changed that file yourself, delete its line from {path}"
            )
    return manifest


def fingerprint(path: Path) -> str:
    """Hash what a recipe or label file says, so that an editor or Git may change its line ends and layout."""
    meaning = read_recipe_file(path) if path.suffix == ".toml" else read_labels(path).names
    return short(hashlib.sha256(json.dumps(meaning, sort_keys=True, default=str).encode()).hexdigest())


def short(digest: str) -> str:
    return digest[:_FINGERPRINT_DIGITS]
