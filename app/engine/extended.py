"""The engine in this process, with what a model's own graph does not give: embeddings, heat maps and previews.

If the settings ask for them, it runs a graph that has those outputs. Otherwise it runs the model as it is, and opens
a second engine when an image first asks.
"""

import copy
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import msgspec

from ..config.settings import Limits, ModelSettings
from ..core.failures import describe
from ..core.spec import ModelSpec
from ..errors import ImageError, NoProviderError
from ..models.derived.outputs import with_outputs_for
from ..preprocess import Pixels
from ..runtime import Options
from ..system.host import available_cpus
from .future import Future
from .interface import EngineStatus
from .items import Answer, Item, Outcome
from .local import LocalEngine
from .queues import Job

_EXTRAS = frozenset({"embedding", "heat_map"})
_FROM_THE_PICTURE = frozenset({"heat_map", "preview"})
SLOW_HEADS = _EXTRAS | _FROM_THE_PICTURE
"""An image that asks for one may wait seconds: for the second engine to load, or for occlusion."""
_MOST_HEAT_MAP_THREADS = 8


class _Relay(Future):
    """Stands for an image that is handed to an engine later."""

    __slots__ = ("inner",)

    def __init__(self) -> None:
        super().__init__(threading.Lock())
        self.inner: Future | None = None

    def cancel(self) -> None:
        super().cancel()
        if self.inner:
            self.inner.cancel()

    def follow(self, inner: Future) -> None:
        self.resolve(inner.result())


class ExtendedEngine(LocalEngine):
    def __init__(
        self,
        spec: ModelSpec,
        settings: ModelSettings,
        limits: Limits,
        cache_dir: Path,
        options: Options,
        *,
        on_batch: Callable[[int, float], None] | None = None,
    ) -> None:
        running = with_outputs_for(spec, spec.default_heads, cache_dir)
        self._relayed = _FROM_THE_PICTURE | (_EXTRAS - running.extra_outputs.keys())
        self._full_spec = cache(partial(with_outputs_for, spec, _EXTRAS, cache_dir))
        # As for a few images: it builds nothing slowly, and grows if it gets busy.
        small = replace(options, workload="few", retries=False)
        self._open_second = partial(
            LocalEngine, settings=settings, limits=limits, cache_dir=cache_dir, options=small, on_batch=on_batch
        )
        self._second: LocalEngine | None = None
        # Their threads start with their first task.
        self._router = ThreadPoolExecutor(1, "classify-extras")
        self._mappers = ThreadPoolExecutor(min(available_cpus(), _MOST_HEAT_MAP_THREADS), "classify-heat-map")
        self._previewers = ThreadPoolExecutor(1, "classify-preview")  # apart, since occlusion can take seconds
        self._occluding = threading.Lock()
        super().__init__(running, settings, limits, cache_dir, options, on_batch=on_batch)

    def submit(self, items: Sequence[Item]) -> list[Future]:
        for item in items:
            if not self._relayed.isdisjoint(item.heads):
                return self._submit_with_relays(items)
        return self._queues.add(items)

    def run_if_idle(self, item: Item) -> Future | None:
        return super().run_if_idle(item) if self._relayed.isdisjoint(item.heads) else None

    def status(self) -> EngineStatus:
        status = super().status()
        if self._second:
            second = self._second.status()
            status.queued_images += second.queued_images
            status.busy_seconds = max(status.busy_seconds, second.busy_seconds)
        return status

    def close(self) -> None:
        self._router.shutdown()
        self._mappers.shutdown()
        self._previewers.shutdown()
        if self._second:
            self._second.close()
        super().close()

    def _submit_with_relays(self, items: Sequence[Item]) -> list[Future]:
        relays = {at: _Relay() for at, item in enumerate(items) if not self._relayed.isdisjoint(item.heads)}
        plain = iter(self._queues.add([item for at, item in enumerate(items) if at not in relays]))
        self._router.submit(self._route, [(items[at], relay) for at, relay in relays.items()])
        return [relays.get(at) or next(plain) for at in range(len(items))]

    def _route(self, waiting: list[tuple[Item, _Relay]]) -> None:
        try:
            for item, relay in waiting:
                if relay.outcome is None:
                    self._start(item, relay)
        except Exception as error:
            cause, plan = describe(error), self._runner.plan
            if plan.build_dir and isinstance(error, NoProviderError):  # `classify pull` alone would not build it
                others = [f"{rung}: {reason}" for rung, reason in error.passed_over.items() if rung != plan.rung]
                remedy = "set `embedding` and `heat_map`, or list a further provider that works"
                cause = "; ".join([f"{plan.rung} builds nothing inside a request", *others, remedy])
            failure = ImageError("inference_failed", f"the model cannot give embeddings or heat maps: {cause}")
            for _, relay in waiting:
                relay.resolve(failure)

    def _start(self, item: Item, relay: _Relay) -> None:
        # An output that the settings asked for, and that is missing all the same, is one that no graph has.
        missing = _EXTRAS.intersection(item.heads) - self._spec.extra_outputs.keys() - self._spec.default_heads.keys()
        submit = self._queues.add
        if missing and not missing.isdisjoint(self._full_spec().extra_outputs):
            self._second = self._second or self._open_second(self._full_spec())
            submit = self._second.submit
        if _FROM_THE_PICTURE.intersection(item.heads):
            [relay.inner] = submit([msgspec.structs.replace(item, keep_picture=True)])
            pool = self._mappers if "heat_map" in item.heads else self._previewers
            pool.submit(self._finish_picture, item, relay, relay.inner)
        else:
            [relay.inner] = submit([item])
            relay.inner.when_done(relay.follow)

    def _finish_picture(self, item: Item, relay: _Relay, inner: Future) -> None:
        from .pictures import add_heat_map, add_preview

        outcome = inner.result()
        try:
            if isinstance(outcome, Answer) and relay.outcome is None:
                if "heat_map" in item.heads:
                    add_heat_map(outcome, item, self._spec, self._limits, partial(self._run_pictures, item, relay))
                if "preview" in item.heads:
                    add_preview(outcome, item, self._spec, self._limits)
                if not item.keep_picture:
                    outcome.picture = None
        except ImageError as error:
            outcome = error.with_traceback(None)
        except Exception as error:
            outcome = ImageError("inference_failed", f"its heat map or preview failed: {describe(error)}")
        relay.resolve(outcome)

    def _run_pictures(self, item: Item, relay: _Relay, pictures: Sequence[Pixels]) -> list[list[float]]:
        """The outputs for pictures that are fitted already. One batch at a time, which leaves room for other images."""
        outcomes: list[Outcome] = []
        with self._occluding:
            while rest := pictures[len(outcomes) : len(outcomes) + self._runner.max_batch_size]:
                if isinstance(relay.outcome, ImageError):
                    raise ImageError("unavailable", relay.outcome.message)
                like, now, lock = Item(b"", {"logits": True}, item.inputs), time.perf_counter(), threading.Lock()
                jobs = [Job(like, Future(lock), 0, now, picture) for picture in rest]
                self._queues.finish_decoding(0, jobs)
                outcomes += [job.future.result() for job in jobs]
        for outcome in outcomes:
            if isinstance(outcome, ImageError):
                raise copy.copy(outcome)
        return [outcome.values["logits"] for outcome in outcomes if isinstance(outcome, Answer)]
