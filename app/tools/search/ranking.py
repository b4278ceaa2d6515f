"""Ranks a library's photos by how well they fit some words, or by how like an example they are."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...config.settings import Settings
from ...core.spec import ModelSpec
from ...errors import ConfigError
from ...models.derived.zero_shot import check_has_tokenizers, embed_text
from ...models.model_loader import find_model, load_model
from ..training.indexing import index
from ..training.photo_store import PhotoStore, with_store
from ..training.whole_frame import seeing_the_whole_frame
from .library import Library, each_file_once, embedded

Vector = NDArray[np.float32]

_VECTORS_AT_ONCE = 512


class Hit(NamedTuple):
    source: str
    score: float
    """This is the cosine between the photo's embedding and that of the words or the example."""


def by_text(library: Library, text: str, prompt: str | None) -> list[Hit]:
    check_has_tokenizers("--text")
    settings, model = library.settings, library.settings.models[0]
    spec = model_for_search(settings)
    source = find_model(model, settings.cache_dir, refresh=False)
    wanted = embed_text(text, source, model.model, prompt)
    return with_store(settings, spec, lambda store: _nearest(library, store, spec, wanted))


def by_example(library: Library, example: str) -> list[Hit]:
    settings, spec = library.settings, model_for_search(library.settings)

    def search(store: PhotoStore) -> list[Hit]:
        indexed = index(store, [example], partial(embedded, settings, spec), settings.limits, lambda done: None)
        for error in indexed.failed.values():
            raise ConfigError(f"cannot use {example} for --like: {error.message}")
        [(_, wanted)] = store.vectors(indexed.digests.values())
        return _nearest(library, store, spec, wanted)

    return with_store(settings, spec, search)


def model_for_search(settings: Settings) -> ModelSpec:
    """Prepare photos as `learn` does, so that each finds the other's embeddings."""
    return seeing_the_whole_frame(load_model(settings.models[0], settings.cache_dir), settings, None)


def _nearest(library: Library, store: PhotoStore, spec: ModelSpec, wanted: Vector) -> list[Hit]:
    settings = library.settings
    digests = library.index(store, partial(embedded, settings, spec))
    scores = dict(_cosines(store.vectors(digests.values()), wanted))
    least = -math.inf if settings.min_score is None else settings.min_score
    ranked = sorted((path for path in digests if scores[digests[path]] >= least), key=lambda at: -scores[digests[at]])
    best = itertools.islice(each_file_once(ranked), min(settings.top_k, len(ranked)))
    return [Hit(path, scores[digests[path]]) for path in best]


def _cosines(photos: Iterator[tuple[bytes, Vector]], wanted: Vector) -> Iterator[tuple[bytes, float]]:
    while some := dict(itertools.islice(photos, _VECTORS_AT_ONCE)):
        vectors = np.array(list(some.values()))
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) * np.linalg.norm(wanted)
        cosines = np.einsum("ij,j->i", vectors, wanted) / np.maximum(lengths, 1e-30)
        yield from zip(some, cosines.clip(-1, 1).tolist(), strict=True)
