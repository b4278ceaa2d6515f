"""Our own model folder: the ONNX file with its labels and recipe, needing nothing else."""

import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, FiniteFloat

from ..config.loader import Table, read_versioned, validate
from ..config.settings import OutputNames, OutputSettings
from ..core.files import explain_os_error
from ..core.recipe import RECIPE_VERSION
from ..core.spec import Activation, HeadSpec, ModelSpec
from ..errors import ModelError
from .labels.files import read_labels
from .recipes import read_recipe_file
from .source import Source

FOLDER_VERSION = 1
MODEL_FILE = "model.onnx"
MANIFEST_FILE = "classify.toml"
RECIPE_FILE = "recipe.toml"
TAGS_FILE = "selected_tags.csv"
LABEL_FILES = ("labels.json", "labels.txt", "labels.csv", TAGS_FILE)
DISTANCE_OUTPUT = "distance"
"""A learnt model's second output, which `unknown_above` is the threshold of."""
_SINGLE_FILE_BYTES = 2_000_000_000  # protobuf stops at 2 GiB


class _Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    activation: Activation | None = None
    output_name: OutputNames | None = None
    outputs: dict[str, OutputSettings] = {}
    converted: bool = False
    headless: bool = False
    unknown_above: FiniteFloat | None = None


def write_model_folder(spec: ModelSpec, folder: Path) -> None:
    """Write a folder that `-m` reads back as the same model. The ONNX file comes last, so it is whole or refused."""
    import tomli_w

    from .inspection import external_files, single_file

    manifest: Table = {"version": FOLDER_VERSION, "converted": spec.converted}
    texts = {RECIPE_FILE: tomli_w.dumps({"version": RECIPE_VERSION, **spec.recipe.to_table()})}
    if spec.further_heads:
        outputs: dict[str, Table] = {head.output.name: {"activation": head.activation} for head in spec.heads}
        for number, head in enumerate(spec.heads, 1):
            if head.labels:
                outputs[head.output.name]["labels"] = name = f"labels-{number}.json"
                texts[name] = _label_file(head)
        manifest |= {"output_name": list(outputs), "outputs": outputs}
    else:
        manifest |= {"activation": spec.activation, "output_name": spec.output.name}
        if spec.labels:
            texts[LABEL_FILES[0]] = _label_file(spec)
    if spec.headless:
        manifest["headless"] = True
    if spec.unknown_above is not None:
        manifest["unknown_above"] = spec.unknown_above
    texts[MANIFEST_FILE] = tomli_w.dumps(manifest)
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


def _label_file(head: HeadSpec) -> str:
    names = head.labels or ()
    entries = zip(head.wordnet_ids, names, strict=True) if head.wordnet_ids else names
    lines = ",\n".join(f"  {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
    return f"[\n{lines}\n]\n"


def with_folder_files(source: Source, folder: Path) -> Source:
    """Lay the files of `write_model_folder`, or the same written by hand, over what the model itself says."""
    if (folder / RECIPE_FILE).exists():
        source = replace(source, recipe=lambda: read_recipe_file(folder / RECIPE_FILE), recipe_is_publishers=False)
    label_files = [folder / name for name in LABEL_FILES if (folder / name).exists()]
    if label_files:
        source = replace(source, labels=lambda: read_labels(label_files[0]))
    path = folder / MANIFEST_FILE
    if not path.exists():
        return source
    document = read_versioned(path, "model file", FOLDER_VERSION)
    if not (folder / RECIPE_FILE).exists():
        raise ModelError(f"the model folder {folder} has lost its {RECIPE_FILE}; copy the whole folder again")
    manifest = validate(_Manifest, document, str(path))
    outputs = {
        name: output.model_copy(update={"labels": output.labels and folder / output.labels})
        for name, output in manifest.outputs.items()
    }
    return replace(source, outputs=outputs, **manifest.model_dump(exclude_unset=True, exclude={"outputs"}))
