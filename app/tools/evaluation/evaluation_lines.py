"""Describes an evaluation or a recipe search, in lines for a terminal."""

from .evaluate import Evaluation
from .recipe_search import Finding, Standing
from .statistics import ClassScore, calibration_error, percent

CLASSES_TO_LIST = 20
CERTAIN_TOP5 = "100%", "always, with five classes or fewer"


def describe_evaluation(evaluation: Evaluation) -> list[str]:
    error = calibration_error(evaluation.bins)
    classes = sorted((score for score in evaluation.classes if score.photos), key=ClassScore.weakness)
    unknown, left_out = evaluation.unknown, evaluation.photos_left_out
    lines = [
        f"model              {evaluation.model}, on {evaluation.provider} in {evaluation.precision}",
        f"photos             {len(evaluation.scored):,} in {len(classes):,} class{'es' * (len(classes) != 1)}"
        + (f"; {left_out:,} more left out" if left_out else ""),
        f"top-1 accuracy     {evaluation.top1}" + ", where unknown is wrong" * bool(unknown),
        *(f"{name:19}{value}, {note}" for name, value, note in further_figures(evaluation)),
        f"top-5 accuracy     {evaluation.top5 if evaluation.can_miss_top5 else ', '.join(CERTAIN_TOP5)}",
        f"calibration error  {percent(error)}" + ": the scores are not probabilities" * (error is None and not unknown),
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


def further_figures(evaluation: Evaluation) -> list[tuple[str, str, str]]:
    """Return the figures that only some models have, each with its name and a note."""
    figures = []
    if evaluation.unknown:
        nearest, unknown = evaluation.top1_ignoring_unknown, evaluation.unknown / len(evaluation.scored)
        figures.append(("nearest class", percent(nearest), "the accuracy that ignores unknown, as learn prints it"))
        figures.append(("unknown", percent(unknown), "called none of the classes, and so wrong"))
    if evaluation.roc_auc is not None:
        figures.append(("area under ROC", f"{evaluation.roc_auc:.3f}", "where 0.5 is guessing and 1 is perfect"))
    if not (tagging := evaluation.tagging):
        return figures
    at_it = f"precision {percent(tagging.total.precision)}, recall {percent(tagging.total.recall)}, F1 {tagging.f1:.3f}"
    return [
        *figures,
        ("mAP", percent(tagging.mean_average_precision), "the mean average precision of the classes that have photos"),
        ("best threshold", f"{tagging.threshold:g}", f"for --min-score: {at_it}"),
    ]


def first_of(entries: list[str], most: int = 20) -> list[str]:
    """Cut a long list short, and say where the rest is."""
    return (
        entries if len(entries) <= most else [*entries[:most], f"and {len(entries) - most:,} more, which --json lists"]
    )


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
