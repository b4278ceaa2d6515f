"""Every setting, with its type and default. `settings_loader.py` fills them from flags, variables and a file."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ..core.host import total_memory
from ..core.recipe import BitDepth, Region
from ..core.spec import Activation

DEFAULT_MODEL = "microsoft/resnet-50"
ZERO_SHOT_MODEL = "google/siglip-base-patch16-224"
CONFIG_VERSION = 1
MIB = 1024 * 1024
ALL_CLASSES = 2**31
"""`top_k = "all"` stands for this number."""
# CLASSIFY_HEAT_MAP is the folder of --heat-map, not the setting.
NOT_VARIABLES = {"models", "inputs", "outputs", "provider_options", "heat_map"}

_DECODE_BYTES, _DECODE_SHARE = 512 * MIB, 16
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?", re.ASCII)


def _default_model() -> str:
    # An image with a baked model sets this. CLASSIFY_MODEL would outrank the models of a user's config.
    return os.environ.get("CLASSIFY_DEFAULT_MODEL") or DEFAULT_MODEL


def _split_commas(value: object) -> object:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


def _join_commas(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _refuse_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank; give it a value, or leave it out")
    return text


def read_top_k(value: object) -> int:
    """Read a whole number or `all`, whether it comes as a number or as text."""
    text = str(value).strip().lower()
    if text == "all":
        return ALL_CLASSES
    if not (match := re.fullmatch(r"\+?0*([1-9][0-9]{0,99})(\.0*)?", text)):
        raise ValueError("it must be a whole number of at least 1, or all")
    return min(int(match[1]), ALL_CLASSES)


Words = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
# The names stay one text, since only the model can tell whether a comma is part of a name.
OutputNames = Annotated[str, BeforeValidator(_join_commas)]
# No shell expands the ~ of a keyword, of --flag=~/x or of a variable in an env file.
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class SessionSettings(Section):
    """These are ONNX Runtime's session options."""

    optimization: Literal["disabled", "basic", "extended", "all"] = "all"
    execution_mode: Literal["sequential", "parallel"] = "sequential"
    intra_op_threads: PositiveInt | None = None
    inter_op_threads: PositiveInt | None = None
    log_level: Literal["verbose", "info", "warning", "error", "fatal"] = "fatal"
    custom_op_libraries: Annotated[tuple[UserPath, ...], BeforeValidator(_split_commas)] = ()


class OutputSettings(Section):
    """These settings hold for one of a model's several outputs."""

    labels: Path | None = None
    activation: Activation | None = None


class ModelSettings(Section):
    model: str = Field(default_factory=_default_model, min_length=1)
    name: str | None = Field(default=None, min_length=1, pattern=r"^[^/]+$")
    labels: Path | tuple[str, ...] | None = None
    """This is a file, or the names themselves."""
    recipe: str | dict[str, Any] | None = None
    """This is a name, a file, or a table of `Recipe` fields."""
    activation: Activation | None = None
    output_name: OutputNames | None = None
    outputs: dict[str, OutputSettings] = {}
    inputs: dict[str, Any] = {}
    precision: Literal["fp16", "bf16", "fp32"] | None = None
    providers: Words = Field(default=("tensorrt", "cuda", "cpu"), min_length=1)
    provider_options: dict[str, dict[str, bool | int | float | str]] = {}
    session: SessionSettings = Field(default_factory=SessionSettings)
    max_batch_size: PositiveInt | None = None
    decoder: Literal["auto", "cpu", "cuda"] = "auto"
    reduced_decode: bool = True
    bit_depth: BitDepth | None = None
    region: Region | None = None
    classes: str | tuple[str, ...] | None = None
    """SigLIP chooses among these names, given as a list, one text with commas, or a file."""
    prompt: str | None = None
    embedding: bool = False
    heat_map: bool | Literal["drawn"] = False
    """`drawn` is for `--heat-map DIR`."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_a_model_that_reads_names(cls, values: Any) -> Any:
        return {"model": ZERO_SHOT_MODEL, **values} if values.get("classes") is not None else values

    @property
    def default_heads(self) -> dict[str, Any]:
        """Return the heads that every image asks for, with their options."""
        return {name: option for name in ("embedding", "heat_map") if (option := getattr(self, name))}


def as_hub_id(model: str) -> re.Match[str] | None:
    return None if model.lower().endswith(".onnx") else _HUB_ID.fullmatch(model)


def model_name(settings: ModelSettings) -> str:
    """Return the name for results and routes: the configured one, else the last part of the id or path."""
    hub_id = as_hub_id(settings.model)
    last_part = os.path.basename(hub_id["repository"] if hub_id else os.path.abspath(settings.model))
    return settings.name or re.sub(r"(?i)(?<=.)\.onnx$", "", last_part) or "model"


class Limits(Section):
    max_bytes: PositiveInt = 64 * MIB
    """One request or file may have this many bytes."""
    max_images: PositiveInt = 256
    max_frames: PositiveInt = 1000
    """`--all-frames` reads this many frames of one file at most."""
    max_pixels: PositiveInt = 256_000_000
    decode_memory_bytes: PositiveInt | None = None
    """The images being decoded share this memory, and a GPU gets as much again. One that needs more runs alone."""
    max_queued_images: PositiveInt | None = None
    """By default this limit follows the engine's speed."""
    max_queued_bytes: PositiveInt = 512 * MIB

    @property
    def host_decode_bytes(self) -> int:
        """By default large photos can keep a large host's cores busy, and cannot fill a small container."""
        total = total_memory() or 4 * _DECODE_BYTES
        return self.decode_memory_bytes or min(max(_DECODE_BYTES, total // _DECODE_SHARE), total // 4)

    @property
    def device_decode_bytes(self) -> int:
        return self.decode_memory_bytes or _DECODE_BYTES


class ServerSettings(Section):
    # A blank host would listen on every address.
    host: Annotated[str, AfterValidator(_refuse_blank)] = "127.0.0.1"
    port: NonNegativeInt = Field(default=8000, le=65535)
    grpc_port: NonNegativeInt | None = Field(default=None, le=65535)
    workers: PositiveInt | None = None
    watch: bool = False
    max_header_bytes: int = Field(default=64 * 1024, ge=1024)
    api_key: str | None = Field(default=None, repr=False)
    allow_anonymous: bool = False
    """Without this or a key, a server that other machines can reach makes a key."""
    tls_certificate: UserPath | None = None
    tls_key: UserPath | None = None
    cors_origins: Words = ()
    log_format: Literal["text", "json"] = "text"
    upload_timeout_seconds: PositiveFloat = 30
    inference_timeout_seconds: PositiveFloat = 60


class Settings(Section):
    models: tuple[ModelSettings, ...] = Field(default_factory=lambda: (ModelSettings(),), min_length=1)
    """The first model is the default."""
    top_k: Annotated[int, BeforeValidator(read_top_k)] = 5
    min_score: FiniteFloat | None = None
    logits: bool = False
    cache_dir: Annotated[UserPath, AfterValidator(Path.absolute)] = Field(
        default_factory=lambda: platformdirs.user_cache_path("onnx-classify", appauthor=False), validate_default=True
    )
    limits: Limits = Field(default_factory=Limits)
    server: ServerSettings = Field(default_factory=ServerSettings)

    def with_model(self, model: ModelSettings, /, **changes: Any) -> "Settings":
        return self.model_copy(update={"models": (model.model_copy(update=changes),)})

    def for_embeddings(self, default_model: str) -> "Settings":
        """Ask the model for embeddings alone. A variable or a config may name classes for other commands."""
        model, without_classes = self.models[0], dict.fromkeys(("classes", "prompt", "labels"))
        name = model.model if "model" in model.model_fields_set else default_model
        return self.with_model(model, model=name, embedding=True, heat_map=False, **without_classes)
