"""What an HTTP process knows of the server: its models, its engines and whether it takes requests."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ..config.settings import ModelSettings, Settings
from ..core.spec import InputValue, ModelSpec
from ..engine.interface import EngineStatus
from ..errors import RequestError
from .admission import Ledger, default_queue_limit
from .link.client import EngineProxy
from .link.messages import State
from .metrics import Counts, Tally, render

STAGES = ("upload", "queue", "decode", "inference", "total")


class Model:
    def __init__(self, index: int, spec: ModelSpec, settings: ModelSettings) -> None:
        self.index = index
        self.spec = spec
        self.name = spec.name
        self.replicas: dict[int, EngineStatus] = {}
        self.queue_limit = 0
        self._settings = settings

    def bind(self, values: Mapping[str, Any]) -> tuple[InputValue, ...]:
        if not values and not self.spec.further_inputs:
            return ()
        from ..core.inputs import bind_inputs

        return bind_inputs(self.spec, {**self._settings.inputs, **values})


class Service:
    def __init__(self, settings: Settings, ledger: Ledger, totals: Callable[[], Awaitable[Counts]]) -> None:
        self.settings = settings
        self.ledger = ledger
        self.proxy = EngineProxy()
        self.tally = Tally()
        self.stages = [self.tally.histogram("stage_seconds", stage) for stage in STAGES]
        self.models: list[Model] = []
        self.draining = False
        self.accepted = 0
        """Requests for images that were let in and are not yet answered."""
        self._engines_up = False
        self._totals = totals

    def set_specs(self, specs: Sequence[ModelSpec]) -> None:
        self.models = [Model(index, spec, self.settings.models[index]) for index, spec in enumerate(specs)]

    def set_state(self, state: State) -> None:
        self._engines_up = bool(state.engines)
        self.proxy.refuse(state.poisons)
        for model in self.models:
            model.replicas = {engine: statuses[model.index] for engine, statuses in sorted(state.engines.items())}
            if model.replicas:
                default = default_queue_limit(list(model.replicas.values()))
                model.queue_limit = self.settings.limits.max_queued_images or default

    @property
    def phase(self) -> str:
        if self.draining:
            return "draining"
        if self._engines_up and self.proxy.connected:
            return "ready"
        return "restarting" if self.models and self.models[0].queue_limit else "loading"

    def require_ready(self) -> None:
        if (phase := self.phase) != "ready":
            raise RequestError("unavailable", f"the server is {phase}; try again shortly")

    def find_model(self, name: str | None) -> Model:
        if not self.models:
            self.require_ready()
        for model in self.models:
            if name is None or name == model.name:
                return model
        names = ", ".join(model.name for model in self.models)
        raise RequestError("unknown_model", f"there is no model {name!r:.80}; this server has {names}")

    async def metrics(self) -> bytes:
        counts: Counts = {("restarts", "engine"): 0, ("restarts", "http"): 0, **await self._totals()}
        counts["ready",] = self.phase == "ready"
        counts["queued_bytes",] = self.ledger.queued_bytes()
        for model in self.models:
            counts["queued_images", model.name] = self.ledger.queued_images(model.index)
            counts["queue_limit_images", model.name] = model.queue_limit
            for provider, engines in Counter(status.provider for status in model.replicas.values()).items():
                counts["provider", model.name, str(provider)] = engines
        return render(counts)
