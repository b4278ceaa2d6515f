"""The options shared by every subcommand that loads a model."""

import functools
from collections.abc import Callable
from typing import Any

import click

_MODEL_OPTIONS = (
    click.option("-m", "--model", help="An .onnx file, a model folder, or a Hugging Face id with optional @revision."),
    click.option("--labels", metavar="FILE", help="Class names."),
    click.option("--recipe", metavar="basic|FILE", help="Preprocessing, in place of the model's own."),
    click.option("--precision", type=click.Choice(["fp16", "fp32"]), help="Precision on a GPU."),
    click.option("--config", metavar="FILE", help="A TOML config file."),
    click.option("--providers", metavar="A,B", help="The ladder; only these are used.  [default: tensorrt,cuda,cpu]"),
    click.option("--input", "inputs", metavar="NAME=VALUE", multiple=True, help="A further model input, as JSON."),
    click.option("--activation", type=click.Choice(["softmax", "sigmoid", "none"]), help="How outputs become scores."),
    click.option("--output-name", metavar="NAME", help="Which output to read, if the model has several."),
    click.option("--decoder", type=click.Choice(["auto", "cpu"]), help="cpu gives repeatable scores on a GPU."),
    click.option("--reduced-decode/--full-decode", default=None, help="Decode large JPEGs at reduced scale (default)."),
    click.option("-k", "--top-k", type=click.IntRange(min=1), metavar="N", help="Labels an image.  [default: 5]"),
    click.option("--logits/--no-logits", default=None, help="Add the model's raw output to each result."),
)


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the model options, and calls `command` with `settings` in their place.

    The command's own options that are config keys (`--port`, say) go into `settings` too, if it does not name
    them as parameters.
    """
    code = command.__code__
    own = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

    @functools.wraps(command)
    def with_settings(**given: Any) -> Any:
        from ..config.loader import load_settings, parse_inputs

        flags = {key: value for key, value in given.items() if key not in own}
        if positional := flags.pop("model_argument", None):
            if flags["model"] not in (None, positional):
                raise click.UsageError("name the model once, as an argument or with --model")
            flags["model"] = positional
        flags["inputs"] = parse_inputs(flags["inputs"]) or None
        return command(settings=load_settings(**flags), **{key: given[key] for key in own & given.keys()})

    decorated: Callable[..., Any] = with_settings
    for option in reversed(_MODEL_OPTIONS):
        decorated = option(decorated)
    return decorated
