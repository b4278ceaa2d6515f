"""Merging flags, `CLASSIFY_*` variables and a TOML file into `Settings`, in that order of precedence."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..core.named_recipes import NAMED_RECIPES
from ..core.user_text import read_text
from ..errors import ConfigError
from .settings import (
    CONFIG_VERSION,
    NOT_VARIABLES,
    Limits,
    ModelSettings,
    OutputSettings,
    ServerSettings,
    SessionSettings,
    Settings,
    model_name,
)

Table = dict[str, Any]
"""A table is parsed TOML or JSON that is not yet checked."""
Model = TypeVar("Model", bound=BaseModel)

_SECTIONS: dict[str, type[BaseModel]] = {"session": SessionSettings, "limits": Limits, "server": ServerSettings}
# Keys are unique across sections, so that one flat name serves as flag, keyword and variable.
_SECTION_OF = {key: name for name, section in _SECTIONS.items() for key in section.model_fields}
_TOP_KEYS = {*ModelSettings.model_fields, *Settings.model_fields}
_VARIABLE_KEYS = {*_TOP_KEYS, *_SECTION_OF} - {*_SECTIONS, *NOT_VARIABLES}
_PATH_KEYS = (
    "labels",
    "cache_dir",
    "tls_certificate",
    "tls_key",
    "custom_op_libraries",
    "trt_int8_calibration_table_name",
)
_GPU_ONLY = {"decoder": "cuda", "precision": "fp16"}
_BACKSLASH_HINT = "in double quotes a backslash starts an escape, so write a Windows path in single quotes"


def load_settings(config: str | os.PathLike[str] | None = None, **flags: object) -> Settings:
    """Return the merged settings. `flags` are config keys without their section; one that is None was not given."""
    if flags.get("models") is not None:
        raise ConfigError("`models` is not a keyword; list several models in a config file, as [[models]] tables")
    if config == "":
        raise ConfigError("--config is blank; name a TOML file, or leave it out")
    config = config or os.environ.get("CLASSIFY_CONFIG")
    document = _read_config(Path(config)) if config else {}
    if config:
        _build(document, {}, f"config file {config}")
    variables = _nest(_read_variables())
    if variables:
        _build(document, variables, "CLASSIFY_* variables")
    given = _nest({key: value for key, value in flags.items() if value is not None})
    settings = _build(document, _merge(variables, given), "options")
    _check_flags_fit_providers(given, settings)
    return settings


def _check_flags_fit_providers(given: Table, settings: Settings) -> None:
    """Refuse a flag that no listed provider can follow. A config or a variable may serve other hosts too."""
    listed = {rung for model in settings.models for rung in model.providers}
    if given.get("precision") == "bf16" and "cpu" not in listed:
        raise ConfigError(
            "--precision bf16 is for the CPU, which is not listed; leave it out, or add cpu to --providers"
        )
    for key, value in _GPU_ONLY.items():
        if given.get(key) == value and listed == {"cpu"}:
            remedy = "leave it out, or add cuda to --providers"
            raise ConfigError(f"--{key} {value} is for a GPU, but cpu is the only provider; {remedy}")


def parse_inputs(assignments: Iterable[str]) -> Table:
    """Parse `NAME=VALUE` pairs, whose values are JSON."""
    values: Table = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not (name and equals):
            raise ConfigError(f"the input {assignment!r} is not NAME=VALUE; write it like --input s_id=0")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise ConfigError(
                f"the value of input {name!r} is not JSON: {text!r}; write it like 0, 1.5, true or [1,2]"
            ) from None
        if values.setdefault(name.strip(), value) is not value and values[name.strip()] != value:
            raise ConfigError(f"the input {name.strip()!r} is given twice, with different values; give it once")
    return values


def parse_by_output(key: str, assignments: Iterable[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        if not (name and value) or name in values:
            raise ConfigError(f"--{key} {assignment!r}: for several outputs, give each once, as --{key} OUTPUT=VALUE")
        values[name] = value
    return values


def recipe_name(setting: object) -> str | None:
    """Return the named recipe that `setting` stands for. A file of such a name is written `./NAME`."""
    return setting.lower() if isinstance(setting, str) and setting.lower() in NAMED_RECIPES else None


def read_versioned(path: Path, kind: str, known: int) -> Table:
    """Read one of our TOML files, and check and remove its optional `version`."""
    text = read_text(path, kind)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{kind} {path} is not valid TOML: its brackets are nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        hint = f"; {_BACKSLASH_HINT}" if "\\" in text and re.search("hex value|[Ee]scaped", str(error)) else ""
        hint += "; it has a no-break space, as text copied from the web can, so retype its spaces" * ("\xa0" in text)
        raise ConfigError(f"{kind} {path} is not valid TOML: {error}{hint}") from None
    check_version(document.pop("version", known), known, f"{kind} {path}")
    return document


def check_version(version: object, known: int, origin: str) -> None:
    if version not in range(1, known + 1):
        remedy = "upgrade onnx-classify" if isinstance(version, int) and version > known else f"write version = {known}"
        raise ConfigError(f"{origin} has version {version!r}, but this release reads version {known}; {remedy}")


def validate(schema: type[Model], values: Mapping[str, object], origin: str) -> Model:
    """Validate, with a message that names `origin`, each faulty key and, for a misspelt one, the likely key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            key = ".".join(part for part in fault["loc"] if isinstance(part, str))
            if fault["type"] == "extra_forbidden":
                faults.append(f"unknown key {key!r}{_hint(key, schema)}")
            else:
                got = "" if fault["type"] == "missing" or "api_key" in key or not key else f" (got {fault['input']!r})"
                faults.append(f"{key + ': ' if key else ''}{fault['msg'].removeprefix('Value error, ')}{got}")
        raise ConfigError(f"{origin}: {'; '.join(dict.fromkeys(faults))}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a "did you mean" clause, or nothing if no choice is close."""
    matches = difflib.get_close_matches(word, sorted(choices), n=1)
    return f" (did you mean {matches[0]!r}?)" if matches else ""


def _hint(key: str, schema: type[BaseModel]) -> str:
    name = key.rpartition(".")[2]
    if schema not in (Settings, ModelSettings):
        return suggest(name, schema.model_fields)
    if name in _SECTION_OF:
        return f" (it belongs under [{_SECTION_OF[name]}])"
    if name in (*_TOP_KEYS, "version"):
        return " (it belongs at the top of the file, above any [section])"
    return suggest(name, {*_TOP_KEYS, *_SECTION_OF})


def _read_config(path: Path) -> Table:
    document = read_versioned(path, "config file", CONFIG_VERSION)
    if not document:  # It may be half written, and the default model must not answer in place of the user's.
        raise ConfigError(f"config file {path} sets nothing; give it a key such as model, or do without a config")
    models = document.get("models", [])
    if not isinstance(models, list) or not all(isinstance(entry, dict) for entry in models):
        raise ConfigError(f"config file {path}: write each of several models as a [[models]] table")
    for table in (document, *models):
        if table.get("decoder") == "hardware":  # Version 1 could name this decoder, which the default now outruns.
            table["decoder"] = "auto"
        _move_to_outputs(table, path.parent)
        _anchor_paths(table, path)
    return document


def _anchor_paths(table: Table, file: Path) -> None:
    """Resolve the table's paths against the config file's folder, so that the file works from any other."""

    def anchor(value: object) -> object:
        if isinstance(value, list):
            return [anchor(part) for part in value]
        if not isinstance(value, str):
            return value
        if re.search(r"[\x00-\x1f]", value):
            raise ConfigError(f"config file {file}: the path {value!r} holds a control character; {_BACKSLASH_HINT}")
        return str(file.absolute().parent / os.path.expanduser(value))

    for key, value in table.items():
        if key in (*_SECTIONS, "provider_options", "tensorrt") and isinstance(value, dict):
            _anchor_paths(value, file)
        elif key == "outputs" and isinstance(value, dict):
            for output in value.values():
                _anchor_paths(output if isinstance(output, dict) else {}, file)
        elif (
            (key in _PATH_KEYS and not (key == "labels" and isinstance(value, list)))
            or (key == "recipe" and not recipe_name(value))
            or (key == "classes" and isinstance(value, str) and os.path.isfile(file.parent / os.path.expanduser(value)))
        ):
            table[key] = anchor(value)
        elif key == "model" and isinstance(value, str) and value:
            is_path = value.lower().endswith(".onnx") or value.startswith((".", "~"))
            table[key] = anchor(value) if is_path or os.path.exists(str(anchor(value))) else value


def _read_variables() -> Table:
    values: Table = {key: value for key in _VARIABLE_KEYS if (value := os.environ.get(f"CLASSIFY_{key.upper()}"))}
    if str(values.get("port")).startswith("tcp://"):
        raise ConfigError(
            f"CLASSIFY_PORT is {values['port']!r}, which Kubernetes sets for a Service named classify; "
            "put `enableServiceLinks: false` in the pod's spec"
        )
    if assignments := os.environ.get("CLASSIFY_INPUT"):
        values["inputs"] = parse_inputs(part for part in assignments.split(";") if part.strip())
    return values


def _nest(flat: Table) -> Table:
    nested: Table = {}
    _move_to_outputs(flat, Path())
    for key, value in flat.items():
        if key in ("model", "recipe", "classes") and isinstance(value, os.PathLike):
            value = os.fspath(value)
            # `Path` drops the `./` that tells a file from a named recipe.
            value = os.path.join(os.curdir, value) if key == "recipe" and recipe_name(value) else value
        nested = _merge(nested, {_SECTION_OF[key]: {key: value}} if key in _SECTION_OF else {key: value})
    return nested


def _move_to_outputs(table: Table, folder: Path) -> None:
    """Move `labels` and `activation` under `outputs`, where they come as a table or as `A=VALUE;B=VALUE`."""
    for key in OutputSettings.model_fields:
        value = table.get(key)
        if isinstance(value, str) and "=" in value and not os.path.exists(folder / os.path.expanduser(value)):
            value = parse_by_output(key, re.split(r"[;,](?=[^;,=]+=)", value))
        if isinstance(value, dict) and isinstance(outputs := table.get("outputs", {}), dict):
            table["outputs"] = _merge(outputs, {name: {key: each} for name, each in value.items()})
            del table[key]


def _merge(base: Table, over: Table) -> Table:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


def _build(document: Table, overrides: Table, origin: str) -> Settings:
    def for_models(table: Table) -> Table:
        return {key: value for key, value in table.items() if key not in Settings.model_fields}

    defaults, changes = for_models(document), for_models(overrides)
    tables = [_merge(defaults, entry) for entry in document.get("models") or [{}]]
    if "model" in changes:
        # -m picks one of the file's models by name, or else stands in for them all.
        choices = tables if document.get("models") or "name" in defaults else []
        named = [table for table in choices if model_name(validate(ModelSettings, table, origin)) == changes["model"]]
        tables = named or [defaults]
        if named:
            del changes["model"]
    models = [validate(ModelSettings, _merge(table, changes), origin) for table in tables]
    general = {key: value for key, value in _merge(document, overrides).items() if key in Settings.model_fields}
    return validate(Settings, {**general, "models": models}, origin)
