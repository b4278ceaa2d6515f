"""`classify pull` does now whatever would make the first real run wait."""

import logging
from functools import partial
from pathlib import Path

import click

from ..config.settings import Settings
from ..errors import ConfigError
from .destinations import ModelFolder
from .options import RESULT_OPTIONS, is_typed, model_options_but

logger = logging.getLogger(__name__)


@click.command()
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option("--output", type=click.Path(path_type=Path), metavar="DIR", help="Also copy it to DIR, for offline use.")
@click.option("--overwrite", is_flag=True, help="Replace the model in the --output folder. Its other files stay.")
@model_options_but(*RESULT_OPTIONS)
def command(settings: Settings, output: Path | None, overwrite: bool) -> int:
    """Download a model and get it ready, so that later runs start at once.

    This converts it to ONNX if need be, checks that it runs here, and builds its engine if TensorRT is installed.

    \b
      classify pull
      classify pull google/vit-base-patch16-224 --output vit
    """
    from ..backends.rungs import check_providers
    from ..classifier import Classifier
    from ..models.derived.store import check_unchanged
    from ..models.folder import write_model_folder
    from ..models.model_loader import load_model

    if output and len(settings.models) > 1:
        raise ConfigError("--output takes one model, and the config file has several; name the one to write")
    if is_typed("overwrite") and not output:
        raise click.UsageError("--overwrite needs a folder to write; add --output DIR, or leave it out.")
    folder = click.get_current_context().with_resource(ModelFolder(output, overwrite)) if output else None
    for model in settings.models:
        check_providers(model)
        # A model without a head is pulled as well, to be a base for `learn`.
        spec = load_model(model, settings.cache_dir, refresh=True, needs_head=False)
        with Classifier.from_settings(settings.with_model(model), "many", spec, retries=True) as classifier:
            status = classifier.engine.status()
        logger.info("%s is ready, and runs on %s in %s", spec.name, status.provider, status.precision)
        if folder:
            check_unchanged(spec, settings.cache_dir)
            folder.write(partial(write_model_folder, spec))
        click.echo(output or spec.path)
    return 0
