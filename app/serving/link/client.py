"""An HTTP process's end of the links: sends images to the least busy engine, and again if that engine dies."""

import asyncio
import hashlib
import itertools
import socket
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial

from ...engine.items import Answer, Item
from ...errors import ClassifyError, ImageError
from .arena import ARENA_BYTES, Arena
from .messages import ABANDONED, Channel, Fingerprint, Job, Replies, Work

RESTART_WAIT_SECONDS = 30
_MOST_CRASHES_AWAITED = 4
_POISON = "the engine crashed or hung on this image twice, so it is refused; save it again in another format"
_LOST = "the engine stopped while it held this image, and is being restarted; try again shortly"


class Ticket:
    """One request's images. `done` is set when each has its outcome."""

    __slots__ = ("done", "ids", "items", "model", "outcomes", "remaining")

    def __init__(self, model: int, items: Sequence[Item], done: asyncio.Future[None]) -> None:
        self.model = model
        self.items = items
        self.done = done
        self.ids: list[int] = []
        self.outcomes: dict[int, Answer | ClassifyError] = {}
        self.remaining = len(items)

    def settle(self, index: int, outcome: Answer | ClassifyError) -> None:
        self.outcomes[index] = outcome
        self.remaining -= 1
        if not self.remaining and not self.done.done():
            self.done.set_result(None)

    def fingerprint(self, index: int) -> Fingerprint:
        item = self.items[index]
        digest = hashlib.sha256(item.image)
        digest.update(repr((self.model, item.inputs)).encode())
        return Fingerprint(len(item.image), digest.digest())


_Pending = tuple[Ticket, int, int]
"""A ticket, an image's index in it, and how many engines have died holding that image."""


class _Link:
    channel: Channel

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.pending: dict[int, _Pending] = {}
        self.unplaced: deque[Job] = deque()
        self.unsent: list[Job] = []

    def place(self) -> None:
        """Move images into the arena, in order, while it has room. Only one larger than the arena takes the socket."""
        while self.unplaced:
            job = self.unplaced[0]
            if job.image is not None and job.size <= ARENA_BYTES:
                if (position := self.arena.put(job.image)) is None:
                    return
                job.position, job.image = position, None
            self.unsent.append(self.unplaced.popleft())
            if job.image is not None:
                self.flush()

    def flush(self) -> None:
        if self.unsent:
            jobs, self.unsent = self.unsent, []
            self.channel.send(Work(jobs, []))


class EngineProxy:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._links: list[_Link] = []
        self._ids = itertools.count()
        self._stranded: dict[int, _Pending] = {}
        self._poisons: dict[int, set[Fingerprint]] = {}

    @property
    def connected(self) -> bool:
        return bool(self._links)

    def attach(self, sock: socket.socket, arena: Arena) -> None:
        link = _Link(arena)
        link.channel = Channel(sock, Replies, partial(self._receive, link), partial(self._detach, link))
        self._links.append(link)
        stranded, self._stranded = self._stranded, {}
        for pending in stranded.values():
            self._send(link, pending)

    async def close(self) -> None:
        for link in list(self._links):
            await link.channel.close()

    def submit(self, model: int, items: Sequence[Item]) -> Ticket:
        """Only while `connected`, and for at least one item."""
        ticket = Ticket(model, items, self._loop.create_future())
        links = self._links
        for index in range(len(items)):
            link = links[0] if len(links) == 1 else min(links, key=lambda link: len(link.pending))
            self._send(link, (ticket, index, 0))
        return ticket

    def abandon(self, ticket: Ticket) -> None:
        """Drop what has not started. The rest is followed up as ever: it may be the cause of a hang."""
        for link in self._links:
            for job in [job for job in link.unplaced if link.pending[job.id][0] is ticket]:
                link.unplaced.remove(job)
                ticket.settle(link.pending.pop(job.id)[1], ClassifyError(*ABANDONED))
            link.place()
            link.flush()
            if ids := [job_id for job_id in ticket.ids if job_id in link.pending]:
                link.channel.send(Work([], ids))

    def refuse(self, poisons: Iterable[Fingerprint]) -> None:
        # By size, so that ordinary images need no hashing.
        self._poisons = {}
        for poison in poisons:
            self._poisons.setdefault(poison.size, set()).add(poison)
        for job_id, (ticket, index, _) in list(self._stranded.items()):
            if self._refuse_poison(ticket, index):
                del self._stranded[job_id]

    def _refuse_poison(self, ticket: Ticket, index: int) -> bool:
        poisons = self._poisons.get(len(ticket.items[index].image))
        if poisons and ticket.fingerprint(index) in poisons:
            ticket.settle(index, ImageError("inference_failed", _POISON))
            return True
        return False

    def _send(self, link: _Link, pending: _Pending) -> None:
        ticket, index, crashes = pending
        if self._poisons and self._refuse_poison(ticket, index):
            return
        item = ticket.items[index]
        job_id = next(self._ids)
        ticket.ids.append(job_id)
        link.pending[job_id] = pending
        suspect = ticket.fingerprint(index) if crashes else None
        options = (item.heads, item.inputs, item.header)
        job = Job(job_id, ticket.model, 0, len(item.image), item.image, *options, suspect)
        link.unplaced.append(job)
        due = bool(link.unsent)
        link.place()
        if len(link.pending) == 1 == len(ticket.items):
            # A lone image has nothing to share a message with.
            link.flush()
        elif not due:
            self._loop.call_soon(link.flush)

    def _receive(self, link: _Link, message: Replies) -> None:
        link.arena.free(message.taken)
        link.place()
        link.flush()
        for reply in message.replies:
            ticket, index, _ = link.pending.pop(reply.id)
            ticket.settle(index, reply.answer or ClassifyError(reply.code, reply.message))

    def _detach(self, link: _Link) -> None:
        # The images wait for the replacement even if other engines are up: one of them may be what killed this one.
        self._links.remove(link)
        for job_id, (ticket, index, crashes) in link.pending.items():
            self._stranded[job_id] = (ticket, index, crashes + 1)
        self._give_up([job_id for job_id, pending in link.pending.items() if pending[2] >= _MOST_CRASHES_AWAITED])
        self._loop.call_later(RESTART_WAIT_SECONDS, self._give_up, list(link.pending))
        link.pending.clear()
        link.unplaced.clear()

    def give_up(self) -> None:
        """No replacement is coming."""
        self._give_up(list(self._stranded))

    def _give_up(self, job_ids: list[int]) -> None:
        for job_id in job_ids:
            if pending := self._stranded.pop(job_id, None):
                pending[0].settle(pending[1], ImageError("unavailable", _LOST))
