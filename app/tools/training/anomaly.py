"""Learns what normal photos look like, as a bank of their patches and a threshold for the distance to it."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...classifier import Classifier
from ...core.spec import ANOMALY_LABEL
from ...core.user_text import count_of
from ...errors import ConfigError, ImageError
from ...models.derived.patch_bank import PatchBank, anomaly_chances
from ..evaluation.dataset import Dataset, Example
from ..evaluation.evaluate import Evaluation, Scored, left_out
from ..evaluation.labelled_clips import count_clips, with_clips_joined
from ..evaluation.seen_photos import note_failure
from ..evaluation.statistics import share
from ..evaluation.tagging import area_under_roc
from .copies import group_copies
from .embeddings import Embedded
from .indexing import hash_of, seen_by
from .provenance import find_shoots
from .regression import Floats, Indices, playing_down
from .training_set import TrainingSet
from .unknown_threshold import unit

logger = logging.getLogger(__name__)

FALSE_ALARMS = 0.05
MOST_PHOTOS = 500
_FEWEST_PHOTOS = 3
BANK_PATCHES = 4096
# Few photos get more folds, so that a fold's bank is nearly the whole one.
_FOLDS_FOR_FEW, _FOLDS_FOR_MANY, _FEW = 10, 5, 100
_SKETCH_WIDTH = 128
_SAMPLES = 4096
_CANDIDATES, _PICKS = 512, 64
# Another provider or precision moves a distance a little.
_SLACK = 1e-3


@dataclass(frozen=True)
class NormalModel:
    bank: PatchBank
    photos: int
    fresh: int
    held_out: dict[str, float]
    """This gives each different normal photo's distance from a bank that was made without it."""
    shoots_shown_by: str | None
    evaluation: Evaluation
    """This scores the other classes, and the test split's normal photos or else the held-out ones."""
    alarms: dict[str, tuple[int, int, int]]
    """For each class that was not learnt, this counts the alarms, the photos, and the independent cases among them."""

    @property
    def expected_false_alarms(self) -> float:
        return max(FALSE_ALARMS, 1 / (len(self.held_out) + 1))

    @property
    def unusual(self) -> list[str]:
        """List the normal photos that would raise an alarm had they not been learnt, the oddest first."""
        far = [path for path, distance in self.held_out.items() if distance > self.bank.threshold]
        return sorted(far, key=lambda path: -self.held_out[path])

    def to_dict(self) -> dict[str, Any]:
        evaluation = self.evaluation
        return {
            "version": 1,
            "base": evaluation.model,
            "labels": evaluation.dataset.labels,
            "images": self.photos,
            "embedded": self.fresh,
            "held_out": len(self.held_out),
            "top1": evaluation.top1.value,
            "bank_patches": len(self.bank.patches),
            "threshold": self.bank.threshold,
            "expected_false_alarms": self.expected_false_alarms,
            "roc_auc": evaluation.roc_auc,
            "alarms": [
                {"label": name, "images": total, "share": raised / total, "interval": share(raised, total, cases)[1:]}
                for name, (raised, total, cases) in self.alarms.items()
            ],
            "unusual": self.unusual,
            "mistakes": evaluation.mistakes_to_json(),
            **left_out(evaluation.dataset, evaluation.failed),
        }


def photos_for_the_bank(photos: TrainingSet) -> list[str]:
    paths = [path for path, label in photos.learning.items() if label == photos.normal]
    if len(paths) > MOST_PHOTOS:
        logger.info("learning from %d of the %s, evenly spread", MOST_PHOTOS, count_of(len(paths), "normal photo"))
        return [paths[number * len(paths) // MOST_PHOTOS] for number in range(MOST_PHOTOS)]
    return paths


def photos_to_try(photos: TrainingSet) -> dict[str, str]:
    return {path: label for path, label in photos.learning.items() if label != photos.normal} | photos.testing


def learn_normal(
    classifier: Classifier, photos: TrainingSet, embedded: Embedded, width: int, report: Callable[[int], object]
) -> NormalModel:
    """`classifier` gives a photo's patches, each of `width` values, as its embedding."""
    assert photos.normal
    copies = group_copies(embedded.thumbnails, embedded.files)
    rows = np.unique(copies, return_index=True)[1]
    if len(rows) < _FEWEST_PHOTOS:
        raise ConfigError(
            f"learning from normal photos needs at least {_FEWEST_PHOTOS} different ones, and {photos.normal!r} has "
            f"{len(rows)}; forty are a good start"
        )
    path_of = {row: path for path, row in reversed(embedded.rows.items())}
    paths = [path_of[row] for row in rows.tolist()]
    if not (groups := with_clips_joined(np.arange(len(rows)), paths)).any():
        raise ConfigError("a threshold cannot be set from one clip, whose frames are all alike; add other normal clips")
    subfolders, times = [photos.subfolders.get(path, "") for path in paths], [embedded.files[row].taken for row in rows]
    shoots = find_shoots(np.zeros_like(groups), groups, subfolders, times)
    patches = embedded.vectors[rows].reshape(len(rows), -1, width)
    bank, distances = fit_bank(photos.normal, patches, shoots.numbers if shoots else groups)
    held_out = dict(zip(paths, distances.tolist(), strict=True))

    failed, tried, found = dict(embedded.failed), photos_to_try(photos), dict[str, float]()
    learnt_pixels = {file.pixels for file in embedded.files}
    for done, (path, sight) in enumerate(zip(tried, seen_by(classifier, tried), strict=True), 1):
        if isinstance(sight, ImageError):
            note_failure(failed, path, sight)
        elif tried[path] == photos.normal and hash_of(sight.picture) in learnt_pixels:
            logger.info("not testing on %s, which is a copy of a learnt photo", path)
        else:
            found[path] = _worst_distance(np.reshape(np.asarray(sight.vector), (-1, width)), bank)
        report(done)
    totals = Counter(tried[path] for path in found)
    raised = Counter(tried[path] for path, distance in found.items() if distance > bank.threshold)

    is_tested = photos.normal in totals
    measured = found if is_tested else held_out | found
    truths = np.array([tried.get(path, photos.normal) != photos.normal for path in measured])
    chances = anomaly_chances(np.array(list(measured.values())), bank.threshold)
    scored = [
        Scored(path, int(truth), int(chance > 0.5), max(chance, 1 - chance), True)
        for path, truth, chance in zip(measured, truths, chances.tolist(), strict=True)
    ]
    examples = [Example(photo.path, photo.truth) for photo in scored]
    dataset = Dataset(examples, [photos.normal, ANOMALY_LABEL], photos.unmatched, photos.left_out)
    evaluation = Evaluation.without_a_run(
        classifier, dataset, scored, failed, roc_auc=area_under_roc(chances, truths), has_intervals=is_tested
    )
    alarms = {
        name: (raised[name], total, count_clips(path for path in found if tried[path] == name))
        for name, total in sorted(totals.items())
    }
    shown_by = shoots.shown_by if shoots else None
    return NormalModel(bank, len(embedded.rows), embedded.fresh, held_out, shown_by, evaluation, alarms)


def fit_bank(normal: str, patches: Floats, groups: Indices) -> tuple[PatchBank, Floats]:
    """Return the bank of these photos' patches, and each photo's distance from a bank made without its group."""
    width = patches.shape[2]
    sketches = patches
    if width > _SKETCH_WIDTH:  # A random projection keeps distances well enough to choose by.
        sketches = patches @ np.random.default_rng(0).standard_normal((width, _SKETCH_WIDTH), np.float32)

    def bank_of(photos: Indices) -> PatchBank:
        places, cells = np.divmod(_spread_out(sketches[photos].reshape(-1, sketches.shape[2])), patches.shape[1])
        kept = patches[photos[places], cells]
        # How a patch differs from the most alike in another good photo shows which differences are harmless.
        owners, spots = np.random.default_rng(0).integers((len(photos), patches.shape[1]), size=(_SAMPLES, 2)).T
        sample = patches[photos[owners], spots]
        nearest = np.where(owners[:, None] == places, -1, sample @ kept.T).argmax(axis=1)
        whitening = playing_down(sample - kept[nearest], width)
        return PatchBank(normal, whitening, unit(kept @ whitening), 0)

    folds = groups % (_FOLDS_FOR_FEW if len(patches) <= _FEW else _FOLDS_FOR_MANY)
    distances = np.zeros(len(patches))
    for fold in np.unique(folds):
        others = bank_of(np.flatnonzero(folds != fold))
        distances[folds == fold] = [_worst_distance(photo, others) for photo in patches[folds == fold]]
    threshold = float(np.quantile(distances, 1 - FALSE_ALARMS, method="median_unbiased")) + _SLACK
    return bank_of(np.arange(len(patches)))._replace(threshold=threshold), distances


def _worst_distance(patches: Floats, bank: PatchBank) -> float:
    return float(1 - (unit(patches @ bank.whitening) @ bank.patches.T).max(axis=1).min())


def _spread_out(points: Floats) -> Indices:
    """Choose rows that leave no other far away, by taking again and again the furthest from those chosen.

    A round chooses several among the furthest, so that all rows are measured in one matrix product.
    """
    if len(points) <= BANK_PATCHES:
        return np.arange(len(points))
    halves = np.einsum("ij,ij->i", points, points) / 2
    gaps, chosen = np.full(len(points), np.inf, np.float32), list[int]()
    candidates = np.linspace(0, len(points) - 1, _CANDIDATES).astype(np.intp)
    while len(chosen) < BANK_PATCHES:
        between = halves[candidates, None] + halves[candidates] - points[candidates] @ points[candidates].T
        left = gaps[candidates]
        for _ in range(_PICKS):
            furthest = int(left.argmax())
            chosen.append(int(candidates[furthest]))
            np.minimum(left, between[furthest], out=left)
        new = chosen[-_PICKS:]
        np.minimum(gaps, halves - (points[new] @ points.T - halves[new, None]).max(axis=0), out=gaps)
        candidates = np.argpartition(gaps, -_CANDIDATES)[-_CANDIDATES:]
    return np.array(chosen)
