"""uvicorn's HTTP/1.1 connection, with two gaps closed and fewer copies of a body."""

from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Connection(HttpToolsProtocol):
    _last_cycle: object = None
    _stalled_seconds = 0.0

    def close_if_stalled(self, elapsed: float, timeout: float) -> None:
        """uvicorn waits for ever for a request's headers, and for the rest of a body that was refused."""
        answering = self.cycle is not None and not self.cycle.response_complete
        if answering or self.timeout_keep_alive_task is not None or self.cycle is not self._last_cycle:
            self._last_cycle, self._stalled_seconds = self.cycle, 0.0
            return
        self._stalled_seconds += elapsed
        if self._stalled_seconds > timeout:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("Invalid HTTP request received.")
        # Only now: a photo that came whole needs no pause, which costs two system calls.
        cycle = self.cycle
        if cycle and cycle.more_body and len(cycle.body) > HIGH_WATER_LIMIT and not cycle.response_complete:
            self.flow.pause_reading()

    def on_body(self, body: bytes) -> None:
        """uvicorn copies each piece into a buffer and out again. A lone piece is handed on as it is."""
        cycle: Any = self.cycle
        if self.parser.should_upgrade() or cycle.response_complete:
            return
        if not cycle.body:
            cycle.body = body
        else:
            cycle.body = bytearray(cycle.body) if type(cycle.body) is bytes else cycle.body
            cycle.body += body
        cycle.message_event.set()

    def _should_upgrade(self) -> bool:
        """Keeps uvicorn from starting the request, which is then parsed again."""
        return True

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default, and the parser skips the body of a request that does."""
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"", rest]))
