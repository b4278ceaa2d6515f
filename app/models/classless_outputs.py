"""Decides what a model gives besides class scores, such as an embedding or whether a photo is unknown."""

from ..config.settings import ModelSettings
from ..core.spec import HeadSpec, ModelSpec
from ..errors import ModelError
from .folder import ANOMALY_OUTPUT, DISTANCE_OUTPUT, MANIFEST_FILE
from .found_model import FoundModel
from .signature import is_embedding, is_pooled


def is_headless(source: FoundModel, head: HeadSpec, settings: ModelSettings) -> bool:
    """Tell by its config or its output's name whether a model has no classes. A user's labels or choice overrule."""
    believed = head.labels or ((settings.output_name or source.output_name) and not settings.embedding)
    return source.headless or ((is_embedding(head.output) or is_pooled(head.output, source.facts)) and not believed)


def with_extras(spec: ModelSpec, source: FoundModel, settings: ModelSettings, needs_head: bool) -> ModelSpec:
    heads = settings.default_heads
    if spec.headless:
        if heads.keys() - {"embedding"} or (needs_head and not settings.embedding):
            raise _no_head(settings.model, source)
        changes = {"activation": "none", "labels": None, "wordnet_ids": None, "default_heads": heads}
        return spec.model_copy(update={**changes, "extra_outputs": {"embedding": spec.output.name}})
    for output in source.facts.outputs:
        if output.name == ANOMALY_OUTPUT and [type(side) for side in output.shape[1:]] == [int, int]:
            spec = spec.model_copy(update={"anomaly_grid": output.shape[1:], "extra_outputs": {"anomaly": output.name}})
    if source.unknown_above is None:
        return spec.model_copy(update={"default_heads": heads}) if heads else spec
    if all(output.name != DISTANCE_OUTPUT for output in source.facts.outputs):
        raise ModelError(
            f"the {MANIFEST_FILE} of {settings.model} sets unknown_above, but its graph has no output "
            f"{DISTANCE_OUTPUT!r}; remove that line, or copy the whole folder again"
        )
    unknown = {"extra_outputs": {"unknown": DISTANCE_OUTPUT}, "unknown_above": source.unknown_above}
    return spec.model_copy(update={**unknown, "default_heads": {**heads, "unknown": True}})


def _no_head(model: str, source: FoundModel) -> ModelError:
    names = 'name some with --classes "cat,dog", ' * (source.tokenizer is not None)
    guessed = ". If its output does hold class scores, give --labels or --output-name" * (not source.headless)
    return ModelError(
        f"{model} is a feature extractor with no classes of its own; {names}teach it yours with `classify learn "
        f"FOLDER --base {model} --output DIR`, or get each photo's vector alone with --embedding{guessed}"
    )
