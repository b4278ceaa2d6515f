"""A future holds an image's outcome, once it is known."""

import threading
from collections.abc import Callable

from msgspec import Struct

from ..errors import ImageError
from .items import Outcome

_CANCELLED = ImageError("unavailable", "it was cancelled")


class Future(Struct, eq=False):
    """This stands in for `concurrent.futures.Future`, which costs as much as the rest of an image's Python.

    Each of those is six objects that live long enough for the garbage collector to visit them again and again.
    """

    _lock: threading.Lock
    """Any number of futures may share this."""
    outcome: Outcome | None = None
    _callback: Callable[["Future"], None] | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> "Future":
        return cls(threading.Lock(), outcome)

    def resolve(self, outcome: Outcome) -> None:
        """Set the outcome, unless there is one already."""
        with self._lock:
            if self.outcome is not None:
                return
            self.outcome = outcome
            callback, self._callback = self._callback, None
        if callback is not None:
            callback(self)

    def cancel(self) -> None:
        self.resolve(_CANCELLED)

    def cancelled(self) -> bool:
        return self.outcome is _CANCELLED

    def when_done(self, callback: Callable[["Future"], None]) -> None:
        """Set the one callback. A future has one taker, who either does this or waits for `result`."""
        with self._lock:
            if self.outcome is None:
                self._callback = callback
                return
        callback(self)

    def result(self) -> Outcome:
        while self.outcome is None:
            self.wait()
        return self.outcome

    def wait(self, seconds: float | None = None) -> bool:
        """Tell whether the outcome has come within that time."""
        done = threading.Event()
        self.when_done(lambda _: done.set())
        return done.wait(seconds)
