"""`classify PATH...`: the main command's options. `job` does the work."""

import re
from typing import TYPE_CHECKING

import click

from ..version import VERSION
from .options import model_options

if TYPE_CHECKING:
    from ..config.settings import Settings

_RAY_ADDRESS = re.compile(r"auto|local|ray://.*|[^/\\]+:\d+")
_EPILOG = """\b
Other commands, each with its own --help:
  classify serve            Answer over HTTP.
  classify doctor           Show which providers work, and how to fix the rest.
  classify pull [MODEL]     Fetch, convert and cache a model.
  classify eval FOLDER      Measure a model on labelled photos.
  classify quantize FOLDER  Make an int8 model.

A folder named like one of these is written ./eval. An option's variable is its name in capitals, such as
CLASSIFY_MODEL. Exit status: 0 all done, 1 some image failed, 2 usage, config, model or provider error.
"""


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Left alone, `--ray photos/` would take the folder for the address.
        options = args[: args.index("--")] if "--" in args else args
        if "--ray" in options:
            after = options.index("--ray") + 1
            if not (after < len(args) and _RAY_ADDRESS.fullmatch(args[after])):
                args = [*args[:after], "local", *args[after:]]
        return super().parse_args(ctx, args)


@click.command(cls=_Command, epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("paths", nargs=-1, metavar="PATH...")
@model_options
@click.option("--json", "as_json", is_flag=True, envvar="CLASSIFY_JSON", help="Print one JSON result a line.")
@click.option("-o", "--output", metavar="FILE", envvar="CLASSIFY_OUTPUT", help="Write .jsonl, .csv or .parquet.")
@click.option("--overwrite", is_flag=True, envvar="CLASSIFY_OVERWRITE", help="Replace the output if it exists.")
@click.option("--resume", is_flag=True, envvar="CLASSIFY_RESUME", help="Add the rows that the output lacks.")
@click.option("--files-from", metavar="LIST", envvar="CLASSIFY_FILES_FROM", help="More paths, one a line; - is stdin.")
@click.option("--save-input", metavar="DIR", envvar="CLASSIFY_SAVE_INPUT", help="Save the pictures that the model saw.")
@click.option("--ray", metavar="[ADDRESS]", envvar="CLASSIFY_RAY", help="Run on Ray: local (default), auto, HOST:PORT.")
@click.version_option(VERSION, message="onnx-classify %(version)s")
def command(
    settings: "Settings",
    paths: tuple[str, ...],
    as_json: bool,
    output: str | None,
    overwrite: bool,
    resume: bool,
    files_from: str | None,
    save_input: str | None,
    ray: str | None,
) -> int:
    """Label photos. A PATH is a file, a folder (searched recursively), or - for standard input.

    \b
      classify photo.jpg
      classify photos/ -o results.csv
      classify -m model.onnx --labels labels.txt photo.jpg
    """
    if not (paths or files_from):
        raise click.UsageError("name a photo or a folder, as in `classify photo.jpg`.")
    if [*paths, files_from].count("-") > 1:
        raise click.UsageError("standard input (-) can be read only once.")
    if overwrite and resume:
        resume, overwrite = _flag_over_variable("resume", "overwrite")
    if not output and (_typed("resume") or _typed("overwrite")):
        raise click.UsageError(f"--{'resume' if resume else 'overwrite'} needs an output; add -o FILE.")
    if ray and not _RAY_ADDRESS.fullmatch(ray):
        raise click.UsageError(f"the Ray address {ray!r} is not local, auto or HOST:PORT.")
    if ray and "-" in paths:
        raise click.UsageError("Ray's workers cannot read standard input; name files or folders.")
    from .job import Job

    job = Job(settings, as_json=as_json, save_input=save_input, ray_address=ray)
    if output:
        return job.write(paths, files_from, output, overwrite=overwrite, resume=resume)
    try:
        return job.print(paths, files_from)
    except BrokenPipeError:
        return 0  # the reader has all it wants; Click would make this status 1


def _typed(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE


def _flag_over_variable(one: str, other: str) -> tuple[bool, bool]:
    if _typed(one) == _typed(other):
        raise click.UsageError(f"choose one of --{one} and --{other}.")
    return _typed(one), _typed(other)
