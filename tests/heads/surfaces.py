"""The command and the server, called in this process to spare their start-up."""

import contextlib
from functools import partial

from starlette.testclient import TestClient

from app.api import create_server_app
from app.cli.group import Commands
from app.config.loader import load_settings
from app.serving.embedded import embedded_service


def classify(*arguments):
    """The exit status. Our errors are raised."""
    return Commands().main([*map(str, arguments)], "classify", standalone_mode=False)


@contextlib.contextmanager
def client_of(**options):
    with TestClient(create_server_app(partial(embedded_service, load_settings(**options)))) as client:
        yield client
