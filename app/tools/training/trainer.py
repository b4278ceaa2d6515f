"""Learns a head from labelled photos, and judges both by its held-out predictions."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import softmax
from threadpoolctl import threadpool_limits

from ...classifier import Classifier
from ...core.host import available_cpus
from ...errors import ConfigError
from ...models.derived.new_head import LinearHead
from ..evaluation.dataset import Dataset, Example
from ..evaluation.evaluate import Evaluation, Scored, left_out
from ..evaluation.labelled_clips import clip_of, count_clips, with_clips_joined
from ..evaluation.statistics import independent_cases
from .copies import group_copies
from .embeddings import Embedded
from .provenance import find_shoots
from .regression import NEVER_HELD_OUT, Floats, assign_folds, fit_head
from .training_set import TrainingSet
from .unknown_threshold import expected_share_kept, find_boundary, unit

logger = logging.getLogger(__name__)

# A photo looks mislabelled if a head that has not seen it is this sure of another class.
_SURE = 0.8
_VALUES_FOR_THREADS = 2_000_000


@dataclass(frozen=True)
class Learnt:
    head: LinearHead
    strength: float
    known_kept: float
    """This share of the known classes' photos is not called unknown, as measured on a test split or as expected."""
    held_out: Evaluation
    """This scores one photo for each group of copies, and none of the `untested` classes."""
    estimate: Literal["test_split", "shoots", "upper"]
    method: str
    """These words say which photos `held_out` scores."""
    untested: list[str]
    mislabelled: list[Scored]
    copies: int
    conflicts: list[list[Example]]
    """Each entry holds the copies of one photo that stands under several classes."""
    fresh: int

    def to_dict(self) -> dict[str, Any]:
        evaluation, labels = self.held_out, self.head.labels
        measured = evaluation.to_dict() if evaluation.scored else {}
        return {
            "version": 1,
            "base": evaluation.model,
            "labels": labels,
            "images": len(evaluation.dataset.examples),
            "embedded": self.fresh,
            "held_out": len(evaluation.scored),
            "estimate": self.estimate,
            **{key: measured.get(key) for key in ("top1", "top1_interval", "calibration_error", "classes")},
            "mistakes": evaluation.mistakes_to_json(),
            "untested": self.untested,
            "regularisation": 1 / self.strength,
            "unknown_above": self.head.boundary.threshold,
            "mislabelled": [
                {"source": path, "label": labels[truth], "predicted": labels[predicted], "score": score}
                for path, truth, predicted, score, *_ in self.mislabelled
            ],
            "copies": self.copies,
            "conflicts": [
                [{"source": copy.path, "label": labels[copy.truth]} for copy in copies] for copies in self.conflicts
            ],
            **left_out(evaluation.dataset, evaluation.failed),
        }


def learn(classifier: Classifier, photos: TrainingSet, embedded: Embedded, layers: int) -> Learnt:
    labels = _readable_classes(photos, embedded)
    index_of = {label: index for index, label in enumerate(labels)}
    learning, testing = (
        [Example(path, index_of[name]) for path, name in part.items() if path in embedded.rows and name in index_of]
        for part in (photos.learning, photos.testing)
    )
    # An identical file counts once in its class.
    distinct: dict[tuple[int, int], Example] = {}
    for example in learning:
        distinct.setdefault((embedded.rows[example.path], example.truth), example)
    rows, truths = np.array(list(distinct), np.intp).T
    examples, vectors = list(distinct.values()), embedded.vectors[rows]

    # BLAS threads spin while they wait, which on small matrices costs more than they give.
    with threadpool_limits(available_cpus() if vectors.size > _VALUES_FOR_THREADS else 1):
        group_of_row = group_copies(embedded.thumbnails, embedded.files)
        # Identical frames share a row, so all of a clip's frames are joined before one is chosen for each row.
        paths = [example.path for example in learning]
        joined = with_clips_joined(group_of_row[[embedded.rows[path] for path in paths]], paths)
        joined_group = dict(zip(paths, joined.tolist(), strict=True))
        groups = np.unique([joined_group[example.path] for example in examples], return_inverse=True)[1]
        subfolders = [photos.subfolders.get(example.path, "") for example in examples]
        shoots = find_shoots(truths, groups, subfolders, [embedded.files[row].taken for row in rows])
        folds = assign_folds(truths, shoots.numbers if shoots else groups)
        head = fit_head(vectors, truths, folds, layers)
        boundary = find_boundary(vectors, truths, groups, folds if shoots else None)

    group_of = {example.path: int(group_of_row[embedded.rows[example.path]]) for example in learning + testing}
    places = np.flatnonzero(folds != NEVER_HELD_OUT)
    scored = _score([examples[place] for place in places], head.held_out, group_of)
    suspects, kept, shoot_cases = scored, expected_share_kept(len(scored)), None
    learnt_groups = {group_of[example.path] for example in learning}
    estimate: Literal["test_split", "shoots", "upper"] = "upper"
    method = "held out in turn"
    repeated = {clip_of(example.path) for example in testing if group_of[example.path] in learnt_groups}
    if unseen := [example for example in testing if clip_of(example.path) not in repeated]:
        tested = embedded.vectors[[embedded.rows[example.path] for example in unseen]]
        scored = _score(unseen, softmax(tested @ head.matrix.T + head.bias, axis=1), group_of)
        suspects, kept = suspects + scored, float(np.mean(boundary.distances(unit(tested)) <= boundary.threshold))
        estimate, method = "test_split", f"of the {photos.test_split} split"
        method += f", without {len(testing) - len(unseen):,} that repeat a learnt one" * (len(unseen) < len(testing))
    elif shoots and scored:
        # The photos of one class in one shoot tend to be right or wrong together.
        shoot_cases = independent_cases(zip(shoots.numbers[places], truths[places], strict=True))
        estimate = "shoots"
        method = f"from {len(set(shoots.numbers[places])):,} shoots that {shoots.shown_by} show, each held out whole"
    if estimate == "upper" and count_clips(photo.path for photo in scored) < len(scored):
        method += ", with each clip held out whole"

    copies: defaultdict[int, list[Example]] = defaultdict(list)
    for example in learning + testing:
        copies[group_of[example.path]].append(example)
    dataset = Dataset(learning + testing, labels, photos.unmatched, photos.left_out)
    sure = (photo for photo in suspects if photo.predicted != photo.truth and photo.confidence >= _SURE)
    tested_classes = {photo.truth for photo in scored}
    return Learnt(
        LinearHead(tuple(labels), head.matrix, head.bias, boundary),
        head.strength,
        kept,
        Evaluation.without_a_run(
            classifier, dataset, scored, embedded.failed, shoot_cases=shoot_cases, has_intervals=estimate != "upper"
        ),
        estimate,
        method,
        untested=[label for index, label in enumerate(labels) if index not in tested_classes],
        mislabelled=sorted(sure, key=lambda photo: -photo.confidence),
        copies=len(dataset.examples) - len(copies),
        conflicts=[group for group in copies.values() if len({copy.truth for copy in group}) > 1],
        fresh=embedded.fresh,
    )


def _score(examples: list[Example], chances: Floats, group_of: dict[str, int]) -> list[Scored]:
    """Score the first of each photo's copies in a class."""
    scored: dict[tuple[int, int], Scored] = {}
    for (path, truth, _), row in zip(examples, chances, strict=True):
        best, in_top5 = int(row.argmax()), bool((row > row[truth]).sum() < 5)
        scored.setdefault((group_of[path], truth), Scored(path, truth, best, float(row[best]), in_top5))
    return list(scored.values())


def _readable_classes(photos: TrainingSet, embedded: Embedded) -> list[str]:
    labels = sorted({label for path, label in photos.learning.items() if path in embedded.rows})
    for lost in sorted(set(photos.learning.values()).difference(labels)):
        logger.warning("left out the class %r, none of whose photos can be read", lost)
    if len(labels) < 2:
        found = f"only {labels[0]!r}" if labels else "none"
        raise ConfigError(f"learning classes needs at least two classes with a readable photo, and there is {found}")
    return labels
