"""A relay passes values from threads that read video to the one that gives out results."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Generic, TypeVar

Value = TypeVar("Value")

_JOIN_SECONDS = 1.0
_POLL_SECONDS = 0.2


class Relay(Generic[Value]):
    """Producers wait while its values weigh `room`. Iterating ends once they all have, and raises what any raised."""

    def __init__(self, room: int, weigh: Callable[[Value], int] = lambda _: 1) -> None:
        self._room, self._weigh, self._weight, self._values = room, weigh, 0, deque[Value]()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._running, self._is_closed = 0, False
        self._error: BaseException | None = None

    def feed(self, values: Generator[Value, None, None], is_stale: Callable[[], bool] = lambda: False) -> None:
        """Run `values` on a thread of its own. While `is_stale`, each new value replaces those that still wait."""
        with self._changed:
            self._running += 1
        self._threads.append(threading.Thread(None, self._produce, "classify-video", (values, is_stale), daemon=True))
        self._threads[-1].start()

    def __iter__(self) -> Iterator[Value]:
        return self.until(threading.Event())

    def until(self, stop: threading.Event) -> Iterator[Value]:
        while not stop.is_set():
            with self._changed:
                if not self._changed.wait_for(lambda: self._values or self._error or not self._running, _POLL_SECONDS):
                    continue
                if not self._values:
                    if self._error:
                        raise self._error
                    return
                value = self._values.popleft()
                self._weight -= self._weigh(value)
                self._changed.notify_all()
            yield value

    def close(self) -> None:
        """Stop the producers. One that waits for a silent source is left behind."""
        with self._changed:
            self._is_closed = True
            self._values.clear()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)

    def _produce(self, values: Generator[Value, None, None], is_stale: Callable[[], bool]) -> None:
        try:
            with closing(values):
                for value in values:
                    with self._changed:
                        if is_stale():
                            self._values.clear()
                            self._weight = 0
                        self._changed.wait_for(lambda: self._weight < self._room or self._is_closed)
                        if self._is_closed:
                            return
                        self._values.append(value)
                        self._weight += self._weigh(value)
                        self._changed.notify_all()
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()
