"""The engine's side of the channels: it takes tasks and sends replies, in as few steps as the traffic allows."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from ...engine.future import Future
from ...engine.items import Answer, Item
from ...engine.local import LocalEngine
from .arena import ARENA_BYTES, PAGE_BYTES, Arena
from .channel import Channel
from .messages import Fingerprint, ImageTask, ReplyBundle, TaskBundle, TaskReply
from .polling import Poller

# Room is usually given back along with replies, but large images must not wait for those.
_FREE_AT_ONCE_BYTES = ARENA_BYTES // 8
_MOST_IN_PLACE_BYTES = ARENA_BYTES // 2
# Progressive JPEGs may wait long. Those beyond this position are copied out, so that they never fill the arena.
_END_OF_PROGRESSIVE_IN_PLACE = ARENA_BYTES * 3 // 4


class _HttpPeer:
    """This is what the engine keeps for one HTTP process."""

    channel: Channel[TaskBundle]

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.copied: list[int] = []
        self.copied_bytes = 0
        self.futures: dict[int, Future] = {}
        self.replies: list[TaskReply] = []

    def copy(self, task: ImageTask) -> bytes:
        self.copied.append(task.id)
        self.copied_bytes += max(task.size, PAGE_BYTES)
        return self.arena.copy(task.position, task.size)

    def send(self, replies: list[TaskReply], prompt: bool = False) -> None:
        self.channel.send(ReplyBundle(replies, self.copied, prompt))
        self.copied, self.copied_bytes = [], 0


_Waiting = tuple[_HttpPeer, ImageTask, Item]


class EngineServer:
    """This serves an engine for each model to any number of HTTP processes. Use it on one event loop."""

    def __init__(
        self, engines: Sequence[LocalEngine], running: memoryview, announce: Callable[[Fingerprint | None], None]
    ) -> None:
        """`running` counts each model's images. `announce` hears of a suspect before it runs, and None after."""
        self._engines = engines
        # Images are copied out where they may wait long, since a few would otherwise fill the arena.
        self._reads_in_place = len(engines) == 1 and engines[0].status().decodes_on_device
        # A hang on this thread would cut off any other model too.
        self._short_path = engines[0].short_path if len(engines) == 1 else None
        self._running = running
        self._announce = announce
        self._loop = asyncio.get_running_loop()
        self._poller = Poller()
        self._waiting: list[_Waiting] = []
        self._suspects: deque[_Waiting] = deque()
        self._trying = False
        self._finished: deque[tuple[_HttpPeer, ImageTask, Future]] = deque()
        self._reply_due = self._turn_due = False
        self._cancelled: deque[tuple[float, _HttpPeer, ImageTask, Future]] = deque()

    def attach(self, sock: socket.socket, arena: Arena) -> None:
        peer = _HttpPeer(arena)
        peer.channel = Channel(sock, TaskBundle, partial(self._receive, peer), partial(self._detach, peer))

    def reply_to_cancelled(self, busy_seconds: float) -> None:
        """Reply to cancelled tasks. Call this a few times a second, with the age of the oldest work under way.

        A cancelled image may be running, and hanging. Its reply waits for that work, so that it can still be blamed.
        """
        while self._cancelled and self._cancelled[0][0] < time.monotonic() - busy_seconds:
            self._finished.append(self._cancelled.popleft()[1:])
        self._reply()

    def _receive(self, peer: _HttpPeer, bundle: TaskBundle) -> None:
        for task in bundle.tasks:
            image: bytes | memoryview | None = task.image
            task.image = None
            if image is None:
                is_in_the_way = task.header and task.header.progressive and task.position > _END_OF_PROGRESSIVE_IN_PLACE
                in_place = self._reads_in_place and task.header and task.size <= _MOST_IN_PLACE_BYTES
                in_place = in_place and not (is_in_the_way or self._engines[0].needs_picture(task.heads))
                image = peer.arena.view(task.position, task.size) if in_place else peer.copy(task)
            queue = self._suspects if task.suspect else self._waiting
            queue.append((peer, task, Item(image, task.heads, task.inputs, task.header)))
        if bundle.abandoned:
            self._abandon(peer, set(bundle.abandoned))
        if peer.copied_bytes < _FREE_AT_ONCE_BYTES:
            # The other channels that are readable in this turn of the loop add their images first.
            self._ask_for_turn()
        else:
            self._submit_waiting()
            peer.send([])

    def _abandon(self, peer: _HttpPeer, ids: set[int]) -> None:
        for task_id in ids & peer.futures.keys():
            peer.futures[task_id].cancel()
        if unstarted := [task.id for owner, task, _ in self._waiting if owner is peer and task.id in ids]:
            self._waiting = [entry for entry in self._waiting if entry[0] is not peer or entry[1].id not in ids]
            peer.send([TaskReply(task_id) for task_id in unstarted])

    def _detach(self, peer: _HttpPeer) -> None:
        for future in peer.futures.values():
            future.cancel()

    def _ask_for_turn(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        """Submit what has come, and take one step on the short path. The loop reads the channels between steps."""
        self._submit_waiting()
        self._turn_due = False
        if self._short_path and self._short_path.is_open:
            self._ask_for_turn()
            self._reply_due = True  # The replies go out below, so nothing need wake the loop.
            self._short_path.step()
            is_done = not self._short_path.is_open and len(self._finished) == self._running[0]
            self._reply(prompt=is_done and len(self._finished) == 1)
            if is_done:
                self._poller.stay_awake()

    def _submit_waiting(self) -> None:
        if self._trying:
            return
        if self._suspects:
            # A suspect runs with the engines otherwise empty, so that another crash has only one possible cause.
            if not any(self._running):
                suspect = self._suspects.popleft()
                self._trying = True
                self._announce(suspect[1].suspect)
                self._submit(suspect[1].model, [suspect])
            return
        waiting, self._waiting = self._waiting, []
        if waiting and self._short_path:
            self._short_path.choose([entry[2] for entry in waiting])
            if self._short_path.is_open:
                self._ask_for_turn()
        for model in range(len(self._engines)):
            if entries := [entry for entry in waiting if entry[1].model == model]:
                self._submit(model, entries)

    def _submit(self, model: int, entries: list[_Waiting]) -> None:
        self._running[model] += len(entries)
        futures = self._engines[model].submit([entry[2] for entry in entries])
        self._poller.rest()  # The engine's threads need the GIL.
        for (peer, task, _), future in zip(entries, futures, strict=True):
            peer.futures[task.id] = future
            future.when_done(partial(self._finish, peer, task))

    def _finish(self, peer: _HttpPeer, task: ImageTask, future: Future) -> None:
        """Queue a reply, from any thread. The loop is woken once for a whole batch."""
        if future.cancelled():
            self._cancelled.append((time.monotonic(), peer, task, future))
            return
        self._finished.append((peer, task, future))
        if not self._reply_due:
            self._reply_due = True
            self._loop.call_soon_threadsafe(self._reply)

    def _reply(self, prompt: bool = False) -> None:
        self._reply_due = False
        peers = set()
        while self._finished:
            peer, task, future = self._finished.popleft()
            del peer.futures[task.id]
            peer.replies.append(reply := _to_reply(task.id, future))
            if reply.code == "unavailable":
                reply.engine_failed = self._engines[task.model].status().provider is None
            peers.add(peer)
            self._running[task.model] -= 1
        for peer in peers:
            peer.send(peer.replies, prompt)
            peer.replies = []
        if self._trying and not any(self._running):
            self._trying = False
            self._announce(None)
        if self._suspects or self._waiting:
            self._submit_waiting()


def _to_reply(task_id: int, future: Future) -> TaskReply:
    if (outcome := future.outcome) is None or future.cancelled():
        return TaskReply(task_id)
    if isinstance(outcome, Answer):
        return TaskReply(task_id, outcome)
    return TaskReply(task_id, None, outcome.code, outcome.message)
