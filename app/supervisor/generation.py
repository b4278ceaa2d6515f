"""The processes that load and run one set of models. A reload starts another set, so the old memory is freed whole."""

import asyncio
import logging
import mmap
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial

from ..config.settings import MIB, Settings
from ..core.host import available_memory, create_shared_memory
from ..core.spec import ModelSpec
from ..engine.protocol import EngineStatus
from ..errors import ClassifyError, ModelError
from ..serving.ipc.messages import Fingerprint
from ..serving.metrics import Tally
from ..serving.watching import Stamps, files_of, stamp
from . import control
from .children import Child, those_up
from .faults import FaultRecord

logger = logging.getLogger(__name__)

EXIT_SECONDS = 5
# A container that runs out of memory may be killed whole, so a reload gives up a little before that.
_SPARE_BYTES = 64 * MIB


class _EngineSlot:
    def __init__(self, index: int, settings: Settings) -> None:
        self.index = index
        self.faults = FaultRecord([model.providers for model in settings.models])
        self.child: Child | None = None
        self.statuses: list[EngineStatus] = []
        self.trying: Fingerprint | None = None
        self.activity = create_shared_memory(8 * len(settings.models))
        self.running = memoryview(mmap.mmap(self.activity, 0)).cast("q")
        """The engine keeps this above 0 for a model that is loading or has images."""
        self.failing: list[int] = []
        """The engine was killed because of these models."""

    def close(self) -> None:
        self.running.release()
        os.close(self.activity)


class ProcessGeneration:
    def __init__(self, number: int, settings: Settings, tally: Tally, url: str, engines_before: int = 0) -> None:
        """Start the processes. Beside `engines_before` older engines they are on trial, and get no second try."""
        self.number, self.settings = number, settings
        self.specs: list[ModelSpec] = []
        self.stamps: Stamps = {}
        self.slots: list[_EngineSlot] = []
        self.workers: set[Child] = set()
        """These HTTP processes send images to the generation."""
        self.error: BaseException | None = None
        """This is set once no engine is left."""
        self._tally, self._url, self._engines_before = tally, url, engines_before
        self._on_trial, self._closed = engines_before > 0, False
        self._loaded: control.Loaded | None = None
        self._models_known = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._loader = self._start_child("loader", 0, self._from_loader)
        self._start(self._await_loader())
        self._add_engine()

    @property
    def engines(self) -> list[Child]:
        return those_up(slot.child for slot in self.slots)

    def replicas(self, model: int) -> list[EngineStatus]:
        return [slot.statuses[model] for slot in self.slots if slot.statuses]

    async def load(self) -> None:
        while not self.error and len(self.engines) < len(self.slots):
            if self._on_trial and available_memory() < _SPARE_BYTES:
                advice = "they need room beside the old ones, so add memory or restart the server"
                raise ClassifyError("out_of_memory", f"the new models do not fit in this host's memory; {advice}")
            await asyncio.sleep(0.02)
        if self.error:
            raise self.error

    def end_trial(self) -> None:
        self._on_trial = False
        for child in self.engines:
            child.set_expendable(False)

    def serve(self, worker: Child) -> None:
        self.workers.add(worker)
        for slot in self.slots:
            if slot.child and slot.child.up:
                slot.child.connect_to(worker, self.number, slot.index)
        worker.channel.send(self._state())
        self._send_models(worker)

    def tell_state(self) -> None:
        state = self._state()
        for worker in self.workers:
            worker.channel.send(state)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for task in self._tasks:
            task.cancel()
        self._loader.process.terminate()
        engines = [slot.child for slot in self.slots if slot.child]
        for child in engines:
            # Nothing in an engine needs saving, and whatever it still holds gets 503.
            child.kill("was stopped")
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(EXIT_SECONDS):
                    for child in (*engines, self._loader):
                        await child.ended()
        finally:
            self._loader.kill("was stopped")
            while self.slots:
                self.slots.pop().close()
            self._tasks.clear()

    def _start(self, work: Coroutine[object, object, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                self.error = self.error or task.exception()

        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(finished)

    def _start_child(
        self, role: str, index: int, on_message: Callable[[Child, control.Message], None], *descriptors: int
    ) -> Child:
        child = Child([role, index], self.settings, on_message, descriptors)
        if self._on_trial:
            child.set_expendable(True)
        return child

    def _send_models(self, worker: Child) -> None:
        if self._loaded:
            worker.channel.send(control.Serve(self.number, self.settings.model_dump_json(), self._loaded.specs))

    def _from_loader(self, loader: Child, message: control.Message) -> None:
        if isinstance(message, control.Loaded) and not self._closed:
            self._loaded = message
            self.specs = [ModelSpec.model_validate_json(spec) for spec in message.specs]
            self.stamps = stamp(files_of(self.settings, self.specs))
            self._models_known.set()
            for worker in self.workers:
                self._send_models(worker)
            for _ in message.devices[1:]:
                self._add_engine()

    async def _await_loader(self) -> None:
        cause = await self._loader.ended()
        if not self._loaded:
            raise self._loader.error or _died_loading(self._loader, cause)

    def _add_engine(self) -> None:
        self.slots.append(slot := _EngineSlot(len(self.slots), self.settings))
        self._start(self._keep_engine(slot))

    async def _keep_engine(self, slot: _EngineSlot) -> None:
        try:
            while True:
                await self._run_engine(slot)
        except ClassifyError as error:
            assert self._loaded
            self.slots.remove(slot)
            slot.close()
            # A GPU that the old models have lost is no reason to refuse the new ones.
            if len(self.slots) < (min(self._engines_before, len(self._loaded.devices)) if self._on_trial else 1):
                # The task's callback comes a turn later, and `load` would meanwhile find no engine missing.
                self.error = self.error or error
                raise
            logger.error("going on without engine %d: %s", slot.index, error.message)

    async def _run_engine(self, slot: _EngineSlot) -> None:
        slot.statuses, slot.failing, slot.trying = [], [], None
        slot.child = child = self._start_child("engine", slot.index, partial(self._from_engine, slot), slot.activity)
        await self._models_known.wait()
        assert self._loaded
        device = self._loaded.devices[slot.index]
        child.channel.send(control.Build(self._loaded.specs, device, slot.faults.leave_out))
        cause = await child.ended()
        if child.error or self._on_trial:
            raise child.error or _died_loading(child, cause)
        at_work = slot.failing or [model for model, count in enumerate(slot.running) if count]
        for model in range(len(slot.running)):
            slot.running[model] = 0
        stepping = slot.faults.note(cause, [status.provider for status in slot.statuses], slot.trying, at_work)
        names = [self.specs[model].name for model in stepping]
        self._tally.add({("restarts", "engine"): 1, **{("step_downs", name): 1 for name in names}})
        blame = " on one image, which is now refused" if slot.trying and not stepping else ""
        lower = f" with {', '.join(names)} on the next provider in the list" if stepping else ""
        logger.warning("engine %d %s%s; restarting it%s", slot.index, cause, blame, lower)
        self.tell_state()

    def _from_engine(self, slot: _EngineSlot, child: Child, message: control.Message) -> None:
        if isinstance(message, control.Trying):
            slot.trying = message.suspect
        elif isinstance(message, control.Heartbeat):
            self._tally.add(message.counts)
            self._check_engine(slot, child, message.statuses)

    def _check_engine(self, slot: _EngineSlot, child: Child, statuses: list[EngineStatus]) -> None:
        timeout = self.settings.server.inference_timeout_seconds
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
            self.tell_state()
            for worker in self.workers:
                child.connect_to(worker, self.number, slot.index)
            running = (f"{spec.name} on {status.provider}" for spec, status in zip(self.specs, statuses, strict=True))
            logger.info("%s: %s", "loaded" if self._on_trial else f"ready on {self._url}", ", ".join(running))

    def _state(self) -> control.State:
        engines = {slot.index: slot.statuses if slot.child and slot.child.up else [] for slot in self.slots}
        poisons = [poison for slot in self.slots for poison in slot.faults.current_poisons()]
        return control.State(engines, poisons, self.number)


def _died_loading(child: Child, cause: str) -> ModelError:
    # Linux sends SIGKILL when memory runs out.
    starved = child.process.returncode == -signal.SIGKILL and not child.killed_for
    advice = "the host may be out of memory" if starved else "run `classify pull` with the same options to see why"
    return ModelError(f"the process that loads the model {cause}; {advice}")
