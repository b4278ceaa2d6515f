"""The service with its engine in the same process, for `uvicorn onnx_classify.api:app` and for Windows."""

import asyncio
import logging
import mmap
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..config.loader import load_settings
from ..config.settings import Settings
from .admission import Ledger, ledger_bytes
from .link.arena import ARENA_BYTES, Arena
from .link.messages import State
from .link.server import Dispatcher
from .loading import load_specs
from .logs import configure_logging
from .metrics import Counts
from .service import Service

_REFRESH_SECONDS = 0.25


@asynccontextmanager
async def embedded_service(settings: Settings | None = None) -> AsyncIterator[Service]:
    settings = settings or load_settings()
    if not logging.getLogger("onnx_classify").hasHandlers():
        configure_logging(settings.server.log_format, ours_only=True)
    specs = await asyncio.to_thread(load_specs, settings)
    dispatcher = await asyncio.to_thread(Dispatcher, settings, specs)

    def refresh() -> None:
        report = dispatcher.report()
        service.tally.add(report.counts)
        working = all(status.provider for status in report.statuses)
        service.set_state(State({0: report.statuses} if working else {}, []))

    async def keep_fresh() -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            refresh()

    async def totals() -> Counts:
        refresh()
        return service.tally.counts

    service = Service(settings, Ledger(mmap.mmap(-1, ledger_bytes(1, len(specs))), 0, len(specs)), totals)
    service.set_specs(specs)
    refresh()
    ours, theirs = socket.socketpair()
    memory = mmap.mmap(-1, ARENA_BYTES)
    dispatcher.attach(theirs, Arena(memory))
    service.proxy.attach(ours, Arena(memory))
    refresher = asyncio.create_task(keep_fresh())
    try:
        yield service
    finally:
        refresher.cancel()
        await service.proxy.close()
        await dispatcher.close()
