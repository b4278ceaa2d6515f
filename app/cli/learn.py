"""`classify learn`: a model of the user's own classes, from a few photos of each."""

import importlib.util
import logging
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..errors import ConfigError, install_command
from .destinations import ModelFolder, check_file, keep_original, write_text
from .figures import print_figures
from .options import RESULT_OPTIONS, model_options_but, option, zip_encoding_option
from .progress import progress_bar

if TYPE_CHECKING:
    from ..classifier import Classifier
    from ..config.settings import Settings
    from ..core.spec import ModelSpec
    from ..tools.evaluation.evaluate import Evaluation
    from ..tools.training.embeddings import Embedded
    from ..tools.training.training_set import TrainingSet

logger = logging.getLogger(__name__)

DEFAULT_BASE = "facebook/dinov2-small"
_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("source", metavar="FOLDER", type=click.Path(path_type=Path))
@option("-o", "--output", required=True, metavar="DIR", type=_FOLDER, help="The folder to write the new model to.")
@option(
    "--base",
    "model_argument",
    metavar="MODEL",
    help=f"The model to build on; -m is the same.  [default: {DEFAULT_BASE}]",
)
@option(
    "--normal",
    metavar="CLASS",
    help="Learn from this class alone, and call whatever is unlike it an anomaly. Other classes test the result.",
)
@option(
    "--size",
    type=click.IntRange(32, 1024),
    metavar="N",
    help="Look at photos at N by N pixels, such as 448 for small details. A larger size is much slower.",
)
@option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@option("--report", type=_FILE, metavar="FILE.html", help="Also write a web page with charts and the mistakes.")
@option("--overwrite", is_flag=True, help="Replace the --output model and the --report file if they exist.")
@zip_encoding_option
@model_options_but(*RESULT_OPTIONS, "classes", "prompt", "labels", "activation", unlisted=["model"])
def command(
    settings: "Settings",
    source: Path,
    output: Path,
    normal: str | None,
    size: int | None,
    as_json: bool,
    report: Path | None,
    overwrite: bool,
) -> int:
    """Make a model of your own classes from a few photos of each. It needs no GPU.

    FOLDER holds a subfolder of photos for each class, named after it, or a table of paths and labels. It may be split
    into train and test. Ten photos a class are a good start. From one class alone, such as forty good parts, it makes a
    model that finds anomalies.

    \b
      classify learn photos/ --output my-model
      classify learn parts/ --normal good --output inspector
      classify -m my-model new-photo.jpg
    """
    from ..backends.rungs import check_providers
    from ..models.model_loader import load_model
    from ..tools.evaluation.layouts import read_labelled

    if not importlib.util.find_spec("sklearn"):
        raise ConfigError(f"learning needs scikit-learn; run {install_command('learn')}")
    from ..tools.training.training_set import prepare
    from ..tools.training.whole_frame import seeing_the_whole_frame

    settings = settings.for_embeddings(DEFAULT_BASE)
    folder = click.get_current_context().with_resource(ModelFolder(output, overwrite))
    if report:
        check_file(report, source, overwrite)
    photos = prepare(read_labelled(source, normal, limits=settings.limits), normal)
    check_providers(settings.models[0])
    base = load_model(settings.models[0], settings.cache_dir)
    keep_original(base, settings.models[0].model, output)
    teach = _learn_normal if photos.normal else _learn_classes
    lesson = teach(seeing_the_whole_frame(base, settings, size), settings, photos, folder)

    print_figures({**lesson.fields, "output": str(output)}, lesson.lines, as_json)
    if report:
        _write_report(report, lesson, source, output)
    logger.info("wrote %s; use it with: classify -m %s PHOTO", output, shlex.quote(str(output)))
    return 1 if lesson.evaluation.failed or photos.unmatched else 0


class _Lesson(NamedTuple):
    """Holds what there is to say of a new model, whichever kind it is."""

    fields: dict[str, Any]
    lines: list[str]
    method: list[str]
    lists: dict[str, list[str]]
    evaluation: "Evaluation"
    classifier: "Classifier"


def _learn_classes(base: "ModelSpec", settings: "Settings", photos: "TrainingSet", folder: ModelFolder) -> _Lesson:
    from ..models.derived.backbones import with_broad_embedding
    from ..models.derived.new_head import write_with_new_head
    from ..models.derived.store import check_unchanged
    from ..tools.training.trainer import learn
    from ..tools.training.training_lines import accuracy_lines, describe_learnt, doubts_about

    broad = with_broad_embedding(base, settings.cache_dir)
    classifier, embedded = _embed(broad, settings, [*photos.learning, *photos.testing])
    learnt = learn(classifier, photos, embedded, layers=1 if broad is base else 2)
    check_unchanged(broad, settings.cache_dir)
    folder.write(partial(write_with_new_head, broad, learnt.head))
    accuracy, *caveats = accuracy_lines(learnt)
    method = [f"Its accuracy is {accuracy}.", *caveats]
    return _Lesson(learnt.to_dict(), describe_learnt(learnt), method, doubts_about(learnt), learnt.held_out, classifier)


def _learn_normal(base: "ModelSpec", settings: "Settings", photos: "TrainingSet", folder: ModelFolder) -> _Lesson:
    from ..models.derived.patch_bank import with_patches_as_embedding, write_with_bank
    from ..models.derived.store import check_unchanged
    from ..tools.training.anomaly import learn_normal, photos_for_the_bank, photos_to_try
    from ..tools.training.training_lines import describe_normal_model, findings_of, threshold_lines

    patches, width = with_patches_as_embedding(base, settings.cache_dir)
    classifier, embedded = _embed(patches, settings, photos_for_the_bank(photos))
    with progress_bar(len(photos_to_try(photos)), "Testing") as report_progress:
        learnt = learn_normal(classifier, photos, embedded, width, report_progress)
    check_unchanged(base, settings.cache_dir)
    folder.write(partial(write_with_bank, base, learnt.bank))
    threshold, *caveats = threshold_lines(learnt)
    method, lines = [f"Its threshold is set {threshold}.", *caveats], describe_normal_model(learnt)
    return _Lesson(learnt.to_dict(), lines, method, findings_of(learnt), learnt.evaluation, classifier)


def _embed(spec: "ModelSpec", settings: "Settings", paths: list[str]) -> tuple["Classifier", "Embedded"]:
    """Return the embeddings and the classifier that made them, which stays open until the command ends."""
    from ..classifier import Classifier
    from ..engine.local import MANY_IMAGES
    from ..tools.training.embeddings import embed

    classifier = Classifier.from_settings(settings, "many" if len(paths) >= MANY_IMAGES else "few", spec)
    click.get_current_context().with_resource(classifier)
    with progress_bar(len(paths), "Embedding") as report_progress:
        return classifier, embed(classifier, settings, paths, report_progress)


def _write_report(path: Path, lesson: _Lesson, source: Path, output: Path) -> None:
    from ..tools.evaluation.report import Account, render_report

    if not lesson.evaluation.scored:
        logger.warning("%s is not written, since no photo could be held out", path)
        return
    method = [f"It was learnt on the base {lesson.evaluation.model}.", *lesson.method]
    account = Account(f"What {output.resolve().name} has learnt", method, lesson.lists)
    write_text(path, render_report(lesson.evaluation, str(source), lesson.classifier, account))
    logger.info("wrote %s", path)
