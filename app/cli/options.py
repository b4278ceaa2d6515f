"""The options shared by every subcommand that loads a model."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from click import Choice

from ..heads.registry import FLAGS

Command = Callable[..., int]

RESULT_OPTIONS = ("top_k", "min_score", *FLAGS)
"""These model options only say what goes into each photo's result."""


def option(*names: str, **attributes: Any) -> Callable[[Command], Command]:
    """Declare an option that is not a config key. Its variable is named like CLASSIFY_FILES_FROM for --files-from."""
    flag = next(name for name in names if name.startswith("--"))
    return click.option(*names, envvar=f"CLASSIFY_{flag[2:].upper().replace('-', '_')}", **attributes)


def section(title: str) -> Callable[[Command], Command]:
    """Put the options below this decorator, as far as the next section, under `title` in the help."""

    def add_title(command: Command) -> Command:
        for parameter in vars(command)["__click_params__"]:
            vars(parameter).setdefault("section", title)
        return command

    return add_title


def is_typed(name: str) -> bool:
    """Return whether a parameter stands on the command line. A variable may be meant for other commands."""
    return click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE


def _set_zip_encoding(context: click.Context, parameter: click.Parameter, name: str | None) -> None:
    # The variable reaches every process that reads the archive.
    if name is not None:
        from ..sources.archives.zip_names import ENCODING_VARIABLE, checked_encoding

        os.environ[ENCODING_VARIABLE] = checked_encoding(name)


zip_encoding_option = option(
    "--zip-encoding",
    metavar="NAME",
    callback=_set_zip_encoding,
    expose_value=False,
    help="The code page of the names in a zip that does not state it, such as cp932, gbk or cp866.",
)


def _top_k(value: str) -> int:
    """Check it here, so that the error names the flag and not the config's key."""
    from ..config.settings import read_top_k

    try:
        return read_top_k(value)
    except ValueError as error:
        raise click.BadParameter(f"{error} (got {value!r})") from None


_MODEL_OPTIONS = (
    section("The model"),
    click.option(
        "-m",
        "--model",
        metavar="MODEL",
        help="An .onnx file, a model folder, or a Hugging Face id.  [default: microsoft/resnet-50]",
    ),
    click.option(
        "--classes",
        metavar="A,B|FILE",
        help="Choose among your own names, with no training. The default model is then google/siglip-base-patch16-224.",
    ),
    click.option(
        "--prompt",
        metavar="TEXT",
        help="The sentence that each of --classes goes into.  [default: This is a photo of {}.]",
    ),
    click.option(
        "--labels",
        metavar="FILE",
        multiple=True,
        help="A file with the name of each class, in the model's order. For several outputs, repeat it as OUTPUT=FILE.",
    ),
    click.option("--output-name", metavar="A,B", help="Which of the model's outputs hold class scores to read."),
    click.option(
        "--activation",
        metavar="softmax|sigmoid|none",
        multiple=True,
        help="How to turn outputs into scores. For one of several outputs, write it as OUTPUT=sigmoid.",
    ),
    click.option(
        "--input",
        "inputs",
        metavar="NAME=VALUE",
        multiple=True,
        help="A JSON value for a model input other than the photo. Repeatable.",
    ),
    section("What each result holds"),
    click.option(
        "-k", "--top-k", type=_top_k, metavar="N|all", help="How many labels to show for each image.  [default: 5]"
    ),
    click.option(
        "--min-score",
        type=float,
        metavar="X",
        help="Leave out labels that score below X, such as 0.35. With -k all, this gives every tag that applies.",
    ),
    *(
        click.option("--{0}/--no-{0}".format(name.replace("_", "-")), default=None, help=f"Also give {head.gives}.")
        for name, head in FLAGS.items()
    ),
    section("How photos are prepared"),
    click.option(
        "--recipe",
        metavar="NAME|FILE",
        help="How to resize and normalise photos, in place of the model's own way: a TOML file, or one of basic, "
        "imagenet, inception, caffe, pixels, bgr, clip and wd14.",
    ),
    click.option(
        "--region",
        metavar="L,T,R,B",
        help="Use only this part of each upright photo, in fractions: 0.5,0,1,1 is the right half.",
    ),
    click.option(
        "--bit-depth", type=int, metavar="N", help="How many bits of 16-bit photos the camera uses, such as 10 or 12."
    ),
    click.option(
        "--reduced-decode/--full-decode",
        default=None,
        help="Decode large JPEGs at a smaller scale, which is faster (the default), or in full, which is exact.",
    ),
    section("How the model runs"),
    click.option(
        "--providers",
        metavar="A,B",
        help="Where to run the model; the first that works is used.  [default: tensorrt,cuda,cpu]",
    ),
    click.option(
        "--precision",
        type=Choice(["fp16", "bf16", "fp32"]),
        help="By default, the fastest that gives the answers of fp32. fp16 is for a GPU, and bf16 for the CPU.",
    ),
    click.option(
        "--decoder",
        type=Choice(["auto", "cpu", "cuda"]),
        help="Where to decode JPEGs when the model is on a GPU.",
    ),
    click.option("--config", metavar="FILE", help="Read settings from this TOML file. Options given here win."),
)


def model_options(command: Command) -> Command:
    """Add the model options to `command`, which is called with `settings` in their place.

    The command's own options that are config keys (`--port`, say) go into `settings` too, if it does not name
    them as parameters. With `**others`, it gets them all instead. A parameter `flags` gets what `settings` was made
    from.
    """
    parameters = inspect.signature(command).parameters
    takes_the_rest = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    @functools.wraps(command)
    def with_settings(**given: Any) -> int:
        from ..config.settings_loader import load_settings, parse_inputs

        keys = model_keys if takes_the_rest else given.keys() - parameters.keys()
        flags = {key: given.pop(key) for key in keys}
        if positional := flags.pop("model_argument", None):
            if flags["model"] not in (None, positional):
                raise click.UsageError("two different models are named; give one, as an argument or with --model")
            flags["model"] = positional
        flags["inputs"] = parse_inputs(flags["inputs"]) or None
        flags |= {key: _one_or_by_output(key, flags[key]) for key in ("labels", "activation")}
        return command(settings=load_settings(**flags), **given, **({"flags": flags} if "flags" in parameters else {}))

    declared = vars(with_settings).setdefault("__click_params__", [])
    below = len(declared)
    for add in reversed(_MODEL_OPTIONS):
        add(with_settings)
    model_keys = {parameter.name for parameter in declared[below:]}
    return with_settings


def model_options_but(
    *unused: str, unlisted: Sequence[str] = (), helps: Mapping[str, str] | None = None, **fixed: str
) -> Callable[[Command], Command]:
    """Add the model options, but refuse those that would do nothing, and leave them out of the help.

    One that is `fixed` may still be given with the value that the command always uses. One that is
    `unlisted` works, but is left out of the help, since the command has its own name for it. `helps` rewords the help.
    """
    refused = dict.fromkeys(unused) | fixed

    def add_options(command: Command) -> Command:
        command = model_options(command)
        for parameter in vars(command)["__click_params__"]:
            if parameter.name in refused:
                parameter.callback = functools.partial(_refuse_unused, refused[parameter.name])
            parameter.hidden = parameter.name in (*refused, *unlisted)
            parameter.help = (helps or {}).get(parameter.name, parameter.help)
        return command

    return add_options


def _refuse_unused(fixed: str | None, context: click.Context, parameter: click.Parameter, value: object) -> object:
    if value not in (None, (), fixed):
        flag = parameter.secondary_opts[-1] if value is False else parameter.opts[-1]
        fault = f"is always {fixed}" if fixed else "does nothing"
        raise click.UsageError(f"{flag} {fault} in `{context.command_path}`; leave it out.", context)
    return value


def _one_or_by_output(key: str, given: tuple[str, ...]) -> str | dict[str, str] | None:
    from ..config.settings_loader import parse_by_output

    values = list(dict.fromkeys(given))
    if len(values) < 2:
        return values[0] if values else None
    if not any("=" in value for value in values):
        raise click.UsageError(
            f"--{key} is given as both {values[0]!r} and {values[1]!r}; keep one, or for several outputs write "
            f"--{key} OUTPUT=VALUE."
        )
    return parse_by_output(key, values)
