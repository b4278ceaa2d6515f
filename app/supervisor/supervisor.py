"""The supervisor starts the other processes, connects them, replaces any that die or hang, and stops them."""

import asyncio
import itertools
import logging
import mmap
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress

from ..config.settings import Settings
from ..core.host import create_shared_memory
from ..errors import ClassifyError
from ..serving.admission import QueueUsage, usage_bytes
from ..serving.http.listening import address_of, url_of
from ..serving.metrics import Tally
from ..serving.reloading import Reloader, SettingsSource
from . import control
from .children import STOP_SIGNALS, Child, those_up
from .faults import FAILURES_TO_GIVE_UP
from .generation import EXIT_SECONDS, ProcessGeneration

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_LEAST_SILENCE_SECONDS = 2
_HTTP_SILENCE_SECONDS = 30
_COLLECT_SECONDS = 0.5


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        source: SettingsSource,
        listeners: list[socket.socket],
        grpc_port: socket.socket | None,
    ) -> None:
        self._settings, self._source = settings, source
        self._listeners, self._grpc_port = listeners, grpc_port
        self._url = url_of(settings.server, listeners[0])
        self._queue_usage = create_shared_memory(usage_bytes(len(listeners)))
        self._tally = Tally()
        self._workers: dict[int, Child] = {}
        self._generations: list[ProcessGeneration] = []
        """This holds the generation that serves and, during a reload, the one before or after it."""
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._hurry = False
        self._error: BaseException | None = None

    async def run(self) -> None:
        """Serve until a signal says to stop, or raise what made it impossible."""
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self._on_signal, number)
        self._reloader = Reloader(self._source, self._settings, self._create_generation, self._switch, self._tally)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.ask)
        key = "with an API key" if self._settings.server.api_key else "with no API key"
        logger.info("listening on %s %s; loading the model", self._url, key)
        if self._grpc_port:
            logger.info("gRPC is on %s", address_of(self._grpc_port))
        for index in range(len(self._listeners)):
            self._start(self._keep_worker(index))
        self._start(self._watch())
        reloading = self._start(self._keep_reloading())
        self._start(self._await_failure())
        await self._stopping.wait()
        if self._error is None:
            await self._drain()
        reloading.cancel()
        await asyncio.wait([reloading])
        await self._end()
        if self._error:
            raise self._error

    def _start(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._error = self._error or error
                self._stopping.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    def _on_signal(self, number: int) -> None:
        # A second SIGTERM is no sign of impatience: wrappers forward the one that the group also got.
        self._hurry = self._stopping.is_set() and number == STOP_SIGNALS[1]
        self._stopping.set()

    def _create_generation(self, settings: Settings) -> ProcessGeneration:
        before = [self._reloader.current] if self._generations else []
        engines_before = max(1, len(before[0].slots)) if before else 0
        generation = ProcessGeneration(next(self._numbers), settings, self._tally, self._url, engines_before)
        self._generations = [*before, generation]
        return generation

    async def _keep_reloading(self) -> None:
        first = self._reloader.current
        try:
            await first.load()
        except ClassifyError:
            # If files were replaced under the engines, a reload follows. Otherwise `_await_failure` ends the server.
            if not first.specs:
                raise
        await self._reloader.run()

    async def _switch(self, old: ProcessGeneration, new: ProcessGeneration) -> None:
        new.end_trial()
        for worker in those_up(self._workers.values()):
            new.serve(worker)
        while old.workers:
            await asyncio.sleep(0.02)
        await self._collect(old.engines)

    async def _await_failure(self) -> None:
        """Raise once the models have lost their last engine, unless a reload is on its way."""
        reloader = self._reloader
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if reloader.current.error and not await reloader.is_due() and (error := reloader.current.error):
                raise error

    async def _keep_worker(self, index: int) -> None:
        false_starts = 0
        while not self._stopping.is_set():
            # We hold the socket too, so its connections wait for a replacement.
            descriptors = [self._listeners[index].fileno(), self._queue_usage]
            descriptors += [self._grpc_port.fileno()] if self._grpc_port else []
            self._workers[index] = child = Child(["http", index], self._settings, self._from_worker, descriptors)
            cause = await child.ended()
            for generation in self._generations:
                generation.workers.discard(child)
            QueueUsage(mmap.mmap(self._queue_usage, 0), index).clear()
            false_starts = 0 if child.has_reported else false_starts + 1
            if false_starts == FAILURES_TO_GIVE_UP:
                raise ClassifyError("unavailable", f"HTTP process {index} cannot start: it {cause}")
            if not self._stopping.is_set():
                logger.warning("HTTP process %d %s; replacing it", index, cause)
                self._tally["restarts", "http"] += 1

    def _from_worker(self, child: Child, message: control.Message) -> None:
        match message:
            case control.Heartbeat():
                self._tally.add(message.counts)
            case control.Collect():
                self._start(self._send_totals(child))
            case control.Drain():
                child.drained = True
            case control.Released():
                for generation in self._generations:
                    if generation.number == message.generation:
                        generation.workers.discard(child)
            case control.Hello():
                child.up = True
                self._reloader.current.serve(child)
                child.channel.send(control.Reloads(self._reloader.status))
                if self._stopping.is_set():
                    child.channel.send(control.Drain())
                child.channel.send(control.Hello())

    def _engines(self) -> list[Child]:
        return [child for generation in self._generations for child in generation.engines]

    async def _send_totals(self, asker: Child) -> None:
        await self._collect([*those_up(self._workers.values()), *self._engines()])
        # Whoever has seen a reload counted may ask any HTTP process how it went.
        self._tell_workers(control.Reloads(self._reloader.status))
        asker.channel.send(control.Totals(dict(self._tally)))

    async def _collect(self, children: list[Child]) -> None:
        """Bring the children's counts up to date."""
        for child in children:
            child.reported.clear()
            child.channel.send(control.Collect())
        with suppress(TimeoutError):
            async with asyncio.timeout(_COLLECT_SECONDS):
                for child in children:
                    await child.reported.wait()

    def _tell_workers(self, message: control.Message) -> None:
        for worker in those_up(self._workers.values()):
            worker.channel.send(message)

    async def _watch(self) -> None:
        engine_timeout = max(_LEAST_SILENCE_SECONDS, self._settings.server.inference_timeout_seconds)
        while True:
            # Silence is counted in ticks, so that time with the whole server suspended does not count.
            await asyncio.sleep(_TICK_SECONDS)
            self._tell_workers(control.Reloads(self._reloader.status))
            for generation in self._generations:
                generation.tell_state()
            for children, timeout, setting in (
                (self._engines(), engine_timeout, " (inference_timeout_seconds)"),
                (those_up(self._workers.values()), _HTTP_SILENCE_SECONDS, ""),
            ):
                for child in children:
                    child.silent_seconds += _TICK_SECONDS
                    if child.silent_seconds > timeout:
                        child.kill(f"was frozen for {timeout:g} s{setting}")

    async def _drain(self) -> None:
        logger.info("stopping once the requests under way are answered; Ctrl-C again stops at once")
        self._tell_workers(control.Drain())
        server = self._settings.server
        with suppress(TimeoutError):
            async with asyncio.timeout(server.upload_timeout_seconds + server.inference_timeout_seconds):
                workers = self._workers.values()
                while not (self._hurry or self._error or all(child.drained for child in those_up(workers))):
                    await asyncio.sleep(0.02)

    async def _end(self) -> None:
        for listener in self._listeners:
            listener.close()
        for generation in self._generations:
            await generation.close()
        workers = list(self._workers.values())
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_SECONDS):
                for child in workers:
                    await child.channel.close()
                for child in workers:
                    await child.ended()
        for child in workers:
            child.kill("was stopped")
            child.process.wait()
