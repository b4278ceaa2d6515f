"""The service with its engine in the same process, for `uvicorn onnx_classify.api:app` and for Windows."""

import asyncio
import logging
import mmap
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from ..config.loader import load_settings
from ..config.settings import Settings
from ..engine.interface import Engine, EngineStatus
from .admission import QueueUsage, usage_bytes
from .loading import REPORT_SECONDS, LocalEngines, load_specs
from .logs import configure_logging
from .metrics import Counts
from .service import Model, Service


@asynccontextmanager
async def embedded_service(settings: Settings | None = None) -> AsyncIterator[Service]:
    settings = settings or load_settings()
    if not logging.getLogger("onnx_classify").hasHandlers():
        configure_logging(settings.server.log_format, ours_only=True)
    engines = LocalEngines(settings)

    async def totals() -> Counts:
        service.tally.add(engines.report().counts)
        return service.tally

    async def keep_fresh() -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await totals()
            service.refresh()

    count = len(settings.models)
    service = Service(settings, QueueUsage(mmap.mmap(-1, usage_bytes(1, count)), 0, count), totals)
    async with AsyncExitStack() as stack:
        for index, spec in enumerate(await asyncio.to_thread(load_specs, settings)):
            engine = await asyncio.to_thread(engines.load, spec)
            stack.push_async_callback(asyncio.to_thread, engine.close)
            service.models.append(Model(index, spec, settings.models[index], engine, partial(_replicas, engine)))
        service.refresh()
        stack.callback(asyncio.create_task(keep_fresh()).cancel)
        yield service


def _replicas(engine: Engine) -> list[EngineStatus]:
    return [status] if (status := engine.status()).provider else []
