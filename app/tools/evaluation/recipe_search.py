"""Finds a bare model's recipe by a race on labelled photos, in which clear losers drop out early."""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...classifier import Classifier
from ...config.settings import Settings
from ...core.inputs import bind_inputs
from ...core.recipe import Recipe
from ...core.spec import Activation
from ...engine.items import Answer
from ...errors import ConfigError, ImageError
from ...heads.top_k import to_scores, top_classes
from ...preprocess import Pixels
from .candidates import CROPS, Candidate, colour_candidates
from .dataset import Dataset, Example
from .seen_photos import outputs_for, readable_pictures
from .statistics import paired_p_value, share

ROUND = 8
# A candidate is tested after every round, so dropping one takes stronger evidence than the final verdict does.
DROP_P_VALUE = 0.005
DROP_DEFICIT = 8.0
"""A candidate must trail by this much total loss, since an overconfident leader can lose that on one hard photo."""
CLOSE_P_VALUE = 0.05
LOWEST_PROBABILITY = 1e-7
"""This floor keeps one photo's loss finite."""


class Standing(NamedTuple):
    candidate: Candidate
    photos: int
    log_loss: float
    top1: float
    top5: float
    too_close: bool
    """This is true if the photos cannot tell the candidate from the best."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": str(self.candidate),
            "images": self.photos,
            "log_loss": self.log_loss,
            "top1": self.top1,
            "top5": self.top5,
            "too_close": self.too_close,
        }


@dataclass(frozen=True)
class Finding:
    recipe: Recipe
    activation: Activation
    ranking: list[Standing]
    """These candidates ran on every photo. The best comes first."""
    dropped: list[Standing]
    failed: dict[str, ImageError]

    def to_dict(self) -> dict[str, Any]:
        best = self.ranking[0]
        return {
            "images": best.photos,
            "top1": best.top1,
            "top5": best.top5,
            "recipe": self.recipe.to_table(),
            "ranking": [standing.to_dict() for standing in self.ranking],
            "dropped": [standing.to_dict() for standing in self.dropped],
        }


class RecipeSearch:
    def __init__(self, classifier: Classifier, settings: Settings, dataset: Dataset, photos: int) -> None:
        """`classifier` must have been opened with `varies_recipe`."""
        spec = classifier.spec
        self._classifier, self._spec, self._settings = classifier, spec, settings
        self._inputs = bind_inputs(spec, settings.models[0].inputs)
        self._classes = len(dataset.labels)
        self._activation = spec.activation
        self._failed: dict[str, ImageError] = {}
        # These hold each candidate's loss, and the true class's rank, for the photos that it has run on.
        self._losses: defaultdict[Candidate, list[float]] = defaultdict(list)
        self._ranks: defaultdict[Candidate, list[int]] = defaultdict(list)
        self.sample = self._draw(dataset.examples, photos)

    def run(self, report_progress: Callable[[int], object]) -> Finding:
        """Try colours first, as they matter most, and then crops. Progress counts to three times the sample's size."""
        colours = colour_candidates(self._spec.recipe, self._spec.image_input.dtype)
        best, *others = self._race([Candidate(each, CROPS[0]) for each in colours], report_progress)
        crops = [best._replace(crop=crop) for crop in CROPS]
        crop = self._race(crops, lambda done: report_progress(len(self.sample) + done))[0].crop
        # Colours that were nearly as good may be better under the winning crop.
        rivals = [other._replace(crop=crop) for other in others if self._p_value(other, best) > CLOSE_P_VALUE]
        self._race([best._replace(crop=crop), *rivals], lambda done: report_progress(2 * len(self.sample) + done))

        everyone = sorted(self._losses, key=lambda each: (-len(self._losses[each]), np.mean(self._losses[each])))
        standings = [self._standing(candidate, everyone[0]) for candidate in everyone]
        ranking = [standing for standing in standings if standing.photos == len(self.sample)]
        self._check_better_than_guessing(ranking[0])
        recipe = everyone[0].recipe(self._spec.recipe)
        return Finding(recipe, self._activation, ranking, standings[len(ranking) :], self._failed)

    def _draw(self, examples: Sequence[Example], photos: int) -> list[Example]:
        """Draw photos that can be read, from each class in turn, so that even the first round is a fair sample."""
        shuffled = random.Random(0).sample(examples, len(examples))
        seen: Counter[int] = Counter()
        turns = {}
        for example in shuffled:
            seen[example.truth] += 1
            turns[example] = seen[example.truth]
        by_path = {example.path: example for example in sorted(shuffled, key=turns.__getitem__)}
        readable = readable_pictures(self._classifier, by_path, self._failed)
        sample = [by_path[path] for path, _ in itertools.islice(readable, photos)]
        if not sample:
            raise ConfigError("none of the labelled photos could be read, so there is nothing to try recipes on")
        return sample

    def _pictures(self, examples: list[Example], recipe: Recipe) -> list[Pixels]:
        outcomes = self._classifier.outcomes(
            [each.path for each in examples], heads={}, keep_picture=True, recipe=recipe
        )
        pictures = []
        for _, outcome in outcomes:
            if not isinstance(outcome, Answer):
                raise outcome
            pictures.append(outcome.picture)
        return pictures

    def _race(self, field: list[Candidate], report_progress: Callable[[int], object]) -> list[Candidate]:
        """Return the candidates that last, best first. One that is out catches up if the leader falters."""
        running, size = field, len(self.sample)
        for done in (*range(ROUND, size, ROUND), size, size):
            for start in range(0, done, ROUND):
                behind = [candidate for candidate in running if len(self._losses[candidate]) == start]
                self._try(behind, self.sample[start : start + ROUND])
            ranked = sorted(running, key=lambda candidate: sum(self._losses[candidate][:done]))
            running = [candidate for candidate in field if not self._is_out(candidate, ranked[0])]
            report_progress(done)
        return ranked

    def _is_out(self, candidate: Candidate, leader: Candidate) -> bool:
        losses, leading = self._losses[candidate], self._losses[leader]
        shared = min(len(losses), len(leading))
        return bool(
            sum(losses[:shared]) - sum(leading[:shared]) > DROP_DEFICIT
            and np.mean(losses) > np.mean(leading)
            and self._p_value(candidate, leader, shared) <= DROP_P_VALUE
        )

    def _try(self, candidates: list[Candidate], examples: list[Example]) -> None:
        truths = np.array([example.truth for example in examples])
        pictures = {}
        for candidate in candidates:
            recipe = candidate.recipe(self._spec.recipe)
            if candidate.crop not in pictures:
                pictures[candidate.crop] = self._pictures(examples, recipe)
            outputs, _ = outputs_for(self._classifier, pictures[candidate.crop], recipe, self._inputs)
            # The wrong scale can overflow a model. That counts against the candidate, as the worst of answers.
            finite = np.isfinite(outputs).all(axis=1)
            probabilities = np.zeros((len(examples), self._classes))
            if finite.any():
                probabilities[finite] = self._probabilities(outputs[finite])
            chances = probabilities[np.arange(len(examples)), truths]
            ranks = (top_classes(probabilities, self._classes)[0] == truths[:, None]).argmax(axis=1)
            self._losses[candidate] += (-np.log(np.maximum(chances, LOWEST_PROBABILITY))).tolist()
            self._ranks[candidate] += np.where(finite, ranks, self._classes + 5).tolist()

    def _probabilities(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """Return one distribution for each photo, whatever the model puts out."""
        undecided = self._settings.models[0].activation is None and not any(self._losses.values())
        if undecided and self._activation == "softmax" and _are_distributions(outputs):
            self._activation = "none"  # The graph spells out a softmax in other operators.
        scores = to_scores(outputs, self._activation).astype(np.float64)
        if scores.min() < 0 or scores.max() > 1.001:
            raise ConfigError(
                f"the outputs of model {self._spec.name} are not probabilities, so they have no log loss; "
                "pass --activation softmax or sigmoid"
            )
        if scores.shape[1] == 1:
            return np.hstack([1 - scores, scores])
        return np.asarray(scores / np.maximum(scores.sum(axis=1, keepdims=True), 1e-30))

    def _p_value(self, candidate: Candidate, leader: Candidate, photos: int | None = None) -> float:
        return paired_p_value(np.subtract(self._losses[candidate][:photos], self._losses[leader][:photos]))

    def _standing(self, candidate: Candidate, best: Candidate) -> Standing:
        losses, ranks = self._losses[candidate], np.array(self._ranks[candidate])
        rival = candidate != best and len(losses) == len(self.sample)
        too_close = rival and self._p_value(candidate, best) > CLOSE_P_VALUE
        top1, top5 = float(np.mean(ranks < 1)), float(np.mean(ranks < 5))
        return Standing(candidate, len(losses), float(np.mean(losses)), top1, top5, too_close)

    def _check_better_than_guessing(self, best: Standing) -> None:
        # Either measure alone would also refuse a sound model that is merely too sure, or too unsure, of itself.
        accuracy = share(round(best.top1 * best.photos), best.photos)
        if best.log_loss >= math.log(self._classes) and accuracy.low <= max(1 / self._classes, 0.05):
            raise ConfigError(
                f"no recipe does better than guessing (the best gets {best.top1:.0%} of {best.photos} photos right), "
                "so none was written; check that the classes are in the model's order, and the input size"
            )


def _are_distributions(outputs: NDArray[Any]) -> bool:
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(axis=1, dtype=np.float64), 1, atol=2e-3))
