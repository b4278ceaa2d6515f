"""`classify PATH...`: the main command."""

import json
import sys
from typing import TYPE_CHECKING

import click

from ..jobs.walk import walk
from .options import model_options
from .terminal import printable

if TYPE_CHECKING:
    from ..config import Settings


@click.command()
@click.argument("paths", nargs=-1, metavar="PATH...", required=True)
@model_options
@click.option("--json", "as_json", is_flag=True, envvar="CLASSIFY_JSON", help="Print one JSON result a line.")
@click.version_option(package_name="onnx-classify", message="%(package)s %(version)s")
def command(settings: "Settings", paths: tuple[str, ...], as_json: bool) -> int:
    """Label photos. A PATH is a file, a folder, or - for standard input."""
    from ..classifier import Classifier, Source

    found = list(walk(paths))
    images = (Source("-", sys.stdin.buffer.read()) if path == "-" else path for path in found)
    status = 0
    with Classifier.from_settings(settings, workload="few" if len(found) < 64 else "many") as classifier:
        for result in classifier.classify_many(images):
            status |= result.error is not None
            if as_json:
                print(json.dumps(result.to_dict()))
            elif result.error:
                print(printable(f"error: {result.source}: {result.error.message}"), file=sys.stderr)
            else:
                print(printable(f"{result.source}  ({result.model} on {result.provider})"))
                for prediction in result.predictions:
                    print(f"  {prediction.score:7.2%}  {printable(prediction.label)}")
                if result.logits is not None:
                    print(f"  logits: {result.logits}")
    return status
