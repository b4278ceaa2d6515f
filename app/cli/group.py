"""Which command a command line asks for. To add one, write its module and list it here."""

import importlib
import os

import click

# Each is a module here with a `command`, imported only when it is asked for, so that --help stays quick.
COMMANDS = {
    "serve": "Run an HTTP server that labels photos.",
    "doctor": "Check the GPU and its libraries, and say how to fix them.",
    "pull": "Download a model now, or copy it for an offline machine.",
    "bench": "Measure each provider's speed and agreement on this machine.",
    "eval": "Measure a model's accuracy on your labelled photos.",
    "learn": "Make a model of your own classes from a few photos of each.",
    "quantize": "Make a smaller int8 model that is faster on a CPU.",
}
# Earlier releases classified a file or folder of such a name, and scripts may rely on that.
PATH_COMES_FIRST = {"learn", "bench"}

_EPILOG = """\b
Other commands, each with its own --help:
{}

To label a folder named like a command, write it as ./eval. Options can also be set by environment variables, such as
CLASSIFY_MODEL for --model. Exit status: 0 if every photo was labelled, 1 if some failed, 2 for a problem with the
options, config, model or provider.
"""


class Commands(click.Group):
    """A command line that does not start with a command's name goes whole to `run`."""

    def get_command(self, ctx: click.Context | None, cmd_name: str) -> click.Command:
        command: click.Command = importlib.import_module(f".{cmd_name}", __package__).command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] in COMMANDS:
            if not (args[0] in PATH_COMES_FIRST and os.path.exists(args[0])):
                return super().parse_args(ctx, args)
            click.echo(f"classifying ./{args[0]}; for the {args[0]} command, run this from another folder", err=True)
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
            return 0  # the reader has all it wants; Click would make this status 1
