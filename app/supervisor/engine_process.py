"""An engine's process runs every model on one device, and reports to the supervisor."""

import asyncio
import gc
import importlib
import mmap
import os

import uvloop

from ..core.spec import ModelSpec
from ..serving.ipc.channel import read_frame
from ..serving.ipc.engine_server import EngineServer
from ..serving.loading import REPORT_SECONDS, LocalEngines
from .children import Parent
from .control import Build, Collect, Heartbeat, Trying


def run_engine(parent: Parent, activity: int) -> None:
    """Load the models and serve them. After a crash, the supervisor reads in `activity` which were at work."""
    # The slow imports are done while the loader is still at work.
    importlib.import_module("..engine.local", __package__)
    build = read_frame(parent.control, Build)
    specs = [ModelSpec.model_validate_json(spec) for spec in build.specs]
    engines, running = LocalEngines(parent.settings), memoryview(mmap.mmap(activity, 0)).cast("q")
    for index, spec in enumerate(specs):
        running[index] = 1
        engines.load(spec, build.device_id, build.leave_out[index])
        running[index] = 0
    gc.freeze()
    uvloop.run(_serve(parent, engines, running))


async def _serve(parent: Parent, engines: LocalEngines, running: memoryview) -> None:
    # The control socket stays blocking: `Trying` must have left this process before the image can crash it.
    def answer() -> None:
        try:
            read_frame(parent.control, Collect)
            parent.tell(Heartbeat(engines.take_counts(), engines.statuses(), asked=True))
        except (EOFError, OSError):
            os._exit(0)

    server = EngineServer(engines.engines, running, lambda suspect: parent.tell(Trying(suspect)))
    asyncio.get_running_loop().add_reader(parent.control, answer)
    parent.control.setblocking(True)
    parent.accept_channels(lambda sock, arena, *_: server.attach(sock, arena))
    while True:
        parent.tell(Heartbeat(engines.take_counts(), statuses := engines.statuses()))
        server.reply_to_cancelled(max(status.busy_seconds for status in statuses))
        await asyncio.sleep(REPORT_SECONDS)
