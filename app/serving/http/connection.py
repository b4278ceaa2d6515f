"""uvicorn's HTTP/1.1 connection, with limits on headers and stalls, no upgrades, and fewer copies of a body."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .exchange import LINGER_SECONDS
from .responses import HeadersTooLargeError, error_response
from .shortcuts import SCOPE_KEY, Shortcuts

# This is less than one read brings, so that a large body's pieces are handed on singly and never joined here.
_MOST_UNREAD_BYTES = 128 * 1024


class Connection(HttpToolsProtocol):
    _last_cycle: object = None
    _stalled_seconds = 0.0
    _header_bytes = 0
    _refused = False
    _shortcuts: Shortcuts | None = None
    _idle_since: float | None = None
    _idle_timer: asyncio.TimerHandle | None = None

    def __init__(self, *arguments: Any, max_header_bytes: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._max_header_bytes = max_header_bytes

    def close_if_stalled(self, elapsed: float, timeout: float) -> None:
        """Close a connection whose headers or refused body have stalled, since uvicorn would wait for ever."""
        answering = self.cycle is not None and not self.cycle.response_complete
        if answering or self._idle_since is not None or self.cycle is not self._last_cycle:
            self._last_cycle, self._stalled_seconds = self.cycle, 0.0
            return
        self._stalled_seconds += elapsed
        if self._stalled_seconds > timeout:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        before, self._idle_since = self.cycle, None
        self._header_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        cycle: Any = self.cycle
        if cycle is not before:
            self._header_bytes = 0
            cycle.scope[SCOPE_KEY] = self._shortcuts = Shortcuts(cycle)
        elif self._header_bytes > self._max_header_bytes:
            self._refuse_headers()
        if cycle and cycle.more_body and len(cycle.body) > _MOST_UNREAD_BYTES and not cycle.response_complete:
            self.flow.pause_reading()
        elif self._shortcuts and not cycle.more_body and type(cycle.body) is bytes and cycle.body.startswith(b"--"):
            self._shortcuts.read_form(cycle.body)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._shortcuts and self._shortcuts.on_disconnect:
            self._shortcuts.on_disconnect()

    def on_response_complete(self) -> None:
        """Keep one timer for the connection, where uvicorn would start and cancel one for each request."""
        if not self.pipeline:
            # A refused request has left its body unread, and the connection may stay open for long.
            cycle: Any = self.cycle
            cycle.body, self._shortcuts = b"", None
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
            return
        self.flow.resume_reading()
        self._idle_since = self.loop.time()
        self._idle_timer = self._idle_timer or self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def on_body(self, body: bytes) -> None:
        """Hand a lone piece of the body on as it is, where uvicorn would copy it into a buffer and out again."""
        cycle: Any = self.cycle
        self._header_bytes = 0
        if self.parser.should_upgrade() or cycle.response_complete:
            return
        if not cycle.body:
            cycle.body = body
        else:
            cycle.body = bytearray(cycle.body) if type(cycle.body) is bytes else cycle.body
            cycle.body += body
        cycle.message_event.set()

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        if self._idle_since is not None:
            if (left := self._idle_since + self.timeout_keep_alive - self.loop.time()) > 0:
                self._idle_timer = self.loop.call_later(left, self._close_if_idle)
            else:
                self.transport.close()

    def _refuse_headers(self) -> None:
        """Refuse headers that are still coming. The middleware measures those that have come whole."""
        self._refused = True
        if self.cycle and not self.cycle.response_complete:
            self.transport.abort()
            return
        response = error_response(self.url.decode("latin-1"), HeadersTooLargeError(self._max_header_bytes))
        lines = [b"HTTP/1.1 431 Request Header Fields Too Large", b"connection: close"]
        self.transport.write(b"\r\n".join([*lines, *map(b": ".join, response.raw_headers), b"", response.body]))
        # Closing with data unread resets the connection, and the client would lose the reply.
        self.loop.call_later(LINGER_SECONDS, self.transport.close)

    def _should_upgrade(self) -> bool:
        """Keep uvicorn from starting a request that offers an upgrade, since `_parse` reads it again."""
        return True

    def _parse(self, data: bytes) -> None:
        """Parse a request as if it offered no upgrade. Java offers HTTP/2, and the parser then skips the body."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if all(name != b"upgrade" for name, _ in self.headers):  # The method is CONNECT.
                    raise httptools.HttpParserError from None
                lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
                lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                self.parser = httptools.HttpRequestParser(self)
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
