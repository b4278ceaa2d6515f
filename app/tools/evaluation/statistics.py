"""Computes accuracy, its uncertainty, and calibration."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CALIBRATION_BINS = 15
SIGN_FLIPS = 4000
Z_95 = NormalDist().inv_cdf(0.975)


class Share(NamedTuple):
    """Holds a fraction of the photos, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"


class ClassScore(NamedTuple):
    number: int
    photos: int
    predicted: int
    correct: int

    @property
    def precision(self) -> float | None:
        return self.correct / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.correct / self.photos if self.photos else None

    def weakness(self) -> tuple[float, int]:
        """Return a key that sorts the lowest recall first, then the most photos, and empty classes last."""
        return math.inf if self.recall is None else self.recall, -self.photos


class Bin(NamedTuple):
    """A bin holds the photos whose top score lies above `low` and up to `high`."""

    low: float
    high: float
    photos: int
    confidence: float
    accuracy: Share


def share(hits: int, total: int, cases: int | None = None) -> Share:
    """Return the share with Wilson's interval, which stays honest for few photos and near 0% or 100%.

    Where the photos are not independent, the interval rests on the number of `cases` that are.
    """
    value, cases = hits / total, cases or total
    centre = (value * cases + Z_95**2 / 2) / (cases + Z_95**2)
    margin = Z_95 * math.sqrt(value * (1 - value) * cases + Z_95**2 / 4) / (cases + Z_95**2)
    return Share(value, centre - margin if hits else 0.0, centre + margin if hits < total else 1.0)


def independent_cases(groups: Iterable[Hashable]) -> int:
    """Take each photo's group, whose photos are right or wrong together, and return what they are worth as cases.

    This is Kish's effective sample size. Equal groups count one each, but a large one sways a share of the photos
    so far that small ones add little.
    """
    sizes = Counter(groups).values()
    return round(sum(sizes) ** 2 / sum(size**2 for size in sizes)) if sizes else 0


def describe_share(hits: int, total: int, cases: int | None = None) -> str:
    return f"{hits:,} of {total:,}, {share(hits, total, cases)}"


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def score_classes(truths: NDArray[np.integer], predictions: NDArray[np.integer], classes: int) -> list[ClassScore]:
    """Score each class that has photos or was predicted. A negative prediction is of no class."""
    photos, predicted, correct = (
        np.bincount(values, minlength=classes).tolist()
        for values in (truths, predictions[predictions >= 0], truths[truths == predictions])
    )
    return [ClassScore(i, photos[i], predicted[i], correct[i]) for i in range(classes) if photos[i] or predicted[i]]


def reliability(confidences: NDArray[np.floating], correct: NDArray[np.bool], photo_worth: float = 1) -> list[Bin]:
    """Return the occupied bins, of equal width. There are none if the scores are not probabilities.

    In the intervals, each photo counts as `photo_worth` of an independent case.
    """
    if not len(confidences) or confidences.min() < 0 or confidences.max() > 1.001:
        return []
    numbers = np.clip(np.ceil(confidences * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)
    bins = []
    for number in np.unique(numbers).tolist():
        inside = numbers == number
        photos = int(inside.sum())
        edges = number / CALIBRATION_BINS, (number + 1) / CALIBRATION_BINS
        accuracy = share(int(correct[inside].sum()), photos, math.ceil(photos * photo_worth))
        bins.append(Bin(*edges, photos, float(confidences[inside].mean()), accuracy))
    return bins


def calibration_error(bins: list[Bin]) -> float | None:
    """Return the mean gap between confidence and accuracy, weighted by photos."""
    if not bins:
        return None
    gaps = [abs(bin.confidence - bin.accuracy.value) for bin in bins]
    return float(np.average(gaps, weights=[bin.photos for bin in bins]))


def sign_test(wins: int, losses: int) -> float:
    """Return how often luck alone would split the changed answers this unevenly, which is McNemar's exact test."""
    changed = wins + losses
    ways = tail = 1
    for count in range(min(wins, losses)):
        ways = ways * (changed - count) // (count + 1)
        tail += ways
    return min(1.0, 2 * tail / (1 << changed))


def paired_p_value(differences: NDArray[np.floating]) -> float:
    """Return how often luck alone would give paired `differences` a sum this far above zero.

    It flips their signs at random. A t-test would assume a bell curve, but a few photos carry most of a log loss.
    """
    signs = np.random.default_rng(0).choice((-1.0, 1.0), (SIGN_FLIPS, len(differences)))
    return (int((signs @ differences >= differences.sum() - 1e-9).sum()) + 1) / (SIGN_FLIPS + 1)
