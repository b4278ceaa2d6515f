"""Our own model folder: the ONNX file with its labels and recipe, needing nothing else."""

import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ..config.loader import read_versioned, validate
from ..core.files import explain_os_error
from ..core.recipe import RECIPE_VERSION
from ..core.spec import Activation, ModelSpec
from ..errors import ModelError
from .labels.files import read_labels
from .recipes import read_recipe_file
from .source import Source

FOLDER_VERSION = 1
MODEL_FILE = "model.onnx"
MANIFEST_FILE = "classify.toml"
RECIPE_FILE = "recipe.toml"
LABEL_FILES = ("labels.json", "labels.txt", "labels.csv")
_SINGLE_FILE_BYTES = 2_000_000_000  # protobuf stops at 2 GiB


class _Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    activation: Activation | None = None
    output_name: str | None = None
    converted: bool = False


def write_model_folder(spec: ModelSpec, folder: Path) -> None:
    """Write a folder that `-m` reads back as the same model. The ONNX file comes last, so it is whole or refused."""
    import tomli_w

    from .inspection import external_files, single_file

    manifest = _Manifest(activation=spec.activation, output_name=spec.output.name, converted=spec.converted)
    texts = {
        MANIFEST_FILE: tomli_w.dumps({"version": FOLDER_VERSION, **manifest.model_dump()}),
        RECIPE_FILE: tomli_w.dumps({"version": RECIPE_VERSION, **spec.recipe.model_dump(exclude_none=True)}),
    }
    if spec.labels:
        entries = zip(spec.wordnet_ids, spec.labels, strict=True) if spec.wordnet_ids else spec.labels
        lines = ",\n".join(f"  {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
        texts[LABEL_FILES[0]] = f"[\n{lines}\n]\n"
    weights = external_files(spec.path)
    target = folder / MODEL_FILE
    with explain_os_error(f"cannot write the model folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        in_place = target.exists() and target.samefile(spec.path)
        if not in_place:
            target.unlink(missing_ok=True)
        (folder / LABEL_FILES[0]).unlink(missing_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        if in_place:
            return
        draft = folder / f"{MODEL_FILE}.partial"
        if spec.converted and sum(weights.values()) < _SINGLE_FILE_BYTES:
            # Separate weights open faster, but people copy the ONNX file alone.
            draft.write_bytes(single_file(spec.path))
        else:
            for name in weights:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(shutil.SameFileError):
                    shutil.copyfile(spec.path.parent / name, folder / name)
            shutil.copyfile(spec.path, draft)
        draft.replace(target)


def with_folder_files(source: Source, folder: Path) -> Source:
    """Lay the files of `write_model_folder`, or the same written by hand, over what the model itself says."""
    if (folder / RECIPE_FILE).exists():
        source = replace(source, recipe=lambda: read_recipe_file(folder / RECIPE_FILE))
    label_files = [folder / name for name in LABEL_FILES if (folder / name).exists()]
    if label_files:
        source = replace(source, labels=lambda: read_labels(label_files[0]))
    path = folder / MANIFEST_FILE
    if not path.exists():
        return source
    document = read_versioned(path, "model file", FOLDER_VERSION)
    if not (folder / RECIPE_FILE).exists():
        raise ModelError(f"the model folder {folder} has lost its {RECIPE_FILE}; copy the whole folder again")
    return replace(source, **validate(_Manifest, document, str(path)).model_dump(exclude_unset=True))
