"""The `classify serve` command."""

import asyncio
import logging
import socket
import sys
from contextlib import suppress

import click

from ..config.settings import Settings
from ..core.host import available_cpus
from ..errors import ClassifyError, ConfigError
from ..serving.access import api_key_of, is_beyond_loopback, make_key
from ..serving.http.listening import check_tls, listen, reserve_grpc_port, url_of, uvicorn_options
from ..serving.logs import configure_logging
from ..serving.reloading import SettingsSource
from .options import model_options

logger = logging.getLogger(__name__)

_MOST_DEFAULT_WORKERS = 16
_PORT = click.IntRange(0, 65535)


@click.command()
@click.option("--host", help="The address to listen on. 0.0.0.0 lets other machines connect.  [default: 127.0.0.1]")
@click.option("--port", type=_PORT, metavar="N", help="The port to listen on; 0 picks a free one.  [default: 8000]")
@click.option(
    "--grpc-port", type=_PORT, metavar="N", help="Also answer Triton's gRPC clients, on this port. They expect 8001."
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many processes read requests. They share one copy of the model.  [default: half the CPUs]",
)
@click.option(
    "--watch/--no-watch",
    default=None,
    help="Load the model again, with no downtime, whenever its files or the config change. SIGHUP does so too.",
)
@click.option(
    "--allow-anonymous/--no-allow-anonymous",
    default=None,
    help="Let anyone who can reach the port in. Otherwise, beyond loopback, a server without a key makes one.",
)
@model_options
def command(settings: Settings, flags: dict[str, object]) -> int:
    """Start a web server that labels photos.

    POST images to /predict, or open its address in a browser. An API key, TLS and limits are set with --config.

    \b
      classify serve
      classify serve -m my-model --port 9000
    """
    configure_logging(settings.server.log_format)
    try:
        _serve(settings, SettingsSource(flags))
    except ClassifyError as error:
        if settings.server.log_format != "json":
            raise
        logger.error("%s", error.message)
        return 2
    return 0


def _serve(settings: Settings, source: SettingsSource) -> None:
    check_tls(settings.server)
    api_key_of(settings.server)
    if settings.server.grpc_port and settings.server.grpc_port == settings.server.port:
        raise ConfigError("--grpc-port and --port are the same; give each its own")
    grpc_port = None if settings.server.grpc_port is None else reserve_grpc_port(settings.server)
    # The other CPUs are for decoding and the model.
    workers = settings.server.workers or max(1, min(available_cpus() // 2, _MOST_DEFAULT_WORKERS))
    listeners = listen(settings.server, 1 if sys.platform == "win32" else workers)
    # The addresses come from the sockets, since a name may stand for any address.
    hosts = [each.getsockname()[0] for each in (listeners[0], grpc_port) if each]
    public = next(filter(is_beyond_loopback, hosts), None)
    if public and not (settings.server.api_key or settings.server.allow_anonymous):
        source.made_key = make_key(public)
        settings = source.with_key(settings)
    if sys.platform == "win32":
        _serve_in_one_process(settings, source, listeners)
    else:
        from ..supervisor.supervisor import Supervisor

        _allow_many_connections()
        asyncio.run(Supervisor(settings, source, listeners, grpc_port).run())


def _allow_many_connections() -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _serve_in_one_process(settings: Settings, source: SettingsSource, listeners: list[socket.socket]) -> None:
    import uvicorn

    from ..api import create_embedded_app

    logger.info(
        "listening on %s; on Windows the server is one process, with no supervisor",
        url_of(settings.server, listeners[0]),
    )
    app = create_embedded_app(source)
    uvicorn.Server(uvicorn.Config(app, **uvicorn_options(settings.server))).run(listeners)
