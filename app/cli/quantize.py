"""`classify quantize` makes an int8 model, which it calibrates and checks on the user's photos."""

import logging
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import ConfigError, ModelError
from .destinations import ModelFolder, keep_original
from .figures import print_figures
from .options import RESULT_OPTIONS, model_options_but, option
from .progress import progress_bar

if TYPE_CHECKING:
    from ..config.settings import Settings
    from ..tools.quantization.quantizer import Comparison

logger = logging.getLogger(__name__)

FEW_HELD_OUT = 100
_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@option("-o", "--output", required=True, metavar="DIR", type=_FOLDER, help="The folder to write the int8 model to.")
@option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    default=0.95,
    show_default=True,
    metavar="FRACTION",
    help="Write the int8 model only if it gives the original's best label for this share of the photos.",
)
@option("--overwrite", is_flag=True, help="Replace the model in the --output folder. Its other files stay.")
@option("--json", "as_json", is_flag=True, help="Print the comparison as one JSON object.")
@model_options_but(*RESULT_OPTIONS, providers="cpu", precision="fp32", decoder="cpu")
def command(
    settings: "Settings", folder: Path, output: Path, min_agreement: float, overwrite: bool, as_json: bool
) -> int:
    """Make an int8 copy of a model, which is smaller and runs faster on a CPU.

    FOLDER holds a few hundred photos like those that the model will see. They need no labels. Some calibrate the
    copy, and the others check it against the original.

    \b
      classify quantize photos/ -m my-model --output my-model-int8
    """
    from ..backends.rungs import check_providers
    from ..models.folder import write_model_folder
    from ..models.model_loader import load_model
    from ..tools.quantization.quantizer import Quantizer

    destination = click.get_current_context().with_resource(ModelFolder(output, overwrite))
    check_providers(settings.models[0])
    spec = load_model(settings.models[0], settings.cache_dir)
    keep_original(spec, settings.models[0].model, output)
    quantizer = click.get_current_context().with_resource(closing(Quantizer(spec, settings, progress_bar)))
    split = quantizer.split(folder)
    try:
        with tempfile.TemporaryDirectory(prefix="classify-int8-") as scratch:
            int8 = quantizer.calibrate(split, Path(scratch))
            comparison = quantizer.compare(int8, split)
            passed = comparison.agreement.value >= min_agreement
            if passed:
                destination.write(partial(write_model_folder, int8))
    except OSError as error:
        raise ConfigError(
            f"cannot write scratch files in {tempfile.gettempdir()}: {error.strerror or error}; "
            "set TMPDIR to a folder with room for a few copies of the model"
        ) from None

    fields = {"version": 1, "model": spec.name, "output": str(output) if passed else None}
    print_figures(fields | comparison.to_dict(), _lines(comparison), as_json)
    if not passed:
        raise ModelError(
            f"only {comparison.agreement.value:.1%} of top-1 answers are unchanged, below --min-agreement "
            f"{min_agreement}, so nothing was written; keep the original, or accept a lower --min-agreement"
        )
    if len(split.held_out) < FEW_HELD_OUT:
        logger.warning("%d photos are too few to be sure of the agreement; use a few hundred", len(split.held_out))
    if comparison.speedup < 1:
        logger.warning("the int8 model is slower than the original on this CPU")
    logger.info("wrote %s; it is made for the CPU, so run it with: classify -m %s --providers cpu", output, output)
    return 1 if split.failed else 0


def _lines(comparison: "Comparison") -> list[str]:
    split, original, int8 = comparison.split, comparison.original, comparison.int8
    duplicates = f", {split.duplicates:,} duplicates left out" if split.duplicates else ""
    return [
        f"photos     {len(split.calibration)} to calibrate, {len(split.held_out):,} others to compare{duplicates}",
        f"agreement  {comparison.agreement} of top-1 answers unchanged",
        f"speed      {original.images_per_second:,.1f} to {int8.images_per_second:,.1f} images/s "
        f"({comparison.speedup:.2f}x), the model alone on this CPU",
        f"size       {original.bytes / 1e6:,.1f} to {int8.bytes / 1e6:,.1f} MB ({int8.bytes / original.bytes:.0%})",
    ]
