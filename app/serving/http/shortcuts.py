"""What our own connections offer beside ASGI, whose steps cost as much as the rest of a request."""

from collections.abc import Callable
from typing import Any

from ..uploads import Upload
from .bodies import only_file

SCOPE_KEY = "classify.shortcuts"
_OK = b"HTTP/1.1 200 OK"


class Shortcuts:
    __slots__ = ("_cycle", "_form", "on_disconnect")

    def __init__(self, cycle: Any) -> None:
        """`cycle` is uvicorn's `RequestResponseCycle`."""
        self._cycle = cycle
        self.on_disconnect: Callable[[], None] | None = None
        self._form: tuple[bytes, Upload | None] | None = None

    def read_form(self, body: bytes) -> None:
        """Look for a form's file as it arrives. Once it has left the processor's cache, that takes far longer."""
        self._form = body, only_file(body, dict(self._cycle.scope["headers"]).get(b"content-type", b""))

    def take_file_of(self, body: bytes) -> Upload | None:
        """Return what `read_form` has found, if it was given this very body."""
        form, self._form = self._form, None
        return form[1] if form and form[0] is body else None

    def take_whole_body(self) -> bytes | None:
        """Return the body if it has all come, or None. Call this only before the first `receive`."""
        cycle = self._cycle
        if cycle.more_body or cycle.disconnected:
            return None
        body, cycle.body = bytes(cycle.body), b""
        return body

    def can_reply(self) -> bool:
        cycle = self._cycle
        return bool(cycle.keep_alive and not cycle.disconnected and not cycle.flow.write_paused)

    def reply(self, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
        """Send a 200 in one write, and so in one packet. The headers are not checked, and must give the length."""
        cycle = self._cycle
        cycle.response_started = cycle.response_complete = True
        cycle.transport.write(b"\r\n".join([_OK, *map(b": ".join, cycle.default_headers + headers), b"", body]))
        cycle.message_event.set()
        cycle.on_response()
