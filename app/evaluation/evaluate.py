"""Running labelled photos through a classifier, and scoring its answers."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..classifier import Classifier
from ..engine.items import Answer
from ..errors import ConfigError, ImageError
from .dataset import Dataset
from .photos import failures_to_json, note_failure
from .statistics import Bin, ClassScore, Share, calibration_error, reliability, score_classes, share


class Scored(NamedTuple):
    path: str
    truth: int
    predicted: int
    confidence: float
    in_top5: bool


@dataclass(frozen=True)
class Evaluation:
    model: str
    provider: str
    precision: str
    dataset: Dataset
    scored: list[Scored]
    failed: dict[str, ImageError]
    seconds: float

    @cached_property
    def top1(self) -> Share:
        return share(sum(photo.predicted == photo.truth for photo in self.scored), len(self.scored))

    @cached_property
    def top5(self) -> Share:
        return share(sum(photo.in_top5 for photo in self.scored), len(self.scored))

    @cached_property
    def classes(self) -> list[ClassScore]:
        truths, predictions = np.array([(photo.truth, photo.predicted) for photo in self.scored]).T
        return score_classes(truths, predictions, len(self.dataset.labels))

    @cached_property
    def bins(self) -> list[Bin]:
        confidences = np.array([photo.confidence for photo in self.scored])
        return reliability(confidences, np.array([photo.predicted == photo.truth for photo in self.scored]))

    @cached_property
    def confusion(self) -> Counter[tuple[int, int]]:
        """Photos by true and predicted class."""
        return Counter((photo.truth, photo.predicted) for photo in self.scored)

    @property
    def images_per_second(self) -> float:
        return len(self.scored) / self.seconds

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "model": self.model,
            "provider": self.provider,
            "precision": self.precision,
            "images": len(self.scored),
            "top1": self.top1.value,
            "top1_interval": [self.top1.low, self.top1.high],
            "top5": self.top5.value,
            "top5_interval": [self.top5.low, self.top5.high],
            "calibration_error": calibration_error(self.bins),
            "images_per_second": self.images_per_second,
            "classes": [
                {
                    "index": score.number,
                    "label": self.dataset.labels[score.number],
                    "images": score.photos,
                    "predicted": score.predicted,
                    "precision": score.precision,
                    "recall": score.recall,
                }
                for score in self.classes
            ],
            **left_out(self.dataset, self.failed),
        }


def evaluate(classifier: Classifier, dataset: Dataset, report_progress: Callable[[int], object]) -> Evaluation:
    scored: list[Scored] = []
    failed: dict[str, ImageError] = {}
    providers: dict[str, None] = {}
    started = time.perf_counter()
    outcomes = classifier.outcomes([example.path for example in dataset.examples], top_k=5, logits=False)
    for (path, truth), (_, outcome) in zip(dataset.examples, outcomes, strict=True):
        if isinstance(outcome, Answer):
            ranking, confidence = _read(outcome)
            scored.append(Scored(path, truth, ranking[0], confidence, truth in ranking))
            providers[outcome.provider] = None
        elif outcome.code == "unavailable":
            raise outcome  # the rest would fail too, and the first few classes alone give a false score
        else:
            note_failure(failed, path, outcome)
        report_progress(len(scored) + len(failed))
    seconds = time.perf_counter() - started
    if not scored:
        raise ConfigError("none of the labelled photos could be classified, so there is nothing to score")
    precision = classifier.engine.status().precision
    return Evaluation(classifier.spec.name, "+".join(providers), precision, dataset, scored, failed, seconds)


def left_out(dataset: Dataset, failed: dict[str, ImageError]) -> dict[str, Any]:
    """The JSON fields for the photos that no figure counts."""
    return {
        "unmatched": [{"name": name, "images": photos, "reason": reason} for name, photos, reason in dataset.unmatched],
        "failed": failures_to_json(failed),
    }


def _read(answer: Answer) -> tuple[list[int], float]:
    """The best classes, and the score of the first. A model's only output is the chance of class 1."""
    indices, [chance, *others] = answer.values["predictions"]
    if others:
        return indices, chance
    return ([1, 0], chance) if chance > 0.5 else ([0, 1], 1 - chance)
