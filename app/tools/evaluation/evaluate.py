"""Runs labelled photos through a classifier, and scores its answers."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...classifier import Classifier
from ...core.spec import ModelSpec
from ...engine.items import Answer
from ...errors import ConfigError, ImageError
from ...heads.asking import ask_for
from ...heads.top_k import real_values, to_scores
from .dataset import Dataset
from .labelled_clips import clip_of
from .seen_photos import failures_to_json, note_failure
from .statistics import Bin, ClassScore, Share, calibration_error, independent_cases, reliability, score_classes, share
from .tagging import Tagging, area_under_roc, score_tags

UNKNOWN = -1


class Scored(NamedTuple):
    path: str
    truth: int
    """For a photo with several labels, this is the one that was predicted, or else the first."""
    predicted: int
    """It is `UNKNOWN` where a learnt model says that the photo is none of its classes."""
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
    seconds: float | None
    """This is None for the held-out predictions of `learn`, which are not timed."""
    tagging: Tagging | None = None
    """This is set for a tagger, and for photos with several labels."""
    roc_auc: float | None = None
    """This is set for a model of two classes."""
    by_class: dict[int, tuple[list[str], NDArray[Any], NDArray[np.bool]]] = field(default_factory=dict)
    """For the class that `evaluate` was asked to watch, this gives the photos, their scores and which are of it."""
    shoot_cases: int | None = None
    """Where photos come in shoots, this is how many independent cases they are worth."""
    right_but_unknown: int = 0
    """This counts the photos that were called unknown, though their nearest class is the right one."""
    has_intervals: bool = True
    """This is false where the photos may be so like the learnt ones that an interval would mislead."""

    @classmethod
    def without_a_run(
        cls, classifier: Classifier, dataset: Dataset, scored: list[Scored], failed: dict[str, ImageError], **rest: Any
    ) -> Self:
        """Make the evaluation of predictions that were worked out from `classifier`'s embeddings."""
        status = classifier.engine.status()
        return cls(classifier.spec.name, str(status.provider), status.precision, dataset, scored, failed, None, **rest)

    @cached_property
    def top1(self) -> Share:
        return self._share(len(self.scored) - len(self.mistakes))

    @property
    def top1_ignoring_unknown(self) -> float:
        return (len(self.scored) - len(self.mistakes) + self.right_but_unknown) / len(self.scored)

    @cached_property
    def top5(self) -> Share:
        return self._share(sum(photo.in_top5 for photo in self.scored))

    def _share(self, hits: int) -> Share:
        return share(hits, len(self.scored), self.cases)

    @cached_property
    def cases(self) -> int:
        """The intervals rest on this many cases, since the photos of a clip or a shoot are right or wrong together."""
        clips = independent_cases(map(self.case_of, self.scored))
        return min(clips, self.shoot_cases or clips)

    def case_of(self, photo: Scored) -> tuple[str, int]:
        """Return what the frames of one class in one video share. Of several labels, `truth` follows the answer."""
        return clip_of(photo.path), self._first_labels[photo.path]

    @cached_property
    def _first_labels(self) -> dict[str, int]:
        return {example.path: example.truth for example in self.dataset.examples}

    @cached_property
    def mistakes(self) -> list[Scored]:
        """List the wrong answers, the most confident first."""
        wrong = (photo for photo in self.scored if photo.predicted != photo.truth)
        return sorted(wrong, key=lambda photo: -photo.confidence)

    def mistakes_to_json(self) -> list[dict[str, Any]]:
        return [
            {"source": path, "label": self.label(truth), "predicted": self.label(predicted), "score": score}
            for path, truth, predicted, score, _ in self.mistakes
        ]

    @cached_property
    def classes(self) -> list[ClassScore]:
        if self.tagging and any(example.others for example in self.dataset.examples):
            return self.tagging.classes
        truths, predictions = np.array([(photo.truth, photo.predicted) for photo in self.scored]).T
        return score_classes(truths, predictions, len(self.dataset.labels))

    @cached_property
    def bins(self) -> list[Bin]:
        answered = [photo for photo in self.scored if photo.predicted != UNKNOWN]
        confidences = np.array([photo.confidence for photo in answered])
        correct = np.array([photo.predicted == photo.truth for photo in answered])
        return reliability(confidences, correct, self.cases / len(self.scored))

    @cached_property
    def unknown(self) -> int:
        return sum(photo.predicted == UNKNOWN for photo in self.scored)

    @property
    def can_miss_top5(self) -> bool:
        return len(self.dataset.labels) > 5 or bool(self.unknown)

    @property
    def photos_left_out(self) -> int:
        return self.dataset.photos_left_out + len(self.failed)

    def label(self, index: int) -> str:
        return "(unknown)" if index == UNKNOWN else self.dataset.labels[index]

    @cached_property
    def confusion(self) -> Counter[tuple[int, int]]:
        """Count the photos by true and predicted class."""
        return Counter((photo.truth, photo.predicted) for photo in self.scored)

    @property
    def images_per_second(self) -> float | None:
        return self.seconds and len(self.scored) / self.seconds

    def _class_to_json(self, score: ClassScore) -> dict[str, Any]:
        fields = {"index": score.number, "label": self.label(score.number), "images": score.photos}
        fields |= {"predicted": score.predicted, "precision": score.precision, "recall": score.recall}
        if self.tagging:
            fields["average_precision"] = self.tagging.average_precisions.get(score.number)
        return fields

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "model": self.model,
            "provider": self.provider,
            "precision": self.precision,
            "images": len(self.scored),
            "top1": self.top1.value,
            "top1_interval": [self.top1.low, self.top1.high] if self.has_intervals else None,
            "top5": self.top5.value,
            "top5_interval": [self.top5.low, self.top5.high],
            "unknown": self.unknown,
            "top1_ignoring_unknown": self.top1_ignoring_unknown,
            "calibration_error": calibration_error(self.bins),
            **(self.tagging.to_dict() if self.tagging else {}),
            **({} if self.roc_auc is None else {"roc_auc": self.roc_auc}),
            "images_per_second": self.images_per_second,
            "classes": list(map(self._class_to_json, self.classes)),
            "mistakes": self.mistakes_to_json(),
            **left_out(self.dataset, self.failed),
        }


def evaluate(
    classifier: Classifier, dataset: Dataset, report_progress: Callable[[int], object], watched: int | None = None
) -> Evaluation:
    """Classify and score the photos. Every photo's score for the class `watched` is kept, in `by_class`."""
    spec, examples = classifier.spec, dataset.examples
    binary = len(dataset.labels) == 2
    tags = any(each.others for each in examples) or (spec.is_tagger and classifier.engine.status().classes > 1)
    columns = sorted({index for each in examples for index in (each.truth, *each.others)}) if tags else [1]
    columns += [watched] if watched is not None and watched not in columns else []
    needs_scores = tags or binary or watched is not None
    scored: list[Scored] = []
    scores: list[NDArray[Any]] = []
    truths: list[NDArray[np.bool]] = []
    failed: dict[str, ImageError] = {}
    providers: dict[str, None] = {}
    right_but_unknown = 0
    started = time.perf_counter()
    answers = {each.path: (each.truth, *each.others) for each in examples} | dict.fromkeys(dataset.untagged, ())
    heads = ask_for(5, logits=needs_scores)
    if "unknown" in spec.extra_outputs:
        heads["unknown"] = True
    # The heads are named here, since the settings' --min-score would hide answers.
    outcomes = classifier.outcomes(list(answers), heads=heads)
    for (path, right), (_, outcome) in zip(answers.items(), outcomes, strict=True):
        if isinstance(outcome, Answer):
            ranking, confidence = _read(outcome)
            if outcome.values.get("unknown"):
                right_but_unknown += ranking[0] in right
                ranking = [UNKNOWN]
            if right:
                truth = ranking[0] if ranking[0] in right else right[0]
                scored.append(Scored(path, truth, ranking[0], confidence, not set(right).isdisjoint(ranking)))
            if needs_scores:
                scores.append(_all_scores(spec, outcome)[columns])
                truths.append(np.isin(columns, right))
            providers[outcome.provider] = None
        elif outcome.code == "unavailable":
            raise outcome  # The rest would fail too, and the first few classes alone give a false score.
        else:
            note_failure(failed, path, outcome)
        report_progress(len(scored) + len(failed))
    seconds = time.perf_counter() - started
    if not scored:
        raise ConfigError("none of the labelled photos could be classified, so there is nothing to score")
    precision = classifier.engine.status().precision
    every, true = np.array(scores), np.array(truths)
    tagging = roc_auc = None
    if tags:
        found = true.any(axis=0)  # A class may have lost its only photo.
        tagging = score_tags(np.compress(found, columns).tolist(), every[:, found], true[:, found])
    elif binary:
        roc_auc = area_under_roc(every[:, 0], true[:, 0])
    paths = [path for path in answers if path not in failed]
    by_class = {index: (paths, every[:, at], true[:, at]) for at, index in enumerate(columns) if index == watched}
    where = spec.name, "+".join(providers), precision
    return Evaluation(
        *where, dataset, scored, failed, seconds, tagging, roc_auc, by_class, right_but_unknown=right_but_unknown
    )


def left_out(dataset: Dataset, failed: dict[str, ImageError]) -> dict[str, Any]:
    """Return the JSON fields for the photos that no figure counts."""
    return {
        "unmatched": [{"name": each.name, "images": each.photos, "reason": each.reason} for each in dataset.unmatched],
        "failed": failures_to_json(failed),
    }


def _all_scores(spec: ModelSpec, answer: Answer) -> NDArray[Any]:
    [scores] = to_scores(real_values(spec, np.array([answer.values["logits"]])), spec.activation)
    return np.append(1 - scores, scores) if len(scores) == 1 else np.asarray(scores)


def _read(answer: Answer) -> tuple[list[int], float]:
    """Return the best classes, and the score of the first. A model's only output is the chance of class 1."""
    indices, [chance, *others] = answer.values["predictions"]
    if others:
        return indices, chance
    return ([1, 0], chance) if chance > 0.5 else ([0, 1], 1 - chance)
