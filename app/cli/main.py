"""Runs a command, and turns our errors into a message and an exit status."""

import contextlib
import errno
import gc
import os
import sys
import threading

import click

from ..core.user_text import printable
from ..errors import ClassifyError
from ..serving.logs import configure_logging
from .group import Commands

# Whatever writes a file words its own errors, so these come from standard output.
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO)


def main() -> None:
    # Imports and long jobs make many objects and few cycles, so most collections would find nothing.
    gc.set_threshold(100_000)
    # Otherwise pydantic reads the metadata of every installed package to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    if sys.stdout is None:
        _discard_stdout()  # Otherwise the next file to be opened would become standard output.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    configure_logging("plain", ours_only=True)
    try:
        # Click reads sys.argv itself, since only then does it expand *.jpg on Windows.
        status = Commands().main(None, "classify", standalone_mode=False, help_option_names=["-h", "--help"])
        _flush_stdout()
    except click.ClickException as error:
        error.show()
        status = 2
    except ClassifyError as error:
        print(f"error: {printable(error.message)}", file=sys.stderr)
        status = 2
    except (click.Abort, KeyboardInterrupt):
        status = 130
        _exit_if_a_model_is_loading(status)
    except BrokenPipeError:
        _discard_stdout()  # The reader has left.
        status = 0
    except OSError as error:
        if error.filename or error.errno not in _WRITE_ERRORS:
            raise
        _discard_stdout()
        print(f"error: cannot write to standard output: {error.strerror}", file=sys.stderr)
        status = 2
    gc.freeze()  # This skips the garbage collections at exit.
    sys.exit(status or 0)


def _flush_stdout() -> None:
    if sys.stdout:
        sys.stdout.flush()


def _discard_stdout() -> None:
    """Point standard output at the null device, so that Python's own flush at exit cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _exit_if_a_model_is_loading(status: int) -> None:
    """Exit at once if a model is loading, since its thread cannot be stopped and would abort a normal shutdown."""
    if any(thread.name == "classify-model" for thread in threading.enumerate()):
        with contextlib.suppress(OSError):
            _flush_stdout()
        os._exit(status)
