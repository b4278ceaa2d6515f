"""An HTTP process sends each image to the engine that can answer first, and sends it again if that engine fails."""

import asyncio
import hashlib
import itertools
import math
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

from ...engine.future import Future
from ...engine.items import Item
from ...engine.protocol import EngineStatus
from ...errors import ImageCode, ImageError
from .arena import ARENA_BYTES, Arena
from .channel import Channel
from .messages import Fingerprint, ImageTask, ReplyBundle, TaskBundle
from .polling import Poller

RESTART_WAIT_SECONDS = 30
_MOST_CRASHES_AWAITED = 4
_POISON = ImageError(
    "inference_failed", "the model crashed or hung on this image twice, so it is refused; save it in another format"
)
_LOST = ImageError("unavailable", "the process that runs the model has stopped; try again shortly")
_DOWN = EngineStatus(None, False, "", {}, [], False, "", 0, 0, 0, 0.0, 0, 0.0)
# A future needs a lock, though these are used on one thread only.
_LOCK = threading.Lock()


class _RemoteFuture(Future, kw_only=True):
    id: int
    model: int
    item: Item
    peer: "_EnginePeer" = cast("_EnginePeer", None)
    """This is set when the image is sent."""
    crashes: int = 0
    """This many engines have died while they held the image."""

    def cancel(self) -> None:
        """Ask the engine to drop the image. It stays pending until the reply, since it may be the cause of a hang."""
        if self.outcome is None:
            self.peer.abandon(self.id)

    def fingerprint(self) -> Fingerprint:
        digest = hashlib.sha256(self.item.image)
        digest.update(repr(self.item.inputs).encode())
        return Fingerprint(self.model, len(self.item.image), digest.digest())


class _EnginePeer:
    """This is what an HTTP process keeps for one engine's process."""

    def __init__(self, sock: socket.socket, arena: Arena, engine: int, client: "EngineClient") -> None:
        self.engine, self._client = engine, client
        self.failed: set[int] = set()
        """The engine has no provider left for these models."""
        self.pending: dict[int, _RemoteFuture] = {}
        self._arena = arena
        self._places: dict[int, tuple[int, int]] = {}
        self.unsent: deque[ImageTask] = deque()
        self._abandoned: list[int] = []
        self._flush_due = self._prompt = False
        self._poller = Poller()
        self._loop = asyncio.get_running_loop()
        self._channel = Channel(sock, ReplyBundle, self._receive, partial(client.detach, self))

    def send(self, future: _RemoteFuture, alone: bool) -> None:
        item, suspect = future.item, future.fingerprint() if future.crashes else None
        task = ImageTask(
            future.id, future.model, 0, len(item.image), item.image, item.heads, item.inputs, item.header, suspect
        )
        future.peer, self.pending[future.id] = self, future
        self.unsent.append(task)
        if alone and len(self.pending) == 1:
            # A lone image has nothing to share a message with.
            self._flush()
            if self._prompt:
                self._poller.stay_awake()
        elif not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def abandon(self, task_id: int) -> None:
        if task := next((task for task in self.unsent if task.id == task_id), None):
            self.unsent.remove(task)
            Future.cancel(self.pending.pop(task_id))
        else:
            self._abandoned.append(task_id)
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        """Send images, in order, while the arena has room. Only one larger than the arena goes through the socket."""
        self._flush_due, tasks = False, []
        while self.unsent:
            task = self.unsent[0]
            if task.image is not None and task.size <= ARENA_BYTES:
                if (position := self._arena.put(task.image)) is None:
                    break
                task.position, task.image, self._places[task.id] = position, None, (position, task.size)
            tasks.append(self.unsent.popleft())
            if task.image is not None:
                self._channel.send(TaskBundle(tasks, []))
                tasks = []
        if tasks or self._abandoned:
            self._channel.send(TaskBundle(tasks, self._abandoned))
            self._abandoned.clear()

    def _receive(self, message: ReplyBundle) -> None:
        self._prompt = message.prompt
        (self._poller.stay_awake if message.prompt else self._poller.rest)()
        for task_id in message.copied + [reply.id for reply in message.replies]:
            if place := self._places.pop(task_id, None):
                self._arena.free(*place)
        if self.unsent:
            self._flush()
        for reply in message.replies:
            future = self.pending.pop(reply.id)
            if reply.engine_failed:
                self.failed.add(future.model)
                self._client.route(future, error=ImageError("unavailable", reply.message))
            elif reply.answer or reply.code:
                future.resolve(reply.answer or ImageError(cast(ImageCode, reply.code), reply.message))
            else:
                Future.cancel(future)


def _speeds_by_provider(engines: dict[int, list[EngineStatus]]) -> dict[int, list[float]]:
    """Give each replica the best speed on its provider, so that only their queues tell such replicas apart.

    A speed rests on one timed batch until full ones follow, so a replica that was held up then would never get any.
    """
    best: dict[tuple[int, str | None], float] = {}
    for statuses in engines.values():
        for model, status in enumerate(statuses):
            best[model, status.provider] = max(best.get((model, status.provider), 0.0), status.images_per_second)
    return {
        engine: [best[model, status.provider] for model, status in enumerate(statuses)]
        for engine, statuses in engines.items()
    }


class EngineClient:
    """This reaches all engine processes, each of which runs every model. Use it on one event loop."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a model's status may have changed."""
        self.peers: list[_EnginePeer] = []
        self.statuses: dict[int, list[EngineStatus]] = {}
        self._speeds: dict[int, list[float]] = {}
        self._on_change = on_change
        self._ids = itertools.count()
        self._awaiting_restart: dict[int, _RemoteFuture] = {}
        self._poisons: dict[int, set[Fingerprint]] = {}
        self._closed_models: set[int] = set()

    def attach(self, sock: socket.socket, arena: Arena, engine: int) -> None:
        self.peers.append(peer := _EnginePeer(sock, arena, engine, self))
        futures, self._awaiting_restart = self._awaiting_restart, {}
        for future in futures.values():
            peer.send(future, alone=False)
        self._on_change()

    def set_state(self, engines: dict[int, list[EngineStatus]], poisons: list[Fingerprint]) -> None:
        """Take note of each engine's models, and of the images that have crashed one."""
        self.statuses, self._speeds = engines, _speeds_by_provider(engines)
        # They are looked up by size, so that ordinary images need no hashing.
        self._poisons = {}
        for poison in poisons:
            self._poisons.setdefault(poison.size, set()).add(poison)
        self._give_up(filter(self._is_poison, self._awaiting_restart.values()), _POISON)
        for future in [each for each in self._awaiting_restart.values() if each.peer.engine not in engines]:
            self.route(self._awaiting_restart.pop(future.id))
        self._on_change()

    def submit(self, model: int, items: Sequence[Item]) -> list[Future]:
        futures: list[Future] = []
        for item in items:
            futures.append(future := _RemoteFuture(_LOCK, id=next(self._ids), model=model, item=item))
            self.route(future, len(items) == 1)
        return futures

    def route(self, future: _RemoteFuture, alone: bool = False, error: ImageError = _LOST) -> None:
        """Send an image to the working engine that would answer it first. With none, it gets `error`."""
        peers, model = self.peers, future.model
        if len(peers) != 1 or peers[0].failed:
            peers = sorted((peer for peer in peers if model not in peer.failed), key=partial(self._wait, model))
        if not peers or model in self._closed_models:
            future.resolve(error)
        elif self._poisons and self._is_poison(future):
            future.resolve(_POISON)
        else:
            peers[0].send(future, alone)

    def _wait(self, model: int, peer: _EnginePeer) -> tuple[float, float]:
        """Return how long an image would wait at an engine. A tie goes to the replica that was timed as faster."""
        if not (speeds := self._speeds.get(peer.engine)):
            return math.inf, 0
        return (len(peer.pending) + 1) / speeds[model], -self.statuses[peer.engine][model].images_per_second

    def close(self, model: int) -> None:
        self._closed_models.add(model)
        self._give_up(future for future in self._awaiting_restart.values() if future.model == model)

    def _is_poison(self, future: _RemoteFuture) -> bool:
        size = len(future.item.image)
        return size in self._poisons and future.fingerprint() in self._poisons[size]

    def detach(self, peer: _EnginePeer) -> None:
        # The images wait for the replacement even if other engines are up: one of them may be what killed this one.
        self.peers.remove(peer)
        self._awaiting_restart |= peer.pending
        for future in peer.pending.values():
            future.crashes += 1
            if self._is_poison(future):
                self._give_up([future], _POISON)
            elif future.crashes > _MOST_CRASHES_AWAITED or future.model in self._closed_models:
                self._give_up([future])
        # The timer holds only numbers, so that it keeps no image in memory.
        crashes = {future.id: future.crashes for future in peer.pending.values()}
        asyncio.get_running_loop().call_later(RESTART_WAIT_SECONDS, self._time_out, crashes)
        peer.pending.clear()
        peer.unsent.clear()
        self._on_change()

    def _time_out(self, crashes: dict[int, int]) -> None:
        self._give_up(future for future in self._awaiting_restart.values() if future.crashes == crashes.get(future.id))

    def _give_up(self, futures: Iterable[_RemoteFuture], error: ImageError = _LOST) -> None:
        for future in list(futures):
            self._awaiting_restart.pop(future.id).resolve(error)


class RemoteEngine:
    """This is the `Engine` of one model in other processes. It takes encoded images, and gives back no pictures."""

    def __init__(self, client: EngineClient, model: int) -> None:
        self._client, self._model = client, model

    def submit(self, items: Sequence[Item]) -> list[Future]:
        return self._client.submit(self._model, items)

    def status(self) -> EngineStatus:
        """Return the status of the first replica that is up."""
        return next(iter(self.replicas()), _DOWN) if self._client.peers else _DOWN

    def replicas(self) -> list[EngineStatus]:
        return [statuses[self._model] for statuses in self._client.statuses.values() if statuses]

    def close(self) -> None:
        """Return at once. Images that were sent get their answers later, and all others fail."""
        self._client.close(self._model)
