"""`classify doctor`: what is installed, what works, and how to fix the rest."""

import logging
from collections.abc import Iterator

import click

from ..config.settings import Settings
from ..version import PACKAGE
from .diagnosis import diagnose
from .figures import gain_lines, print_figures
from .installation import Findings, installation_lines
from .options import RESULT_OPTIONS, is_typed, model_options_but, option

_NEED_NO_MODEL = {"providers", "decoder", "config", "as_json"}


@click.command()
@option("--json", "as_json", is_flag=True, help="Print the findings as one JSON object.")
@model_options_but(*RESULT_OPTIONS)
def command(settings: Settings, as_json: bool) -> int:
    """Check which providers (TensorRT, CUDA, the CPU) work on this machine, and say how to fix those that do not.

    Each is tried with a tiny test model. Add --model to see how your own model will run. The exit status is 2 if none
    of the --providers works, or that model does not load.

    \b
      classify doctor
      classify doctor -m my-model
    """
    for_a_model = click.get_current_context().params.keys() - _NEED_NO_MODEL
    if "model" not in settings.models[0].model_fields_set and any(map(is_typed, for_a_model)):
        raise click.UsageError(
            "the test model takes only --providers and --decoder; add --model, or leave the rest out."
        )
    # The findings say all that the log would.
    logging.getLogger(PACKAGE).setLevel(logging.ERROR)
    findings = diagnose(settings)
    print_figures(findings, (f"{title:<24}{text}".rstrip(" ") for title, text in _lines(findings)), as_json)
    return 0 if findings["in_use"] else 2


def _lines(found: Findings) -> Iterator[tuple[str, str]]:
    yield from installation_lines(found)
    for index, path in enumerate(found["loaded"]):
        yield "" if index else "Really loaded", path
    yield "", ""
    for rung, trial in found["providers"].items():
        yield rung, "works" if trial["works"] else f"does not work: {trial['reason']}"
    if in_use := found["in_use"]:
        manner = f" in {in_use['precision']}" if in_use["model"] else ""
        manner += ", on the tuned path" if in_use["tuned"] else ""
        yield "", ""
        yield "In use", f"{in_use['model'] or 'models'} will run on {in_use['provider']}{manner}"
        for rung, reason in in_use["passed_over"].items():
            if found["providers"][rung]["works"]:
                yield f"Not on {rung}", reason
        yield "JPEG decoder", in_use["decoder"]
        if in_use["model"]:
            yield from gain_lines(in_use["gains"])
        yield from (("Note", note) for note in in_use["notes"])
    yield from (("Advice", advice) for advice in found["advice"])
    yield from (("Problem", problem) for problem in found["problems"])
