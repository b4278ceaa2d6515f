"""Chooses which of a model's outputs are read, each with its labels and activation."""

import logging

from ..config.settings import ModelSettings, OutputSettings
from ..core.spec import Activation, HeadSpec, TensorSpec
from ..errors import ConfigError, ModelError
from .folder import DISTANCE_OUTPUT
from .found_model import FoundModel
from .labels.imagenet import with_imagenet
from .labels.label_files import Labels, check_label_count, read_labels
from .signature import choose_output, class_count

logger = logging.getLogger(__name__)


def choose_heads(source: FoundModel, settings: ModelSettings, image: TensorSpec) -> list[HeadSpec]:
    model = settings.model
    outputs = [choose_output(source.facts, name, model) for name in asked_outputs(source, settings)]
    outputs = outputs or [choose_output(source.facts, None, model)]
    for name in settings.outputs:
        choose_output(source.facts, name, model)  # A misspelt name must not go unused.
    if settings.labels and len(outputs) > 1:
        raise ConfigError(
            f"several outputs of {model} are read, so say whose labels these are, as in --labels {outputs[0].name}=FILE"
        )
    heads = [_head(source, settings, image, output, len(outputs) > 1) for output in outputs]
    if len(heads) > 1 and not all(head.classes for head in heads):
        raise ModelError(f"{model} does not tell how many classes its outputs have; read one at a time")
    return heads


def asked_outputs(source: FoundModel, settings: ModelSettings) -> list[str]:
    text = settings.output_name or source.output_name
    if text is None:
        return list(settings.outputs or source.outputs)
    if any(text == output.name for output in source.facts.outputs):
        return [text]
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def _head(
    source: FoundModel, settings: ModelSettings, image: TensorSpec, output: TensorSpec, several: bool
) -> HeadSpec:
    called = f"output {output.name!r} of {settings.model}" if several else settings.model
    given, own = (each.outputs.get(output.name, OutputSettings()) for each in (settings, source))
    classes = class_count(output, image)
    if source.unknown_above is not None and output.name == DISTANCE_OUTPUT:
        return HeadSpec(output=output, classes=classes, activation="none", labels=(DISTANCE_OUTPUT,))
    if named := settings.labels or given.labels:
        labels: Labels | None = (
            Labels(named, "the list of labels") if isinstance(named, tuple) else read_labels(named.expanduser())
        )
    else:
        labels = own_labels(source, output, classes, several)
    labels = labels and with_imagenet(labels)
    if labels and classes:
        check_label_count(labels, classes, called)
    activation = given.activation or settings.activation or own.activation
    activation = activation or _activation(source, output, called, classes or len(labels.names if labels else ()))
    if classes == 1 and activation == "softmax":
        raise ModelError(f"{called} has one output, which softmax would always score 1; pass --activation sigmoid")
    probabilities = output.name in source.facts.probabilities
    if classes == 1 and labels and len(labels.names) == 1 and (probabilities or activation == "sigmoid"):
        logger.info(
            "%s has one output, so every photo gets the label %r, with its chance as the score; for a yes or a no, "
            "give --labels two names, the one for a low score first",
            called,
            labels.names[0],
        )
    return HeadSpec(
        output=output,
        classes=classes,
        activation=activation,
        quantisation=source.facts.quantisation.get(output.name),
        gives_probabilities=probabilities,
        is_tagger=activation == "sigmoid" or (activation == "none" and output.name in source.facts.independent),
        labels=labels.names if labels else None,
        wordnet_ids=labels.wordnet_ids if labels else None,
    )


def own_labels(source: FoundModel, output: TensorSpec, classes: int | None, several: bool) -> Labels | None:
    """Return the names that an output's classes have if the user gives none."""
    labels = _declared_labels(source, output, classes, several)
    return labels or (source.map_keys[output.name]() if output.name in source.map_keys else None)


def _declared_labels(source: FoundModel, output: TensorSpec, classes: int | None, several: bool) -> Labels | None:
    """A model's labels name the classes of its main output, and of another only if that has as many."""
    if output.name in source.output_labels:
        return source.output_labels[output.name]()
    main = source.output_name or "logits"
    if output.name == main:
        return source.labels()
    if several:
        return None
    labels = source.labels()
    has_main = any(each.name == main for each in source.facts.outputs)
    return None if labels and has_main and classes != len(labels.names) else labels


def _activation(source: FoundModel, output: TensorSpec, called: str, classes: int) -> Activation:
    if source.activation and output.name == source.output_name:
        return source.activation  # It was written down for this very output.
    if output.name in source.facts.probabilities:
        return "none"
    if source.activation and source.output_name is None:
        return source.activation
    if "int" in output.dtype and output.name not in source.facts.quantisation:
        raise ConfigError(
            f"{called} gives whole numbers of no known scale in {output.name!r}, so they cannot be made into chances; "
            "pass --activation none to see them as they are, or softmax if they are logits"
        )
    return "sigmoid" if classes == 1 else "softmax"
