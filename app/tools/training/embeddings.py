"""Gives the embeddings of labelled photos, from the store where it has them."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...classifier import Classifier
from ...config.settings import Settings
from ...errors import ConfigError, ImageError
from ..evaluation.seen_photos import note_failure
from .indexing import index, seen_by
from .photo_store import PhotoStore, thumbnails_of, with_store
from .provenance import Provenance


class Embedded(NamedTuple):
    """The arrays have a row for each different file."""

    rows: dict[str, int]
    """This gives each readable photo's row. Identical files share one."""
    vectors: NDArray[np.float32]
    thumbnails: NDArray[np.uint8]
    """These small versions of the pictures serve to find copies."""
    files: list[Provenance]
    fresh: int
    """This counts the files that were not in the cache."""
    failed: dict[str, ImageError]


def embed(
    classifier: Classifier, settings: Settings, paths: Collection[str], report_progress: Callable[[int], object]
) -> Embedded:
    def embedded_in(store: PhotoStore) -> Embedded:
        indexed = index(store, paths, lambda new, _: seen_by(classifier, new), settings.limits, report_progress)
        failed: dict[str, ImageError] = {}
        for path, error in indexed.failed.items():
            note_failure(failed, path, error)
        row_of = {digest: row for row, digest in enumerate(dict.fromkeys(indexed.digests.values()))}
        if not row_of:
            raise ConfigError("none of the labelled photos could be read, so there is nothing to learn from")
        looks, vectors = store.looks(row_of), dict(store.vectors(row_of))
        return Embedded(
            {path: row_of[digest] for path, digest in indexed.digests.items()},
            np.stack([vectors[digest] for digest in row_of]),
            thumbnails_of([looks[digest] for digest in row_of]),
            [looks[digest].provenance for digest in row_of],
            indexed.fresh,
            failed,
        )

    return with_store(settings, classifier.spec, embedded_in)
