"""Finds the command that a command line asks for. To add one, write its module and list it here."""

import copy
import importlib
from collections.abc import Mapping
from typing import Any

import click

# Each is a module here with a `command`, imported only when it is asked for, so that --help stays quick.
COMMANDS = {
    "serve": "Run an HTTP server that labels photos.",
    "doctor": "Check the GPU and its libraries, and say how to fix them.",
    "pull": "Download a model now, or copy it for an offline machine.",
    "bench": "Measure each provider's speed and agreement on this machine.",
    "eval": "Measure a model's accuracy on your labelled photos.",
    "learn": "Make a model of your own classes from a few photos of each.",
    "search": "Find photos by words or by an example, or find copies.",
    "quantize": "Make a smaller int8 model that is faster on a CPU.",
}

_EPILOG = """\b
Other commands, each with its own --help:
{}

To label a folder named like a command, write it as ./eval. Options can also be set by environment variables, such as
CLASSIFY_MODEL for --model. Exit status: 0 if every photo was labelled, 1 if some failed, 2 for a problem with the
options, config, model or provider.
"""


class _OneValueOption(click.Option):
    """This option refuses two different values, of which Click would keep the last without a word."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        collecting = copy.copy(self)
        collecting.multiple = True
        click.Option.add_to_parser(collecting, parser, ctx)

    def consume_value(self, ctx: click.Context, opts: Mapping[str, Any]) -> tuple[Any, click.core.ParameterSource]:
        if self.name in opts:
            first, *others = dict.fromkeys(opts[self.name])
            if others and self.secondary_opts:
                raise click.UsageError(f"{self.opts[-1]} and {self.secondary_opts[-1]} are both given; keep one.", ctx)
            if others:
                raise click.UsageError(f"{self.opts[-1]} is given as both {first!r} and {others[0]!r}; keep one.", ctx)
            opts = {**opts, self.name: first}
        return super().consume_value(ctx, opts)


class SectionedCommand(click.Command):
    """The help of this command lists its options under the titles that `options.section` gave them."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                title = "Other" if "--help" in parameter.opts else getattr(parameter, "section", "Options")
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class Commands(click.Group):
    """A command line that does not start with a command's name goes whole to `run`."""

    def get_command(self, ctx: click.Context | None, cmd_name: str) -> click.Command:
        command: click.Command = importlib.import_module(f".{cmd_name}", __package__).command
        # The classes are set here so that they hold for every command and option, however it was declared.
        if type(command) is click.Command:
            command.__class__ = SectionedCommand
        for parameter in command.params:
            if type(parameter) is click.Option and not parameter.multiple:
                parameter.__class__ = _OneValueOption
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] in COMMANDS:
            if any(arg.startswith(("rtsp://", "rtsps://")) for arg in args):  # Later errors would show its password.
                raise click.UsageError(f"classify {args[0]} takes no live stream; record it to a file first.")
            return super().parse_args(ctx, args)
        ctx.command = self.get_command(ctx, "run")
        ctx.command.epilog = _EPILOG.format(
            "\n".join(f"  classify {name:<10}{text}" for name, text in COMMANDS.items())
        )
        ctx.allow_interspersed_args = True
        return ctx.command.parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx) if ctx.command is self else ctx.command.invoke(ctx)
        except BrokenPipeError:
            return 0  # The reader has all that it wants. Click would make this status 1.
