"""Renders an evaluation as one HTML page that needs no other file and no network."""

import base64
import html
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from PIL import Image

from ...classifier import Classifier
from ...core.user_text import count_of, script_json, valid_text
from .dataset import describe_unmatched
from .evaluate import UNKNOWN, Evaluation, Scored
from .evaluation_lines import CERTAIN_TOP5, first_of, further_figures
from .seen_photos import readable_pictures
from .statistics import ClassScore, Share, calibration_error, percent

MOST_THUMBNAILS = 1000
LEFT_OUT_TO_LIST = 200
THUMBNAIL_PIXELS = 224


class Account(NamedTuple):
    """Holds what a command has to say beside the evaluation's own figures."""

    title: str
    method: Sequence[str] = ()
    lists: Mapping[str, Sequence[str]] = {}
    """Each list of remarks stands under its heading."""


def render_report(evaluation: Evaluation, source: str, classifier: Classifier, account: Account) -> str:
    assets = files(__package__)
    labels = evaluation.dataset.labels
    matrix = {
        "labels": {number: valid_text(evaluation.label(number)) for pair in evaluation.confusion for number in pair},
        "cells": [(*pair, count) for pair, count in evaluation.confusion.items()],
        "wrong": _mistakes(evaluation, classifier),
    }
    return Template((assets / "report.html").read_text("utf-8")).substitute(
        style=(assets / "report.css").read_text("utf-8"),
        script=(assets / "report.js").read_text("utf-8"),
        matrix=script_json(matrix),
        title=_text(account.title),
        method="".join(f"<p>{_text(line)}</p>" for line in account.method),
        lists="".join(_list(heading, entries) for heading, entries in account.lists.items()),
        source=_text(source),
        photos=f"{len(evaluation.scored):,}",
        classes=f"{sum(score.photos > 0 for score in evaluation.classes):,} of {len(labels):,}",
        figures=_figures(evaluation),
        left_out=_left_out(evaluation),
        reliability=_reliability_plot(evaluation) if evaluation.unknown < len(evaluation.scored) else "",
        class_rows=_class_rows(evaluation),
    )


def _text(text: str) -> str:
    return html.escape(valid_text(text))


def _figures(evaluation: Evaluation) -> str:
    def accuracy(name: str, result: Share) -> tuple[str, str, str]:
        interval = f"95% interval {result.low:.1%} to {result.high:.1%}"
        return name, f"{result.value:.1%}", interval if evaluation.has_intervals else "an upper estimate"

    error = calibration_error(evaluation.bins)
    figures = [
        accuracy("Top-1 accuracy", evaluation.top1),
        accuracy("Top-5 accuracy", evaluation.top5) if evaluation.can_miss_top5 else ("Top-5 accuracy", *CERTAIN_TOP5),
        ("Calibration error", percent(error), "mean gap between score and accuracy"),
        *(
            (name if name == "mAP" else name[0].upper() + name[1:], *rest)
            for name, *rest in further_figures(evaluation)
        ),
        ("Images a second", f"{evaluation.images_per_second:,.1f}", f"{evaluation.provider}, {evaluation.precision}")
        if evaluation.seconds
        else ("Method", "Held out", "each photo scored by a model that did not learn from it"),
    ]
    return "".join(f"<div><dt>{name}</dt><dd>{value}</dd><dd>{_text(note)}</dd></div>" for name, value, note in figures)


def _list(heading: str, entries: Sequence[str], kind: str = "") -> str:
    items = "".join(f"<li>{_text(entry)}</li>" for entry in entries)
    start = f'<details class="remarks {kind}"{" open" * (len(entries) <= 10)}>'
    return f"{start}<summary>{_text(heading)}</summary><ul>{items}</ul></details>" if entries else ""


def _left_out(evaluation: Evaluation) -> str:
    lines = [describe_unmatched(entry) for entry in evaluation.dataset.unmatched]
    lines += [f"{path}: {error.message} ({error.code})" for path, error in evaluation.failed.items()]
    heading = f"Photos left out of every figure: {evaluation.photos_left_out:,}"
    return _list(heading, first_of(lines, LEFT_OUT_TO_LIST), "left-out")


def _reliability_plot(evaluation: Evaluation) -> str:
    if not (bins := evaluation.bins):
        return "<p>The model's scores are not probabilities, so there is nothing to plot. See --activation.</p>"
    left, bottom, side, floor, tallest = 50, 295, 280, 400, 40

    def x(confidence: float) -> float:
        return round(left + side * confidence, 1)

    def y(accuracy: float) -> float:
        return round(bottom - side * accuracy, 1)

    parts = []
    for tick in (0, 0.25, 0.5, 0.75, 1):
        parts += [
            f'<path class="grid" d="M{left} {y(tick)}h{side}M{x(tick)} {bottom}v-{side}"/>',
            f'<text x="{left - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:.0%}</text>',
            f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:.0%}</text>',
        ]
    parts += [
        f'<path class="ideal" d="M{left} {bottom}l{side} -{side}"/>',
        f'<text x="{x(0.5)}" y="{bottom + 34}" text-anchor="middle">Top score</text>',
        f'<text transform="translate(11 {y(0.5)}) rotate(-90)" text-anchor="middle">Accuracy</text>',
        f'<text x="{left - 6}" y="{floor}" text-anchor="end">Photos</text>',
    ]
    most = max(bin.photos for bin in bins)
    for bin in bins:
        height = round(max(1, tallest * bin.photos / most), 1)
        count = f"{bin.photos / 1000:.0f}k" if bin.photos >= 1000 else bin.photos
        accuracy, interval = f"{bin.accuracy.value:.1%}", ""
        if evaluation.has_intervals:
            accuracy = str(bin.accuracy)
            interval = f'<path d="M{x(bin.confidence)} {y(bin.accuracy.low)}V{y(bin.accuracy.high)}"/>'
        parts += [
            f'<g class="bin"><title>{count_of(bin.photos, "photo")}, mean score {bin.confidence:.1%}, '
            f"accuracy {accuracy}</title>{interval}",
            f'<circle cx="{x(bin.confidence)}" cy="{y(bin.accuracy.value)}" r="4"/>',
            f'<rect x="{x(bin.low) + 1}" y="{floor - height}" width="{x(bin.high - bin.low) - left - 2:.1f}" '
            f'height="{height}"/>',
            f'<text x="{x((bin.low + bin.high) / 2)}" y="{floor - height - 3}" text-anchor="middle">{count}</text></g>',
        ]
    return f'<svg viewBox="0 0 350 405" role="img" aria-label="Accuracy against top score">{"".join(parts)}</svg>'


def _mistakes(evaluation: Evaluation, classifier: Classifier) -> list[dict[str, Any]]:
    """Describe every mistake. Where they are too many for a picture each, every class gets its share of pictures."""
    seen, turns = Counter[int](), dict[Scored, int]()
    for photo in evaluation.mistakes:
        seen[photo.truth] += 1
        turns[photo] = seen[photo.truth]
    pictured = [photo.path for photo in sorted(turns, key=turns.__getitem__)[:MOST_THUMBNAILS]]
    pictures = {}
    for path, picture in readable_pictures(classifier, pictured, {}):
        thumbnail, jpeg = Image.fromarray(picture), io.BytesIO()
        thumbnail.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        thumbnail.save(jpeg, "JPEG", quality=75)
        pictures[path] = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return [
        {
            "path": valid_text(path),
            "truth": truth,
            "predicted": predicted,
            "score": None if predicted == UNKNOWN else format(score, ".1%" if evaluation.bins else ".3g"),
            "picture": pictures.get(path),
        }
        for path, truth, predicted, score, _ in evaluation.mistakes
    ]


def _class_rows(evaluation: Evaluation) -> str:
    rows, ids = [], evaluation.dataset.wordnet_ids
    for score in sorted(evaluation.classes, key=ClassScore.weakness):
        label = _text(evaluation.label(score.number))
        cells = score.number, label, score.photos, percent(score.precision), percent(score.recall)
        start = f'<tr data-id="{_text(ids[score.number])}">' if ids else "<tr>"
        rows.append(f"{start}{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
    return "\n".join(rows)
