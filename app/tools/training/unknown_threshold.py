"""Finds how far from the learnt photos a new one may lie before it is none of their classes."""

import math

import numpy as np

from ...models.derived.new_head import Boundary
from .regression import NEVER_HELD_OUT, Floats, Indices, class_sums

NEVER = 2.0
"""No distance is greater than this."""
_KEPT, _LEAST_KEPT = 0.95, 0.9
_RIDGE = 0.25
# A class counts as this many photos at most, so that a rare one is not drowned.
_MOST_WEIGHT = 20
# Another provider or precision moves a distance a little, which must not turn a learnt photo unknown.
_SLACK = 1e-3


def find_boundary(vectors: Floats, truths: Indices, copies: Indices, folds: Indices | None = None) -> Boundary:
    """Measure each photo as if it and its copies had not been learnt, or with `folds`, as if its fold had not."""
    firsts = np.unique(np.stack([truths, copies]), axis=1, return_index=True)[1]
    units, truths = unit(vectors[firsts].astype(np.float64)), truths[firsts]
    boundary = _fit(units, truths)
    if folds is None:
        distances = _left_out_in_turn(units, truths, boundary)[np.bincount(truths)[truths] > 1]
    else:
        held = (folds[firsts] == fold for fold in np.unique(folds[firsts]) if fold != NEVER_HELD_OUT)
        distances = np.concatenate([[], *(_fit(units[~out], truths[~out]).distances(units[out]) for out in held)])
    if not len(distances):
        return boundary
    return boundary._replace(threshold=round(float(np.sort(distances)[_rank(len(distances)) - 1]) + _SLACK, 4))


def expected_share_kept(photos: int) -> float:
    """Return the share of new known photos that a threshold from this many held-out ones lets pass."""
    return _rank(photos) / (photos + 1)


def _rank(photos: int) -> int:
    """Return which held-out distance is the threshold, counted from the least.

    A value between two would reach towards an odd photo, which lies as far out as strangers do.
    """
    return min(photos, max(int(_KEPT * photos), math.ceil(_LEAST_KEPT * (photos + 1))))


def unit(rows: Floats) -> Floats:
    units: Floats = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
    return units


def _fit(units: Floats, truths: Indices) -> Boundary:
    weighted = units * np.sqrt(_weights(truths))[:, None]
    if len(weighted) > weighted.shape[1]:  # The triangle has the same axes, and is far smaller.
        weighted = np.asarray(np.linalg.qr(weighted, mode="r"))
    _, lengths, axes = np.linalg.svd(weighted, full_matrices=False)
    return Boundary(unit(class_sums(units, truths)), axes * (lengths / np.sqrt(lengths**2 + _RIDGE))[:, None], NEVER)


def _left_out_in_turn(units: Floats, truths: Indices, boundary: Boundary) -> Floats:
    likeness = units @ boundary.directions.T
    others = unit(class_sums(units, truths)[truths] - units)
    likeness[np.arange(len(units)), truths] = np.einsum("ij,ij->i", units, others)
    # Sherman and Morrison's formula takes one photo out of the span.
    left = 1 - np.square(units @ boundary.span.T).sum(axis=1)
    left /= np.maximum(1 - _weights(truths) * left / _RIDGE, 1e-9)
    return Boundary.combine(1 - left.clip(0, 1), likeness.max(axis=1))


def _weights(truths: Indices) -> Floats:
    weights: Floats = np.minimum(1.0, _MOST_WEIGHT / np.bincount(truths)[truths])
    return weights
