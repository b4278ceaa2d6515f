"""An evaluation or a recipe search as lines for a terminal."""

from .evaluate import Evaluation
from .search import Finding, Standing
from .statistics import ClassScore, calibration_error, percent

CLASSES_TO_LIST = 20


def describe_evaluation(evaluation: Evaluation) -> list[str]:
    error = calibration_error(evaluation.bins)
    classes = sorted((score for score in evaluation.classes if score.photos), key=ClassScore.weakness)
    left_out = len(evaluation.failed) + sum(entry.photos for entry in evaluation.dataset.unmatched)
    lines = [
        f"model              {evaluation.model}, on {evaluation.provider} in {evaluation.precision}",
        f"photos             {len(evaluation.scored):,} in {len(classes):,} class{'es' * (len(classes) != 1)}"
        + (f"; {left_out:,} more left out" if left_out else ""),
        f"top-1 accuracy     {evaluation.top1}",
        f"top-5 accuracy     {evaluation.top5}",
        f"calibration error  {'n/a: the scores are not probabilities' if error is None else percent(error)}",
        f"speed              {evaluation.images_per_second:,.1f} images/s, with reading and decoding",
        "",
        "photos  precision  recall  index  class",
    ]
    lines += [
        f"{score.photos:>6}  {percent(score.precision):>9}  {percent(score.recall):>6}  {score.number:>5}  "
        + evaluation.dataset.labels[score.number]
        for score in classes[:CLASSES_TO_LIST]
    ]
    if len(classes) > CLASSES_TO_LIST:
        lines.append(f"These are the {CLASSES_TO_LIST} with the lowest recall; --json and --report have them all.")
    return lines


def describe_finding(finding: Finding) -> list[str]:
    best, *others = finding.ranking
    lines = ["log loss   top-1  photos  recipe", *map(_row, finding.ranking)]
    if finding.dropped:
        lines += ["Dropped early, as clearly worse than the leader on the same photos:", *map(_row, finding.dropped)]
    lines += ["", f"Best: {best.candidate}."]
    rivals = [other.candidate for other in others if other.too_close]
    colours = dict.fromkeys(str(rival.colours) for rival in rivals if rival.colours != best.candidate.colours)
    crops = dict.fromkeys(rival.crop.name for rival in rivals if rival.crop != best.candidate.crop)
    for aspect, close in (("Channel order and normalisation", colours), ("Crop", crops)):
        lines.append(f"{aspect}: " + (f"too close to tell apart from {'; '.join(close)}." if close else "clear."))
    if rivals:
        lines.append(f"More than these {best.photos} photos may settle it.")
    return lines


def _row(standing: Standing) -> str:
    close = "  (too close to tell)" if standing.too_close else ""
    return f"{standing.log_loss:>8.3f}  {standing.top1:>6.1%}  {standing.photos:>6}  {standing.candidate}{close}"
