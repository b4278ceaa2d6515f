"""The parent process: starts the others, links them, replaces those that die or hang, and stops them in order."""

import asyncio
import json
import logging
import mmap
import socket
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from functools import partial

from ..config.settings import Settings
from ..engine.interface import EngineStatus
from ..errors import ClassifyError, ModelError
from ..serving.admission import QueueUsage, usage_bytes
from ..serving.http.listening import url_of
from ..serving.link import messages
from ..serving.link.messages import Message
from ..serving.metrics import Tally
from ..system.host import create_shared_memory
from .children import STOP_SIGNALS, Child
from .faults import FAILURES_TO_GIVE_UP, FaultRecord

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_LEAST_SILENCE_SECONDS = 2
_HTTP_SILENCE_SECONDS = 30
_COLLECT_SECONDS = 0.5
_EXIT_SECONDS = 5


class _EngineSlot:
    def __init__(self, index: int, settings: Settings) -> None:
        self.index = index
        self.faults = FaultRecord([model.providers for model in settings.models])
        self.child: Child | None = None
        self.statuses: list[EngineStatus] = []
        self.trying: messages.Fingerprint | None = None
        self.activity = create_shared_memory(8 * len(settings.models))
        self.running = memoryview(mmap.mmap(self.activity, 0)).cast("q")
        """Written by the engine: not 0 for a model that is loading or has images."""
        self.failing: list[int] = []
        """The models that the engine was killed for."""


class Supervisor:
    def __init__(self, settings: Settings, listeners: list[socket.socket]) -> None:
        self._settings = settings
        self._listeners = listeners
        self._url = url_of(settings.server, listeners[0])
        self._queue_usage = create_shared_memory(usage_bytes(len(listeners), len(settings.models)))
        self._tally = Tally()
        self._loaded: messages.Loaded | None = None
        self._models_known = asyncio.Event()
        self._workers: dict[int, Child] = {}
        self._slots: list[_EngineSlot] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._hurry = False
        self._ending = False
        self._error: BaseException | None = None

    async def run(self) -> None:
        """Serve until a signal says to stop, or raise what made it impossible."""
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        key = "with an API key" if self._settings.server.api_key else "with no API key"
        logger.info("listening on %s %s; loading the model", self._url, key)
        loader = Child(["loader", 0], self._settings, self._from_loader)
        self._start(self._await_loader(loader))
        self._add_engine()
        for index in range(len(self._listeners)):
            self._start(self._keep_worker(index))
        self._start(self._watch())
        await self._stopping.wait()
        if self._error is None:
            await self._drain()
        await self._end(loader)
        if self._error:
            raise self._error

    def _start(self, work: Coroutine[object, object, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._error = self._error or error
                self._stopping.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)

    def _on_signal(self, number: int) -> None:
        # A second SIGTERM is no sign of impatience: wrappers forward the one that the group also got.
        self._hurry = self._stopping.is_set() and number == STOP_SIGNALS[1]
        self._stopping.set()

    def _from_loader(self, loader: Child, message: Message) -> None:
        if isinstance(message, messages.Loaded):
            self._loaded = message
            self._names = [json.loads(spec)["name"] for spec in message.specs]
            self._models_known.set()
            self._tell_workers(message)
            for _ in message.devices[1:]:
                self._add_engine()

    async def _await_loader(self, loader: Child) -> None:
        cause = await loader.ended()
        if not (self._loaded or self._stopping.is_set()):
            advice = "run `classify pull` with the same options to see why"
            raise loader.error or ModelError(f"the process that loads the model {cause}; {advice}")

    def _add_engine(self) -> None:
        self._slots.append(slot := _EngineSlot(len(self._slots), self._settings))
        self._start(self._keep_engine(slot))

    async def _keep_engine(self, slot: _EngineSlot) -> None:
        try:
            while not self._ending:
                await self._run_engine(slot)
        except ClassifyError as error:
            self._slots.remove(slot)
            if not self._slots:
                raise
            logger.error("going on without engine %d: %s", slot.index, error.message)

    async def _run_engine(self, slot: _EngineSlot) -> None:
        slot.statuses, slot.failing, slot.trying, restart = [], [], None, slot.child is not None
        on_message = partial(self._from_engine, slot)
        slot.child = child = Child(["engine", slot.index], self._settings, on_message, [slot.activity])
        await self._models_known.wait()
        assert self._loaded
        device = self._loaded.devices[slot.index]
        child.channel.send(messages.Build(self._loaded.specs, device, slot.faults.leave_out, restart))
        cause = await child.ended()
        if self._ending:
            return
        if child.error:
            raise child.error
        at_work = slot.failing or [model for model, count in enumerate(slot.running) if count]
        for model in range(len(slot.running)):
            slot.running[model] = 0
        stepping = slot.faults.note(cause, [status.provider for status in slot.statuses], slot.trying, at_work)
        names = [self._names[model] for model in stepping]
        self._tally.add({("restarts", "engine"): 1, **{("step_downs", name): 1 for name in names}})
        blame = " on one image, which is now refused" if slot.trying and not stepping else ""
        lower = f" with {', '.join(names)} on the next provider in the list" if stepping else ""
        logger.warning("engine %d %s%s; restarting it%s", slot.index, cause, blame, lower)
        self._tell_workers(self._state())

    def _from_engine(self, slot: _EngineSlot, child: Child, message: Message) -> None:
        if isinstance(message, messages.Trying):
            slot.trying = message.suspect
        elif isinstance(message, messages.Report):
            self._tally.add(message.counts)
            self._check_engine(slot, child, message.statuses)

    def _check_engine(self, slot: _EngineSlot, child: Child, statuses: list[EngineStatus]) -> None:
        timeout = self._settings.server.inference_timeout_seconds
        if failing := [model for model, status in enumerate(statuses) if not status.provider]:
            # Some CUDA errors last as long as the process does.
            child.kill("had no working provider left")
        elif failing := [model for model, status in enumerate(statuses) if status.busy_seconds > timeout]:
            child.kill(f"hung for over {timeout:g} s (inference_timeout_seconds)")
        if failing:
            slot.failing = failing
            return
        slot.statuses = statuses
        if not child.up:
            child.up = True
            self._tell_workers(self._state())
            for worker in _up(self._workers.values()):
                child.link_to(worker, slot.index)
            running = (f"{name} on {status.provider}" for name, status in zip(self._names, statuses, strict=True))
            logger.info("ready on %s: %s", self._url, ", ".join(running))

    async def _keep_worker(self, index: int) -> None:
        false_starts = 0
        while not self._stopping.is_set():
            # We hold the socket too, so its connections wait for a replacement.
            descriptors = [self._listeners[index].fileno(), self._queue_usage]
            self._workers[index] = child = Child(["http", index], self._settings, self._from_worker, descriptors)
            cause = await child.ended()
            QueueUsage(mmap.mmap(self._queue_usage, 0), index, len(self._settings.models)).clear()
            false_starts = 0 if child.has_reported else false_starts + 1
            if false_starts == FAILURES_TO_GIVE_UP:
                raise ClassifyError("unavailable", f"HTTP process {index} cannot start: it {cause}")
            if not self._stopping.is_set():
                logger.warning("HTTP process %d %s; replacing it", index, cause)
                self._tally["restarts", "http"] += 1

    def _from_worker(self, child: Child, message: Message) -> None:
        match message:
            case messages.Report():
                self._tally.add(message.counts)
            case messages.Collect():
                self._start(self._send_totals(child))
            case messages.Drain():
                child.drained = True
            case messages.Hello():
                child.up = True
                if self._loaded:
                    child.channel.send(self._loaded)
                child.channel.send(self._state())
                for slot in self._slots:
                    if slot.child and slot.child.up:
                        slot.child.link_to(child, slot.index)
                if self._stopping.is_set():
                    child.channel.send(messages.Drain())
                child.channel.send(messages.Hello())

    async def _send_totals(self, asker: Child) -> None:
        children = _up([*self._workers.values(), *(slot.child for slot in self._slots)])
        for child in children:
            child.reported.clear()
            child.channel.send(messages.Collect())
        with suppress(TimeoutError):
            async with asyncio.timeout(_COLLECT_SECONDS):
                for child in children:
                    await child.reported.wait()
        asker.channel.send(messages.Totals(dict(self._tally)))

    def _state(self) -> messages.State:
        engines = {slot.index: slot.statuses if slot.child and slot.child.up else [] for slot in self._slots}
        return messages.State(engines, [poison for slot in self._slots for poison in slot.faults.current_poisons()])

    def _tell_workers(self, message: Message) -> None:
        for worker in _up(self._workers.values()):
            worker.channel.send(message)

    async def _watch(self) -> None:
        engine_timeout = max(_LEAST_SILENCE_SECONDS, self._settings.server.inference_timeout_seconds)
        while True:
            # Silence is counted in ticks, so that time with the whole server suspended does not count.
            await asyncio.sleep(_TICK_SECONDS)
            self._tell_workers(self._state())
            for children, timeout in (
                (_up(slot.child for slot in self._slots), engine_timeout),
                (_up(self._workers.values()), _HTTP_SILENCE_SECONDS),
            ):
                for child in children:
                    child.silent_seconds += _TICK_SECONDS
                    if child.silent_seconds > timeout:
                        child.kill(f"was frozen for {timeout:g} s")

    async def _drain(self) -> None:
        logger.info("stopping once the requests under way are answered; Ctrl-C again stops at once")
        self._tell_workers(messages.Drain())
        server = self._settings.server
        with suppress(TimeoutError):
            async with asyncio.timeout(server.upload_timeout_seconds + server.inference_timeout_seconds):
                while not (self._hurry or self._error or all(child.drained for child in _up(self._workers.values()))):
                    await asyncio.sleep(0.02)

    async def _end(self, loader: Child) -> None:
        self._ending = True
        for listener in self._listeners:
            listener.close()
        loader.process.terminate()
        engines = [slot.child for slot in self._slots if slot.child]
        for child in engines:
            # Nothing in an engine needs saving, and whatever it still holds gets 503.
            child.kill("was stopped")
        children = [*engines, *self._workers.values(), loader]
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                for child in children[:-1]:
                    await (child.ended() if child in engines else child.channel.close())
                for child in children:
                    await child.ended()
        for child in children:
            child.kill("was stopped")
            child.process.wait()


def _up(children: Iterable[Child | None]) -> list[Child]:
    return [child for child in children if child and child.up]
