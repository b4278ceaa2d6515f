"""For `--classes`, SigLIP's text tower embeds the names once, and they become the image tower's linear head."""

import importlib.util
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...config.settings import ModelSettings
from ...core.cache import cached_files
from ...core.spec import ModelSpec
from ...core.user_text import SURROGATE
from ...errors import ConfigError, ModelError, install_command
from ..found_model import FoundModel
from ..graph.summary_cache import graph_facts
from ..labels.imagenet import with_imagenet
from ..labels.label_files import read_labels
from ..publishers.hub_config import TEXT_TOWER_FILE, TOKENIZER_FILE
from ..side_session import open_side_session
from .store import derived_path

logger = logging.getLogger(__name__)

DEFAULT_PROMPT = "This is a photo of {}."
"""The zero-shot pipeline of transformers uses the same prompt."""
_FILE_NAME = re.compile(r"(?i)[^,]*\.(txt|csv|tsv|json)|(\.{0,2}|~|[a-z]:)[/\\][^,]*")
_PADDING = "</s>"
_TEXTS_AT_ONCE = 16


def class_names(settings: ModelSettings) -> tuple[str, ...] | None:
    """Return the names in `classes`, checked before a model is fetched for them."""
    given, prompt = settings.classes, settings.prompt
    if given is None:
        if prompt is not None:
            raise ConfigError("--prompt words the names of --classes; give those too")
        return None
    if settings.labels:
        raise ConfigError("--classes names the classes already; leave out --labels")
    _check_prompt(prompt)
    if isinstance(given, str):
        path = os.path.expanduser(given)
        if (os.path.exists(path) and not os.path.isdir(path)) or _FILE_NAME.fullmatch(given):
            given = with_imagenet(read_labels(Path(path))).names
        else:
            given = tuple(re.split("[,\uff0c\n]" if re.search("[,\uff0c]", given) else "[;\n]", given))
    names = tuple(filter(None, map(str.strip, given)))
    if not names or any(map(SURROGATE.search, names)):
        raise ConfigError('--classes takes names in UTF-8, as in --classes "ripe,unripe,rotten", or a file of them')
    if len(names) == 1:
        logger.info("--classes has the one class %r, so it is scored on its own; commas separate several", names[0])
    check_has_tokenizers("--classes")
    return names


def _check_prompt(prompt: str | None) -> None:
    if prompt is not None and ("{}" not in prompt or SURROGATE.search(prompt)):
        raise ConfigError(f'--prompt {prompt!r} must be text with {{}} where the name goes, as in "a photo of {{}}"')


def check_has_tokenizers(option: str) -> None:
    if not importlib.util.find_spec("tokenizers"):
        raise ConfigError(f"{option} needs the tokenizers package; run {install_command('learn')}")


def embed_text(text: str, source: FoundModel, model: str, prompt: str | None) -> Any:
    """Return the vector along which the embeddings of the photos that fit `text` lie."""
    _check_prompt(prompt)
    if source.tokenizer is None:
        raise ModelError(f"{model} cannot read words, as --text needs; leave out -m to use SigLIP, or use --like")
    tower = source.path.with_name(TEXT_TOWER_FILE)
    weights, _ = _embed_names([text], prompt or DEFAULT_PROMPT, tower, source.tokenizer)
    return weights[0]


def with_classes(
    spec: ModelSpec, source: FoundModel, names: tuple[str, ...], settings: ModelSettings, cache_dir: Path
) -> ModelSpec:
    """Return the image tower's `spec` with a head that scores the given names."""
    if source.tokenizer is None:
        raise ModelError(
            f"{settings.model} cannot read class names, as --classes needs; leave out -m to use SigLIP, "
            "or name a model's own classes with --labels"
        )
    prompt, tokenizer = settings.prompt or DEFAULT_PROMPT, source.tokenizer
    tower = source.path.with_name(TEXT_TOWER_FILE)
    path = derived_path(spec, cache_dir, _texts(names, prompt))

    def build() -> dict[Path, bytes]:
        from .new_head import with_new_head

        if not tokenizer.is_file():
            raise ModelError(f"{settings.model} has no {TOKENIZER_FILE}, which --classes needs; copy it from the model")
        logger.info("reading the class names; this happens once")
        return {path: with_new_head(spec, *_embed_names(names, prompt, tower, tokenizer))}

    cached_files(path, build)
    facts = graph_facts(path, cache_dir)
    activation = settings.activation or ("softmax" if len(names) > 1 else "sigmoid")
    return spec.model_copy(
        update={
            "path": path,
            "content_hash": facts.content_hash,
            "output": facts.outputs[0],
            "classes": len(names),
            "headless": False,
            "is_tagger": activation == "sigmoid",
            "extra_outputs": {},
            "labels": names,
            "activation": activation,
        }
    )


def _texts(names: Sequence[str], prompt: str) -> list[str]:
    """Return the prompts in lower case, which both SigLIPs were trained on but the second's tokenizer leaves alone."""
    return [prompt.replace("{}", name).lower() for name in names]


def _embed_names(names: Sequence[str], prompt: str, tower: Path, tokenizer: Path) -> tuple[Any, Any]:
    """Return the head's matrix and bias."""
    session = open_side_session(tower, optimise=len(names) > 1)
    tokens = np.array(_tokenise(names, prompt, tokenizer, session.get_inputs()[0].shape[1]), np.int64)
    starts = range(0, len(tokens), _TEXTS_AT_ONCE)
    runs = [session.run(["weights", "bias"], {"input": tokens[start : start + _TEXTS_AT_ONCE]}) for start in starts]
    return np.concatenate([weights for weights, _ in runs]), np.repeat(runs[0][1], len(names))


def _tokenise(names: Sequence[str], prompt: str, path: Path, length: int) -> list[tuple[int, ...]]:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower kind.
        raise ModelError(f"cannot read {path} ({error}); copy or download it again") from None
    # The tower reads its last token, so it must be given the padding that it was trained with.
    padding = (tokenizer.padding["pad_id"] if tokenizer.padding else tokenizer.encode(_PADDING).ids[-1],)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    read_as: dict[tuple[int, ...], str] = {}
    for name, text in zip(names, _texts(names, prompt), strict=True):
        tokens = tuple(tokenizer.encode(text).ids)
        if len(tokens) > length:
            raise ConfigError(
                f"the text {name!r:.80} makes {len(tokens)} tokens with its prompt, and the model reads {length}; "
                "shorten either"
            )
        if (tokens := tokens + padding * (length - len(tokens))) in read_as:
            raise ConfigError(
                f"the classes {read_as[tokens]!r} and {name!r} are the same to the model, which ignores letter case "
                "and punctuation; leave one out, or word it differently"
            )
        read_as[tokens] = name
    return list(read_as)
