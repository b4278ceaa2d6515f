"""An HTTP process: uvicorn on an inherited socket, steered by the supervisor."""

import asyncio
import gc
import mmap
import socket
from contextlib import nullcontext

import uvicorn
import uvloop
from msgspec import msgpack

from ..api import create_server_app
from ..core.spec import ModelSpec
from ..serving.admission import QueueUsage
from ..serving.http.connection import Connection
from ..serving.http.listening import uvicorn_options
from ..serving.link.client import LinkClient, RemoteEngine
from ..serving.link.messages import Channel, Collect, Drain, Hello, Loaded, Message, Report, State, Totals
from ..serving.metrics import Counts
from ..serving.service import Model, Service
from .children import Parent

_TICK_SECONDS = 0.5


class _Server(uvicorn.Server):
    capture_signals = staticmethod(nullcontext)  # type: ignore[assignment]


class _Worker:
    def __init__(self, parent: Parent, queue: QueueUsage) -> None:
        self._parent = parent
        self._service = Service(parent.settings, queue, self._totals)
        self._client = LinkClient(self._service.refresh)
        app = create_server_app(lambda: nullcontext(self._service))
        self._server = _Server(uvicorn.Config(app, **uvicorn_options(parent.settings.server)))
        self._channel = Channel[Message](parent.control, msgpack.Decoder(Message), self._receive, self._stop)
        self._up_to_date = asyncio.Event()
        self._scrapes: list[asyncio.Future[Counts]] = []

    async def serve(self, listener: socket.socket) -> None:
        # A replacement must not answer 503 to the connections that waited for it.
        self._channel.send(Hello())
        await self._up_to_date.wait()
        self._parent.accept_links(self._client.attach)
        gc.freeze()
        ticker = asyncio.create_task(self._tick())
        await self._server.serve([listener])
        ticker.cancel()

    def _receive(self, message: Message) -> None:
        service = self._service
        match message:
            case State():
                self._client.set_state(message)
            case Loaded():
                service.models = [self._model(index, spec) for index, spec in enumerate(message.specs)]
            case Hello():
                self._up_to_date.set()
            case Collect():
                self._channel.send(Report(service.tally.take(), asked=True))
            case Totals():
                if not (scrape := self._scrapes.pop(0)).done():
                    scrape.set_result(message.counts)
            case Drain():
                service.drain()
                self._drainer = asyncio.create_task(self._drain())

    def _model(self, index: int, spec: str) -> Model:
        engine, settings = RemoteEngine(self._client, index), self._parent.settings.models[index]
        return Model(index, ModelSpec.model_validate_json(spec), settings, engine, engine.replicas)

    async def _drain(self) -> None:
        while self._service.open_requests:
            await asyncio.sleep(0.02)
        self._channel.send(Drain())

    def _stop(self) -> None:
        self._service.drain()
        for model in self._service.models:
            model.engine.close()
        self._server.should_exit = True
        self._up_to_date.set()

    async def _totals(self) -> Counts:
        scrape: asyncio.Future[Counts] = asyncio.get_running_loop().create_future()
        self._scrapes.append(scrape)
        self._channel.send(Collect())
        return await scrape

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._channel.send(Report(self._service.tally.take()))
            for connection in list(self._server.server_state.connections):
                if isinstance(connection, Connection):
                    connection.close_if_stalled(_TICK_SECONDS, self._service.settings.server.upload_timeout_seconds)


def run_http(parent: Parent, index: int, listener: int, queue: int) -> None:
    async def serve() -> None:
        worker = _Worker(parent, QueueUsage(mmap.mmap(queue, 0), index, len(parent.settings.models)))
        await worker.serve(socket.socket(fileno=listener))

    uvloop.run(serve())
