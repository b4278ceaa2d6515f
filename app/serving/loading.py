"""Finding the configured models, choosing the GPUs for them, and starting their engines in this process."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..config.settings import Settings, model_name
from ..core.spec import ModelSpec
from ..engine.protocol import EngineStatus
from ..errors import ConfigError
from ..heads.asking import check_min_score
from .admission import MOST_MODELS
from .metrics import Counts, Tally

if TYPE_CHECKING:
    from ..engine.local import LocalEngine

REPORT_SECONDS = 0.25


class LocalEngines:
    """This holds an engine for each model, and counts their batches."""

    def __init__(self, settings: Settings) -> None:
        self.engines: list[LocalEngine] = []
        self._settings = settings
        self._step_downs: dict[str, int] = {}
        self._batches: deque[tuple[str, int, float]] = deque()

    def load(self, spec: ModelSpec, device_id: int | None = None, leave_out: Mapping[str, str] | None = None) -> None:
        """Start the next model in the settings. This blocks until it has run on a provider."""
        from ..engine.local import LocalEngine
        from ..runtime import RuntimeOptions

        engine = LocalEngine(
            spec,
            self._settings.models[len(self.engines)],
            self._settings.limits,
            self._settings.cache_dir,
            RuntimeOptions("serve", leave_out or {}, device_id),
            on_batch=lambda size, seconds: self._batches.append((spec.name, size, seconds)),
        )
        self.engines.append(engine)
        self._step_downs[spec.name] = 0

    def statuses(self) -> list[EngineStatus]:
        return [engine.status() for engine in self.engines]

    def take_counts(self) -> Counts:
        """Return what has been counted since the last call."""
        tally, batches = Tally(), [self._batches.popleft() for _ in range(len(self._batches))]
        for name in {batch[0] for batch in batches}:
            tally.observe(("batch_size", name), (size for model, size, _ in batches if model == name))
            tally.observe(("batch_seconds", name), (seconds for model, _, seconds in batches if model == name))
        for name, status in zip(self._step_downs, self.statuses(), strict=True):
            tally["step_downs", name] = status.step_downs - self._step_downs[name]
            self._step_downs[name] = status.step_downs
        return dict(tally)


def load_specs(settings: Settings) -> list[ModelSpec]:
    from ..models.model_loader import load_model

    names = [model_name(model) for model in settings.models]
    if len(names) > MOST_MODELS:
        raise ConfigError(f"a server takes at most {MOST_MODELS} models, not {len(names)}; start several servers")
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"two models are called {name!r}; give each [[models]] table a `name` of its own")
    specs = [load_model(model, settings.cache_dir, is_served=True) for model in settings.models]
    for spec in specs:
        check_min_score(spec, settings.min_score)
    return specs


def choose_devices(settings: Settings) -> list[int | None]:
    """Return an entry for each engine process: its GPU, or None to leave that to the config."""
    from ..backends.rungs import gpu_backends

    pinned = any("device_id" in options for model in settings.models for options in model.provider_options.values())
    backends = [] if pinned else gpu_backends(rung for model in settings.models for rung in model.providers)
    count = max((backend.device_count() for backend in backends), default=0)
    return list(range(count)) if count > 1 else [None]
