"""Turns a model's raw output into scores, and finds the top classes."""

import operator
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.spec import Activation, HeadSpec
from ..errors import ImageError
from .head import NOT_FINITE, Outputs, RankedOutputs
from .registry import Cut

# Up to here, taking the maximum again and again is far quicker than sorting.
_FEW_CLASSES = 32

Best = tuple[list[int], list[float]]
"""The best classes are a list of indices and a list of scores, with the highest score first."""


class Ranking(NamedTuple):
    """Each list has one entry for each image."""

    indices: list[list[int]]
    scores: list[list[float]]
    finite: list[bool]


class TopK:
    """This finds the best classes of one output."""

    def __init__(self, spec: HeadSpec) -> None:
        self._spec = spec

    def read(self, outputs: Outputs, options: Sequence[Cut | None]) -> list[Best | ImageError]:
        if type(first := options[0]) is int and options.count(first) == len(options):
            ranking = self.rank(outputs, first)
            if all(ranking.finite):
                return list(zip(ranking.indices, ranking.scores, strict=True))
        cuts = [(cut or 0, None) if cut is None or isinstance(cut, int) else cut for cut in options]
        ranking = self.rank(outputs, max(count for count, _ in cuts))
        return [
            _cut(indices, scores, *cut) if finite else NOT_FINITE
            for cut, indices, scores, finite in zip(cuts, *ranking, strict=True)
        ]

    def rank(self, outputs: Outputs, top_k: int) -> Ranking:
        rows = outputs[name := self._spec.output.name]
        ranked = outputs.ranked.get(name) if isinstance(outputs, RankedOutputs) else None
        if ranked is None or ranked.shape[2] < min(top_k, rows.shape[1]):
            return rank(self._spec.activation, real_values(self._spec, rows), top_k)
        indices, scores = ranked[:, 0, :top_k].tolist(), ranked.view(np.float64)[:, 1, :top_k].tolist()
        return Ranking(indices, scores, (ranked[:, 0, 0] >= 0).tolist())


class YesOrNo(TopK):
    """One value p stands for two classes: p for the second, and 1 - p for the first."""

    def rank(self, outputs: Outputs, top_k: int) -> Ranking:
        rows = real_values(self._spec, outputs[self._spec.output.name])
        with np.errstate(all="ignore"):
            chances = np.where(np.isfinite(rows), to_scores(rows, self._spec.activation), np.nan)
        return rank("none", np.hstack([1 - chances, chances]), top_k)


def real_values(spec: HeadSpec, rows: NDArray[Any]) -> NDArray[Any]:
    """Return the values that the whole numbers of a quantised output stand for."""
    if spec.quantisation is None:
        return rows
    step, zero_point = spec.quantisation
    return (rows.astype(np.float64) - zero_point) * step


def _cut(indices: list[int], scores: list[float], count: int, min_score: float | None) -> Best:
    if min_score is not None:
        count = min(count, bisect_right(scores, -min_score, key=operator.neg))
    return indices[:count], scores[:count]


def rank(activation: Activation, outputs: NDArray[Any], top_k: int) -> Ranking:
    with np.errstate(all="ignore"):
        indices, scores = top_classes(to_scores(outputs, activation), top_k)
        return Ranking(indices.tolist(), scores.tolist(), np.asarray(np.isfinite(outputs).all(axis=1)).tolist())


def to_scores(outputs: NDArray[Any], activation: Activation) -> NDArray[Any]:
    """Return the scores for `outputs`, which hold one row for each image."""
    scores: NDArray[np.float64] = outputs.astype(np.float64)
    if activation == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    elif activation == "softmax":
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(scores, out=scores)
        scores /= scores.sum(axis=1, keepdims=True)
    return scores


def top_classes(scores: NDArray[Any], top_k: int) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """Return each row's best classes and their scores, highest first. A tie goes to the lower index."""
    if top_k >= scores.shape[1]:
        indices = np.argsort(-scores, axis=1, kind="stable")
    elif top_k > _FEW_CLASSES:
        # Sorting every class would hold up a GPU. `argpartition` alone would cut through a tie at random.
        beaten = scores < np.partition(scores, -top_k, axis=1)[:, -top_k, None]
        kept = np.argsort(beaten, axis=1, kind="stable")[:, : scores.shape[1] - beaten.sum(axis=1).min()]
        order = np.argsort(-np.take_along_axis(scores, kept, axis=1), axis=1, kind="stable")
        indices = np.take_along_axis(kept, order[:, :top_k], axis=1)
    else:
        rows, left = np.arange(len(scores)), scores.copy()
        indices = np.empty((len(scores), top_k), np.intp)
        for rank in range(top_k):
            indices[:, rank] = best = left.argmax(axis=1)
            left[rows, best] = -np.inf
    return indices, np.take_along_axis(scores, indices, axis=1)
