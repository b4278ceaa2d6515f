"""`classify eval`: how good a model is on labelled photos, and which recipe suits it."""

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .destinations import check_file, write_text
from .figures import print_figures
from .options import RESULT_OPTIONS, is_typed, model_options_but, option, zip_encoding_option
from .progress import progress_bar

if TYPE_CHECKING:
    from ..classifier import Classifier
    from ..config.settings import Settings
    from ..core.spec import ModelSpec
    from ..tools.evaluation.evaluate import Evaluation
    from ..tools.evaluation.labelled_photos import Photos

logger = logging.getLogger(__name__)

_FILE = click.Path(dir_okay=False, path_type=Path)
_SIZE = click.IntRange(1, 2000)


def _recall(value: str) -> tuple[str, float]:
    label, _, number = value.rpartition("=")
    with contextlib.suppress(ValueError):
        target = float(number.strip().removesuffix("%").replace(",", ".")) / (100 if "%" in number else 1)
        if label.strip() and 0 < target < 1:
            return label.strip(), target
    raise click.BadParameter(f"write a class and a share above 0 and below 1, as in defect=0.99 (got {value!r})")


@click.command()
@click.argument("source", metavar="FOLDER", type=click.Path(path_type=Path))
@option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@option("--report", type=_FILE, metavar="FILE.html", help="Also write a web page with charts and the mistakes.")
@option("--recall", type=_recall, metavar="LABEL=X", help="Find the threshold that catches this share of a class.")
@option("--against", metavar="MODEL", help="List the answers that differ from this model's, and test which is better.")
@option("--find-recipe", type=_FILE, metavar="FILE.toml", help="Find the best preprocessing, and save it as a config.")
@option("--sample", type=_SIZE, default=200, show_default=True, metavar="N", help="How many photos --find-recipe uses.")
@option("--overwrite", is_flag=True, help="Replace the --report or --find-recipe file if it exists.")
@zip_encoding_option
@model_options_but(*(name for name in RESULT_OPTIONS if name != "min_score"))
def command(
    settings: "Settings",
    source: Path,
    as_json: bool,
    report: Path | None,
    recall: tuple[str, float] | None,
    against: str | None,
    find_recipe: Path | None,
    sample: int,
    overwrite: bool,
) -> int:
    """Measure a model's accuracy on photos whose classes you know.

    FOLDER holds a subfolder of photos for each class, named by the class's label, index or WordNet id. In its place
    you can give a CSV file with a photo's path and its label on each row. For a tagger, a photo may have several rows,
    or several labels with semicolons between them. Of a data set with splits, the test split is used. --min-score
    reports how many photos get an answer, and how many of those are right.

    \b
      classify eval labelled/ -m my-model --report report.html
      classify eval labelled/ -m my-model --recall defect=0.99 --against last-model
      classify eval labelled/ -m model.onnx --find-recipe recipe.toml
    """
    from ..tools.evaluation.layouts import read_photos

    if report and find_recipe:
        raise click.UsageError(f"run --find-recipe first, then --report with --config {find_recipe}")
    if find_recipe and any(map(is_typed, ("recall", "against", "min_score"))):
        raise click.UsageError(f"run --find-recipe first, then measure with --config {find_recipe}")
    if is_typed("sample") and not find_recipe:
        raise click.UsageError("--sample is the number of photos that --find-recipe uses; add that, or leave it out.")
    if is_typed("overwrite") and not (report or find_recipe):
        raise click.UsageError("--overwrite needs a file to write; add --report or --find-recipe, or leave it out.")
    if destination := report or find_recipe:
        check_file(destination, source, overwrite)
    photos = read_photos(source, settings.limits)
    if find_recipe:
        fields = _find_recipe(settings, photos, find_recipe, sample, as_json)
    else:
        fields = _evaluate(settings, photos, source, report, as_json, recall, against)
    return 1 if fields["failed"] or fields["unmatched"] else 0


def _evaluate(
    settings: "Settings",
    photos: "Photos",
    source: Path,
    report: Path | None,
    as_json: bool,
    recall: tuple[str, float] | None,
    against: str | None,
) -> dict[str, Any]:
    from ..models.model_loader import load_model
    from ..tools.evaluation.evaluation_lines import describe_evaluation
    from ..tools.evaluation.report import Account, render_report
    from ..tools.evaluation.thresholds import compare_versions, coverage_at, threshold_for_recall

    if against:  # A rival that cannot be loaded is refused before any work.
        rival_settings = _settings_for_rival(settings, against)
        rival_spec = load_model(rival_settings.models[0], settings.cache_dir)
    classifier, evaluation = _measure(settings, photos, recall=recall[0] if recall else None)
    sections = [] if settings.min_score is None else [coverage_at(evaluation, settings.min_score)]
    if recall:
        sections += [threshold_for_recall(evaluation, index, recall[1]) for index in evaluation.by_class]
    if against:
        sections.append(compare_versions(evaluation, _measure(rival_settings, photos, rival_spec)[1], against))
    fields, lines = evaluation.to_dict(), describe_evaluation(evaluation)
    for section in sections:
        fields |= section.fields
        lines += ["", f"{section.heading}:", *(f"  {line}" for line in section.lines)]
    try:
        if report:
            account = Account(
                f"Evaluation of {evaluation.model}", lists={each.heading: each.lines for each in sections}
            )
            write_text(report, render_report(evaluation, str(source), classifier, account))
    finally:
        print_figures(fields, lines, as_json)
    if report:
        logger.info("wrote %s", report)
    return fields


def _measure(
    settings: "Settings", photos: "Photos", spec: "ModelSpec | None" = None, recall: str | None = None
) -> tuple["Classifier", "Evaluation"]:
    """Return the evaluation and the classifier that made it, which stays open until the command ends."""
    from ..classifier import Classifier
    from ..tools.evaluation.dataset import match_photos
    from ..tools.evaluation.evaluate import evaluate
    from ..tools.evaluation.thresholds import class_to_recall

    classifier = Classifier.from_settings(settings, "many" if len(photos) > 32 else "few", spec)
    click.get_current_context().with_resource(classifier)
    if classifier.spec.further_heads:
        logger.info("measuring the output %r; --output-name chooses another", classifier.spec.output.name)
    dataset = match_photos(photos, classifier.spec, classifier.engine.status().classes)
    watched = class_to_recall(recall, dataset) if recall else None
    with progress_bar(len(dataset.examples), "Classifying") as report_progress:
        return classifier, evaluate(classifier, dataset, report_progress, watched)


def _settings_for_rival(settings: "Settings", against: str) -> "Settings":
    """Read the rival by its own recipe and labels. A bare ONNX file has none, and so gets those of the options."""
    model = settings.models[0]
    changes: dict[str, Any] = {"model": against, "name": None}
    if not against.lower().endswith(".onnx"):
        changes |= dict.fromkeys(("recipe", "labels", "activation", "output_name", "classes", "prompt"))
        changes |= {"outputs": {}, "inputs": {}}
    return settings.with_model(model.model_copy(update=changes))


def _find_recipe(
    settings: "Settings", photos: "Photos", destination: Path, sample: int, as_json: bool
) -> dict[str, Any]:
    from ..classifier import Classifier
    from ..models.model_loader import load_model
    from ..tools.evaluation.config_file import render_config
    from ..tools.evaluation.dataset import match_photos
    from ..tools.evaluation.evaluate import left_out
    from ..tools.evaluation.evaluation_lines import describe_finding
    from ..tools.evaluation.recipe_search import RecipeSearch

    model = settings.models[0]
    # Only the size and layout of this recipe count, so the notice that a bare model gets the basic one would mislead.
    with_a_recipe = model.model_copy(update={"recipe": model.recipe or "basic"})
    spec = load_model(with_a_recipe, settings.cache_dir, finds_recipe=True)
    with Classifier.from_settings(settings, "few", spec, varies_recipe=True) as classifier:
        dataset = match_photos(photos, spec, classifier.engine.status().classes)
        search = RecipeSearch(classifier, settings, dataset, sample)
        with progress_bar(3 * len(search.sample), "Trying recipes") as report_progress:
            finding = search.run(report_progress)
    fields = {"version": 1, "model": spec.name, **finding.to_dict(), **left_out(dataset, finding.failed)}
    try:
        write_text(destination, render_config(finding, model, spec, destination))
    finally:
        print_figures(fields, describe_finding(finding), as_json)
    logger.info("wrote %s; use it with: classify --config %s PHOTO", destination, destination)
    return fields
