"""Describes what was learnt, in lines for a terminal and for the report."""

import textwrap
from collections.abc import Mapping, Sequence

from ...core.user_text import count_of
from ..evaluation.evaluate import Scored
from ..evaluation.evaluation_lines import first_of
from ..evaluation.statistics import ClassScore, describe_share, percent
from .anomaly import FALSE_ALARMS, NormalModel
from .trainer import Learnt
from .unknown_threshold import NEVER

_LINES_A_LIST = 10
_UPPER_ESTIMATE = (
    "This is an upper estimate: photos from one shoot resemble each other, and nothing shows which those are.",
    "For a true figure, put each shoot in a subfolder of its class, or give train and test folders.",
)


def describe_learnt(learnt: Learnt) -> list[str]:
    evaluation, labels = learnt.held_out, learnt.head.labels
    photos = f"{len(evaluation.dataset.examples):,} in {len(labels):,} classes; {learnt.fresh:,} newly embedded"
    lines = [
        f"base       {evaluation.model}, on {evaluation.provider}",
        f"photos     {photos}" + f"; {learnt.copies:,} repeat another" * bool(learnt.copies),
        f"classes    {textwrap.shorten(', '.join(labels), 100, placeholder=' ...')}",
        *_headed("accuracy", accuracy_lines(learnt)),
    ]
    if learnt.head.boundary.threshold == NEVER:
        lines.append("unknown    never, since its threshold needs a class with two photos or more")
    else:
        kept = f"about {learnt.known_kept:.0%} of known ones pass, and eval counts the rest as wrong"
        lines.append(f"unknown    beyond a distance of {learnt.head.boundary.threshold:.3g}; {kept}")
    if evaluation.scored:
        weak = sorted((score for score in evaluation.classes if score.correct < score.photos), key=ClassScore.weakness)
        lines += _listed({"The weakest classes": [_describe_class(learnt, score) for score in weak]})
    return lines + _listed(doubts_about(learnt))


def accuracy_lines(learnt: Learnt) -> list[str]:
    evaluation = learnt.held_out
    if not evaluation.scored:
        return ["cannot be estimated from one photo a class; add a few more of each"]
    photos = f"on {count_of(len(evaluation.scored), 'photo')} {learnt.method}"
    if evaluation.has_intervals:
        return [f"{evaluation.top1} {photos}"]
    return [f"{evaluation.top1.value:.1%} {photos}", *_UPPER_ESTIMATE]


def doubts_about(learnt: Learnt) -> dict[str, list[str]]:
    """Return, under their headings, the classes and photos that a person should look at."""
    labels = learnt.head.labels
    return {
        "Not in the accuracy, since none of their photos could be held out": learnt.untested
        * bool(learnt.held_out.scored),
        "These may be mislabelled": [_describe_photo(learnt, photo) for photo in learnt.mislabelled],
        "The same photo stands under several classes; keep the right one": [
            " = ".join(f"{copy.path} ({labels[copy.truth]})" for copy in group) for group in learnt.conflicts
        ],
    }


def describe_normal_model(learnt: NormalModel) -> list[str]:
    evaluation = learnt.evaluation
    return [
        f"base       {evaluation.model}, on {evaluation.provider}",
        f"photos     {learnt.photos:,} of {learnt.bank.normal}, kept as {len(learnt.bank.patches):,} patches",
        *_headed("threshold", threshold_lines(learnt)),
        *_listed(findings_of(learnt)),
    ]


def threshold_lines(learnt: NormalModel) -> list[str]:
    rate = learnt.expected_false_alarms
    how = f"in the shoots that {learnt.shoots_shown_by} show" if learnt.shoots_shown_by else "in turn"
    lines = [f"for about {rate:.0%} false alarms, by {len(learnt.held_out):,} photos held out {how}"]
    if rate > FALSE_ALARMS:
        lines.append(f"It takes {round(1 / FALSE_ALARMS)} photos to reach {FALSE_ALARMS:.0%}, and forty are better.")
    if not learnt.shoots_shown_by:
        lines.append("Other light or another batch can raise more, so try it on photos from another day.")
    if learnt.evaluation.roc_auc is None:
        lines.append("No defect was tried, so nothing here shows how many it finds.")
    return lines


def findings_of(learnt: NormalModel) -> dict[str, list[str]]:
    found = [
        f"{name}: {describe_share(*counts)}" + ", which are false alarms" * (name == learnt.bank.normal)
        for name, counts in learnt.alarms.items()
    ]
    if (area := learnt.evaluation.roc_auc) is not None:
        found.insert(0, f"area under ROC {area:.3f}, where 0.5 is guessing and 1 is perfect")
    return {
        "Called an anomaly, of the photos that it did not learn from": found,
        "The most unusual normal photos; take out any that has a defect": learnt.unusual,
    }


def _describe_class(learnt: Learnt, score: ClassScore) -> str:
    confusion = learnt.held_out.confusion
    rival = max(set(range(len(learnt.head.labels))) - {score.number}, key=lambda other: confusion[score.number, other])
    right = f"{percent(score.recall):>6} of {score.photos:,} right"
    return f"{right}  {learnt.head.labels[score.number]}, most often taken for {learnt.head.labels[rival]}"


def _describe_photo(learnt: Learnt, photo: Scored) -> str:
    given, likely = learnt.head.labels[photo.truth], learnt.head.labels[photo.predicted]
    return f"{photo.path}: labelled {given}, looks like {likely} ({photo.confidence:.0%})"


def _headed(name: str, lines: Sequence[str]) -> list[str]:
    return [f"{name * (not number):11}{line}" for number, line in enumerate(lines)]


def _listed(lists: Mapping[str, list[str]]) -> list[str]:
    lines = []
    for heading, entries in lists.items():
        if entries:
            lines += ["", f"{heading}:", *(f"  {entry}" for entry in first_of(entries, _LINES_A_LIST))]
    return lines
