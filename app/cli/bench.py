"""`classify bench`: each provider's speed and agreement on this machine, with what a bug report needs."""

import math
from collections.abc import Iterator
from typing import Any

import click

from ..config.settings import Settings
from ..core.user_text import count_of
from ..heads.registry import FLAGS
from .figures import gain_lines, print_figures
from .installation import describe_installation, installation_lines
from .options import model_options_but, option

_ROW = "{:<10}{:<11}{:<14}{:>10}{:>12}{:>11}"


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False))
@option(
    "--seconds",
    type=click.FloatRange(0.1, 600),
    default=3,
    show_default=True,
    metavar="N",
    help="How long to time each provider.",
)
@option("--json", "as_json", is_flag=True, help="Print the results as one JSON object.")
@model_options_but("min_score", *FLAGS, "labels")
def command(settings: Settings, folder: str | None, seconds: float, as_json: bool) -> int:
    """Measure how fast each provider labels photos here, and whether it agrees with the CPU.

    It uses up to 500 photos from FOLDER, or JPEGs of its own. The output has the versions that a bug report needs.
    If TensorRT is installed, its engine is built first, which takes minutes. The exit status is 2 if no provider works.

    \b
      classify bench
      classify bench photos/ -m my-model --seconds 10
    """
    from ..backends.rungs import check_providers
    from ..engine.speed import sample_jpegs
    from ..models.model_loader import load_model
    from ..tools.evaluation.rung_speeds import COMPARED_PHOTOS, Bench
    from ..tools.evaluation.seen_photos import failures_to_json

    if math.isnan(seconds):
        raise click.BadParameter("give a number", param_hint="--seconds")
    check_providers(settings.models[0])
    spec = load_model(settings.models[0], settings.cache_dir)
    bench = Bench(settings, spec, seconds)
    images = bench.read(folder) if folder else sample_jpegs()
    found: dict[str, Any] = {
        "version": 1,
        "model": spec.name,
        "images": len(images),
        "mean_bytes": sum(map(len, images)) // len(images),
        "compared_images": min(len(images), COMPARED_PHOTOS),
        "rungs": bench.run(images),
        "failed": failures_to_json(bench.failed),
        "installation": describe_installation(),
    }
    print_figures(found, _lines(found), as_json)
    return 0 if any("error" not in rung for rung in found["rungs"]) else 2


def _lines(found: dict[str, Any]) -> Iterator[str]:
    yield from (f"{title:<24}{text}" for title, text in installation_lines(found["installation"]))
    yield f"{'Model':<24}{found['model']}"
    yield f"{'Photos':<24}{count_of(found['images'], 'photo')}, {found['mean_bytes'] / 1000:,.0f} kB on average"
    yield ""
    yield _ROW.format("provider", "precision", "decoder", "images/s", "one image", "agreement")
    for rung in found["rungs"]:
        if "error" in rung:
            yield f"{rung['provider']:<10}does not work: {rung['error']}"
            continue
        speed = f"{rung['images_per_second']:,.{int(rung['images_per_second'] < 100)}f}"
        figures = (speed, f"{rung['latency_ms']:,.1f} ms", f"{rung['agreement']:.0%}")
        yield _ROW.format(rung["provider"], rung["precision"], rung["decoder"], *figures)
        yield from (f"{'':<10}{title.lower()} {text}" for title, text in gain_lines(rung["gains"]))
        yield from (f"{'':<10}{note}" for note in rung["notes"])
    if any("error" not in rung for rung in found["rungs"]):
        yield ""
        yield f"Agreement is with the CPU's top label, on {count_of(found['compared_images'], 'photo')}."
