"""Helps to choose a threshold, and to choose between two versions of a model."""

import math
from collections import Counter
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ...core.user_text import count_of
from ...errors import ConfigError
from .classes import match_classes
from .dataset import Dataset
from .evaluate import UNKNOWN, Evaluation
from .evaluation_lines import first_of
from .labelled_clips import count_clips
from .statistics import describe_share, independent_cases, share, sign_test
from .tagging import roundest_between

_LUCK = 0.05
_LABELS_TO_NAME = 10


class Section(NamedTuple):
    """Holds what one option adds to an evaluation, for `--json` and for a reader."""

    fields: dict[str, Any]
    heading: str
    lines: list[str]


def coverage_at(evaluation: Evaluation, min_score: float) -> Section:
    """Tell what `--min-score` leaves. A photo that is called unknown has no answer."""
    kept = [photo for photo in evaluation.scored if photo.predicted != UNKNOWN and photo.confidence >= min_score]
    photos, right = len(evaluation.scored), sum(photo.predicted == photo.truth for photo in kept)
    fields = {"threshold": min_score, "answered": len(kept), "right": right, "coverage": len(kept) / photos}
    lines = [f"answered         {describe_share(len(kept), photos, evaluation.cases)}"]
    cases = independent_cases(map(evaluation.case_of, kept))
    if kept:
        lines.append(f"right            {right:,} of those, {share(right, len(kept), cases)}")
    fields |= _share_fields("accuracy", right, len(kept), cases)
    return Section({"min_score": fields}, f"With --min-score {min_score:g}", lines)


def threshold_for_recall(evaluation: Evaluation, index: int, target: float) -> Section:
    """Find the highest threshold on a class's score that finds the wanted share of its photos."""
    paths, scores, truths = evaluation.by_class[index]
    label, own, others = evaluation.label(index), np.sort(scores[truths])[::-1], scores[~truths]
    if not len(own):
        raise ConfigError(f"--recall needs photos of {label!r}, and none could be classified")
    lowest = float(own[math.ceil(round(target * len(own), 9)) - 1])
    # It stays close under that score, since a lower one would cost false alarms on other photos.
    floor = float(scores[scores < lowest].max(initial=lowest - 0.01 * abs(lowest) - 1e-12))
    threshold, wanted = roundest_between(lowest, floor), f"{100 * target:g}%"
    found, false_alarms = int((own >= lowest).sum()), int((others >= lowest).sum())
    own_cases, other_cases = count_clips(compress(paths, truths)), count_clips(compress(paths, ~truths))
    # With fewer photos, finding every one of them would still not show the target with 95% confidence.
    needed = math.ceil(math.log(_LUCK) / math.log(target))
    fields = {
        "label": label,
        "target": target,
        "threshold": threshold,
        "images": len(own),
        **_share_fields("recall", found, len(own), own_cases),
        "false_alarms": false_alarms,
        **_share_fields("false_alarm_rate", false_alarms, len(others), other_cases),
        "enough_images": own_cases >= needed,
        "images_needed": needed,
    }
    cost = "unknown, since no photo is of another class"
    if len(others):
        cost = describe_share(false_alarms, len(others), other_cases)
    lines = [
        f"threshold        a score of {threshold} or more for {label}",
        f"found            {describe_share(found, len(own), own_cases)}",
        f"false alarms     {cost}",
    ]
    if own_cases < needed:
        have = f"there are {own_cases:,}"
        if own_cases < len(own):
            have = f"these are worth {own_cases:,}, since a clip's frames are found or missed together"
        lines.append(
            f"Too few photos to know: it takes {needed:,} of {label} to show {wanted}, and {have}. Expect to miss more."
        )
    return Section({"recall": fields}, f"To find {wanted} of {label}", lines)


def compare_versions(evaluation: Evaluation, rival: Evaluation, name: str) -> Section:
    """Compare a model's answers with a rival's, on the photos that both could classify."""
    earlier = {photo.path: photo for photo in rival.scored}
    pairs = [(earlier[photo.path], photo) for photo in evaluation.scored if photo.path in earlier]
    if not pairs:
        raise ConfigError(f"no photo is of a class that both models have, so {name} cannot be compared")
    changes, gains = [], Counter[tuple[str, int]]()
    for old, new in pairs:
        was_right, is_right = old.predicted == old.truth, new.predicted == new.truth
        gains[evaluation.case_of(new)] += is_right - was_right
        label, before, after = evaluation.label(new.truth), rival.label(old.predicted), evaluation.label(new.predicted)
        # Two models may spell one class differently, so two right answers are never a change.
        if was_right != is_right or (not is_right and before != after):
            outcome = "fixed" if is_right else "broken" if was_right else "still wrong"
            changes.append({"source": new.path, "label": label, "before": before, "after": after, "outcome": outcome})
    changes.sort(key=lambda change: change["outcome"])
    fixed, broken = (sum(change["outcome"] == outcome for change in changes) for outcome in ("fixed", "broken"))
    rival_top1, top1 = np.mean([[photo.predicted == photo.truth for photo in pair] for pair in pairs], axis=0).tolist()
    # A clip's frames change together, so each clip has one vote, for the model that gets more of them right.
    wins, losses = sum(gain > 0 for gain in gains.values()), sum(gain < 0 for gain in gains.values())
    verdict = f"this model is {'better' if wins > losses else 'worse'}"
    if (p_value := sign_test(wins, losses)) >= _LUCK:
        verdict = "these photos cannot tell the two apart"
    verdict += f", counting each clip as one ({wins:,} fixed, {losses:,} broken)" * (len(gains) < len(pairs))
    lines = [
        f"top-1 accuracy   {top1:.1%}, where that has {rival_top1:.1%}",
        f"changed          {len(changes):,}: {fixed:,} fixed, {broken:,} broken",
        f"paired test      p = {p_value:.2g}, so {verdict}",
        *first_of(["{outcome:17}{source} ({label}): {before} -> {after}".format_map(each) for each in changes]),
    ]
    fields = {"model": name, "images": len(pairs), "top1": rival_top1, "fixed": fixed, "broken": broken}
    fields |= {"wins": wins, "losses": losses, "p_value": p_value, "changed": changes}
    return Section({"against": fields}, f"Against {name}, on {count_of(len(pairs), 'photo')}", lines)


def class_to_recall(name: str, dataset: Dataset) -> int:
    indices, reasons = match_classes([name], len(dataset.labels), dataset.labels, dataset.wordnet_ids)
    if name not in indices:
        shown = sorted({dataset.labels[index] for each in dataset.examples for index in (each.truth, *each.others)})
        remedy = f"; name one of {', '.join(map(repr, shown))}" * (len(shown) <= _LABELS_TO_NAME)
        raise ConfigError(f"--recall names {name!r}, which {reasons[name]}{remedy}")
    if not any(indices[name] in (each.truth, *each.others) for each in dataset.examples):
        raise ConfigError(f"--recall names {name!r}, but no photo has that label")
    return indices[name]


def _share_fields(name: str, hits: int, total: int, cases: int) -> dict[str, Any]:
    part = share(hits, total, cases) if total else None
    return {name: part and part.value, f"{name}_interval": part and [part.low, part.high]}
