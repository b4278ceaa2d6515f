"""The engine process: every model on one device, and reports to the supervisor."""

import asyncio
import gc
import importlib
import os

import uvloop

from ..core.spec import ModelSpec
from ..serving.link.messages import Build, Collect, Trying, read_frame
from ..serving.link.server import Dispatcher
from ..serving.loading import check_unchanged
from .children import Parent

_REPORT_SECONDS = 0.25


def run_engine(parent: Parent) -> None:
    # While the loader is still at work.
    importlib.import_module("..engine.local", __package__)
    build: Build = read_frame(parent.control, Build)
    specs = [ModelSpec.model_validate_json(spec) for spec in build.specs]
    if build.restart:
        check_unchanged(specs, parent.settings)
    dispatcher = Dispatcher(
        parent.settings,
        specs,
        device_id=build.device_id,
        leave_out=build.leave_out,
        announce=lambda suspect: parent.tell(Trying(suspect)),
    )
    gc.freeze()
    uvloop.run(_serve(parent, dispatcher))


async def _serve(parent: Parent, dispatcher: Dispatcher) -> None:
    # The control socket stays blocking: `Trying` must have left this process before the image can crash it.
    def answer() -> None:
        try:
            read_frame(parent.control, Collect)
            parent.tell(dispatcher.report(asked=True))
        except (EOFError, OSError):
            os._exit(0)

    asyncio.get_running_loop().add_reader(parent.control, answer)
    parent.control.setblocking(True)
    parent.watch_door(dispatcher.attach)
    while True:
        parent.tell(dispatcher.report())
        await asyncio.sleep(_REPORT_SECONDS)
