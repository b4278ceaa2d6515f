"""Reads a folder that is laid out as on Hugging Face, and the cache entries that are made from one."""

import contextlib
import json
import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from ..core.cache import cache_key, cached_folder, read_note
from ..core.named_recipes import NAMED_RECIPES
from ..errors import ClassifyError, ModelError
from .card import Card, label_entries, with_card
from .folder import LABEL_FILES, MANIFEST_FILE, MODEL_FILE, RECIPE_FILE, TAGS_FILE, with_folder_files
from .found_model import FoundModel
from .graph.summary import TFLITE_REMEDY, GraphFacts
from .graph.summary_cache import file_stamps, graph_facts
from .publishers.hub_config import CONFIG_FILE, PROCESSOR_FILES, TOKENIZER_FILE, Publisher, read_json

# Raise this when a converter's output changes, so that older entries are not used.
_ENTRY_VERSION = (3, 1)
_ENTRY_FILE = "entry.json"
_WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
WEIGHT_FILES = (_WEIGHTS_FILE, _SHARD_INDEX)
DESCRIPTION_FILES = (CONFIG_FILE, *PROCESSOR_FILES, MANIFEST_FILE, RECIPE_FILE, *LABEL_FILES)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class CacheEntry(BaseModel, defer_build=True):
    """This is stored inside a cache entry, which never changes, so that even a copied cache needs no second look."""

    onnx_file: str
    facts: GraphFacts
    converted: bool
    sizes: dict[str, int] = {}
    """Every file's size is kept, since even a lost config would change the answers."""


def open_folder(folder: Path, model: str, cache_dir: Path, users_size: tuple[int, int] | None) -> FoundModel:
    publisher = Publisher.read(folder, model, users_size)
    publisher.check_is_classifier()
    files = {path.relative_to(folder).as_posix() for pattern in ("*", "onnx/*") for path in folder.glob(pattern)}
    if onnx_file := find_onnx(files, model):
        return open_onnx(folder / onnx_file, folder, model, cache_dir)
    weights = [folder / name for name in find_weights(files, folder.joinpath, model)]
    stamps = file_stamps(weights)

    def unless_replaced(entry: CacheEntry) -> CacheEntry:
        if file_stamps(weights) != stamps:
            raise ModelError(f"{folder} has changed since it was loaded; start again to use it")
        return entry

    key = (folder, publisher.config, publisher.input_size(), _card_of(publisher).recipe, stamps)
    location = entry_folder(cache_dir, *key)
    # Converting takes seconds, in this process or in another, and the labels are read only afterwards.
    entry = cached_entry(location, lambda draft: unless_replaced(convert_into(draft, publisher, lambda: weights)))
    unless_replaced(entry)
    return describe(location / entry.onnx_file, entry.facts, entry.converted, publisher, folder)


def open_onnx(path: Path, folder: Path, model: str, cache_dir: Path) -> FoundModel:
    """Read an ONNX file together with what `folder` says of it."""
    has_config = any((folder / name).exists() for name in (CONFIG_FILE, *PROCESSOR_FILES))
    publisher = Publisher.read(folder if has_config else path.parent, model)  # Optimum writes them beside the file.
    publisher.check_is_classifier()
    return describe(path, graph_facts(path, cache_dir), False, publisher, folder)


def describe(path: Path, facts: GraphFacts, converted: bool, publisher: Publisher, folder: Path) -> FoundModel:
    source = FoundModel(path, facts, publisher.recipe, publisher.labels, publisher.activation, converted=converted)
    source = replace(source, recipe_origin="publisher" if publisher.describes_a_network else None)
    tokenizer = folder / TOKENIZER_FILE if converted and publisher.has_text_tower else None
    source = replace(source, headless=publisher.is_backbone, tokenizer=tokenizer)
    if (folder / TAGS_FILE).exists():
        source = replace(source, activation="sigmoid")
        # The config beside a WD tagger's graph is for its timm weights, which take another input.
        if any(tensor.shape[3:] == (3,) for tensor in facts.inputs):
            source = replace(source, recipe=NAMED_RECIPES["wd14"].copy, recipe_origin="saved")
    return with_folder_files(with_card(source, publisher.model), folder)


def find_onnx(files: Collection[str], model: str) -> str | None:
    """Return the ONNX file that has a usual name, or the only one where there are no weights to convert."""
    for name in (MODEL_FILE, f"onnx/{MODEL_FILE}"):
        if name in files:
            return name
    others = sorted(name for name in files if name.endswith(".onnx"))
    if not others or _WEIGHTS_FILE in files or _SHARD_INDEX in files:
        return None
    if len(others) > 1:
        raise ModelError(
            f"{model} has several ONNX files ({', '.join(others[:6])}) and no {MODEL_FILE}; in a local copy, "
            f"rename the one that you want to {MODEL_FILE}"
        )
    return others[0]


def find_weights(files: Collection[str], get_file: Callable[[str], Path], model: str) -> list[str]:
    if _WEIGHTS_FILE not in files and _SHARD_INDEX not in files:
        if pickles := sorted(name for name in files if name.endswith(_PICKLES)):
            raise ModelError(
                f"{model} has its weights only as a pickle ({pickles[0]}), which could run code and is never "
                f"loaded; save them as {_WEIGHTS_FILE}"
            )
        if lite := sorted(name for name in files if name.endswith(".tflite")):
            raise ModelError(f"{model} holds only a TensorFlow Lite model ({lite[0]}); {TFLITE_REMEDY}")
        if keras := sorted(name for name in files if name.endswith((".h5", ".keras", "saved_model.pb"))):
            raise ModelError(f"{model} holds only a Keras model ({keras[0]}); export it to {MODEL_FILE} with tf2onnx")
        raise ModelError(f"{model} holds no model: it has no {MODEL_FILE}, onnx/{MODEL_FILE} or {_WEIGHTS_FILE}")
    if CONFIG_FILE not in files:
        raise ModelError(f"{model} has weights but no {CONFIG_FILE} to tell which network they are for; add it")
    if _WEIGHTS_FILE in files:
        return [_WEIGHTS_FILE]
    weight_map = read_json(get_file(_SHARD_INDEX)).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    for shard in shards or ["its list of shards"]:
        if shard not in files or PurePosixPath(shard).suffix != ".safetensors":
            raise ModelError(f"{model} lacks {shard}, which {_SHARD_INDEX} needs; copy or download it again")
    return shards


def convert_into(draft: Path, publisher: Publisher, get_weights: Callable[[], list[Path]]) -> CacheEntry:
    from .convert.dispatch import convert
    from .graph.inspection import inspect_onnx, write_with_card

    if not publisher.is_timm and "model_type" not in publisher.config:
        raise ModelError(
            f"the {CONFIG_FILE} of {publisher.model} is neither transformers' nor timm's; export it to ONNX"
        )
    convert(publisher, get_weights, path := draft / MODEL_FILE)
    # These facts lack the card, which is only for whoever copies the file. We go on reading the config itself.
    facts = inspect_onnx(path)
    write_with_card(path.read_bytes(), _card_of(publisher).to_text(), path)
    return CacheEntry(onnx_file=MODEL_FILE, facts=facts, converted=True)


def _card_of(publisher: Publisher) -> Card:
    """Return the card, without what cannot be read, since the user's options may make up for that."""
    card = Card(activation=publisher.activation, converted=True, headless=publisher.is_backbone)
    with contextlib.suppress(ClassifyError):
        card.recipe = publisher.recipe()
    with contextlib.suppress(ClassifyError):
        card.labels = label_entries(labels) if (labels := publisher.labels()) else None
    return card


def entry_folder(cache_dir: Path, *identity: object) -> Path:
    return cache_dir / "models" / cache_key(*_ENTRY_VERSION, *identity)


def read_entry(folder: Path) -> CacheEntry | None:
    """Return a cache entry, or None if it is missing or has lost a file or part of one."""
    try:
        entry = CacheEntry.model_validate(read_note(folder / _ENTRY_FILE))
        whole = all((folder / name).stat().st_size == size for name, size in entry.sizes.items())
    except (ValidationError, OSError):
        return None
    return entry if whole and entry.sizes else None


def cached_entry(folder: Path, build: Callable[[Path], CacheEntry]) -> CacheEntry:
    def fill(draft: Path) -> None:
        entry = build(draft)
        sizes = {file.relative_to(draft).as_posix(): file.stat().st_size for file in draft.rglob("*") if file.is_file()}
        (draft / _ENTRY_FILE).write_text(json.dumps({**entry.model_dump(), "sizes": sizes}))

    if folder.is_dir() and not read_entry(folder):
        shutil.rmtree(folder, ignore_errors=True)
    entry = read_entry(cached_folder(folder, fill))
    if entry is None:
        raise ModelError(f"the cached model in {folder} is damaged or cannot be read; delete that folder")
    return entry
