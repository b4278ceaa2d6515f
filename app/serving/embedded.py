"""The service with its engines in the same process: for `create_app`, for plain uvicorn and for Windows."""

import asyncio
import logging
import mmap
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from ..config.settings import Settings
from ..core.spec import ModelSpec
from ..engine.protocol import EngineStatus
from ..version import PACKAGE
from .admission import QueueUsage, usage_bytes
from .loading import REPORT_SECONDS, LocalEngines, load_specs
from .logs import configure_logging
from .metrics import Counts, Tally
from .reloading import Reloader, SettingsSource
from .service import Model, Service
from .tracing import open_tracer
from .watching import Stamps, files_of, stamp


class _LocalGeneration:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.engines = settings, LocalEngines(settings)
        self.specs: list[ModelSpec] = []
        self.stamps: Stamps = {}
        thread = ThreadPoolExecutor(1, "classify-load")
        self._loading: Future[None] = thread.submit(self._load)
        thread.shutdown(wait=False)

    async def load(self) -> None:
        # One caller's cancellation must not stop the load, since others may be waiting for it too.
        await asyncio.shield(asyncio.wrap_future(self._loading))

    def replicas(self, model: int) -> list[EngineStatus]:
        return [status] if (status := self.engines.engines[model].status()).provider else []

    def models(self) -> list[Model]:
        return [
            Model(index, spec, self.settings.models[index], self.engines.engines[index], partial(self.replicas, index))
            for index, spec in enumerate(self.specs)
        ]

    async def close(self) -> None:
        with suppress(Exception):
            await self.load()
        await asyncio.to_thread(self._close)

    def _load(self) -> None:
        try:
            self.specs = load_specs(self.settings)
            self.stamps = stamp(files_of(self.settings, self.specs))
            for spec in self.specs:
                self.engines.load(spec)
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        for engine in self.engines.engines:
            engine.close()


class EmbeddedService:
    """This service outlasts an event loop, since a test client may bring a new one for each request."""

    def __init__(self, source: SettingsSource) -> None:
        self._source = source
        self._service: Service | None = None
        self._lock = threading.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._has_sighup = False

    def start(self) -> Service:
        """Begin to load the models, unless that has been done."""
        with self._lock:
            self._service = self._service or self._create()
            return self._service

    async def open(self) -> Service:
        """Return the service with its models loaded. After a failure, the next call tries again."""
        service = self.start()
        if not service.models:
            first = self._reloader.current
            try:
                await first.load()
            except Exception:
                if self._service is service:
                    await self.close()
                raise
            if not service.models:
                service.switch(first.settings, first.models())
        if not self._tasks or self._tasks[0].done():
            self._tasks = [asyncio.create_task(work) for work in (self._keep_fresh(service), self._reloader.run())]
        return service

    def reload_on_sighup(self) -> None:
        """Make SIGHUP reload the models, unless the program has a use of its own for the signal."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if hasattr(signal, "SIGHUP") and on_main_thread and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
            signal.signal(signal.SIGHUP, lambda *_: self._reloader.ask())
            self._has_sighup = True

    async def close(self) -> None:
        service, self._service = self._service, None
        if service is None:
            return
        if self._has_sighup:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
        reloader, tasks, self._tasks, self._has_sighup = self._reloader, self._tasks, [], False
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running)
        await reloader.current.close()
        if service.tracer:
            await asyncio.to_thread(service.tracer.close)

    async def __aenter__(self) -> Service:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _create(self) -> Service:
        settings, totals = self._source.read(), Tally()
        if not logging.getLogger(PACKAGE).hasHandlers():
            configure_logging(settings.server.log_format, ours_only=True)

        async def count() -> Counts:
            totals.add(service.seen.take())
            if service.models:
                totals.add(reloader.current.engines.take_counts())
            return totals

        async def switch(old: _LocalGeneration, new: _LocalGeneration) -> None:
            retired = service.models
            service.switch(new.settings, new.models())
            await service.wait_until_unused(retired)
            totals.add(old.engines.take_counts())

        service = Service(settings, QueueUsage(mmap.mmap(-1, usage_bytes(1)), 0), count)
        self._reloader = reloader = Reloader(self._source, settings, _LocalGeneration, switch, totals)
        service.reload, service.tracer, self._count = reloader.status, open_tracer(), count
        return service

    async def _keep_fresh(self, service: Service) -> None:
        while True:
            await self._count()
            service.refresh()
            await asyncio.sleep(REPORT_SECONDS)
