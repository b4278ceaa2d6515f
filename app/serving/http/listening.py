"""The listening sockets, and how uvicorn is set up on them."""

import errno
import socket
import ssl
import sys
from functools import partial
from typing import Any

from ...config.settings import ServerSettings
from ...errors import ConfigError, require_extra

_BACKLOG = 4096
# This is longer than the usual load balancer's 60 s, so that it never sends on a connection that is being closed.
_KEEP_ALIVE_SECONDS = 75


def listen(server: ServerSettings, count: int, flag: str = "--port") -> list[socket.socket]:
    """Return a socket for each HTTP process, all on one port."""
    try:
        found = socket.getaddrinfo(server.host or None, server.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = server.host == "::" and socket.has_dualstack_ipv6()
        create = partial(socket.create_server, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
        # The first try has no SO_REUSEPORT, or a second server would silently get half of the connections.
        first = create(address)
        if count == 1 or sys.platform != "linux":
            return [first] * count
        # On one shared socket, the process that wakes first takes most of a burst of connections.
        with first:
            address = first.getsockname()
        return [create(address, reuse_port=True) for _ in range(count)]
    except (OSError, UnicodeError) as error:
        in_use = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = f"it is in use; stop what listens there, or choose another {flag}"
        raise ConfigError(
            f"cannot listen on {server.host} port {server.port}: "
            + (cause if in_use else f"{error}; check --host and {flag}")
        ) from None


def reserve_grpc_port(server: ServerSettings) -> socket.socket:
    """Return a socket that takes no connections, and keeps the port for the sockets that gRPC opens itself."""
    for module in ("grpc", "tritonclient"):
        require_extra("grpc", module, "--grpc-port")
    if sys.platform == "win32":
        raise ConfigError("--grpc-port is not available on Windows; use the same protocol over REST")
    [free] = listen(server.model_copy(update={"port": server.grpc_port}), 1, "--grpc-port")
    with free:
        holder, address = socket.socket(free.family), free.getsockname()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind(address)
    return holder


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(server: ServerSettings, listener: socket.socket) -> str:
    return f"{'https' if server.tls_certificate else 'http'}://{address_of(listener)}"


def check_tls(server: ServerSettings) -> None:
    if server.tls_certificate is None:
        if server.tls_key:
            raise ConfigError("tls_key is set without tls_certificate; set both")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(server.tls_certificate, server.tls_key, lambda: "")
    except OSError as error:
        raise ConfigError(
            f"cannot use tls_certificate {server.tls_certificate} with tls_key {server.tls_key}: {error.strerror}; "
            "they must be matching PEM files, the key without a password"
        ) from None


def uvicorn_options(server: ServerSettings) -> dict[str, Any]:
    from .connection import Connection

    return {
        "http": partial(Connection, max_header_bytes=server.max_header_bytes),
        "ws": "none",
        "lifespan": "on",
        "log_config": None,
        "log_level": "error",
        "access_log": False,
        "proxy_headers": False,
        "server_header": False,
        "backlog": _BACKLOG,
        "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
        "ssl_certfile": server.tls_certificate,
        "ssl_keyfile": server.tls_key,
    }
