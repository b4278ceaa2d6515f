"""The command and the server, called in this process to spare their start-up."""

import contextlib

from starlette.testclient import TestClient

from app.api import create_app
from app.cli.group import Commands


def classify(*arguments):
    """The exit status. Our errors are raised."""
    return Commands().main([*map(str, arguments)], "classify", standalone_mode=False)


@contextlib.contextmanager
def client_of(**options):
    with TestClient(create_app(**options)) as client:
        yield client
