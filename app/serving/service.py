"""What the requests of one process share: the models, the queue, the phase and the metrics."""

import asyncio
import functools
import hashlib
import logging
import platform
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from ..config.settings import ModelSettings, Settings
from ..core.spec import InputValue, ModelSpec
from ..engine.protocol import Engine, EngineStatus
from ..errors import ClassifyError, RequestError
from ..version import VERSION
from .access import api_key_of
from .admission import QueueUsage, default_queue_limit
from .metrics import Counts, Observations, render
from .redaction import without_paths
from .reloading import ReloadStatus
from .tracing import Tracer

logger = logging.getLogger(__name__)

MODEL_VERSION = "1"
"""A model has this one version, in the protocols that number them."""


@dataclass
class Model:
    """This is one version of a model. A request keeps the one that it found, so its scores and labels match."""

    index: int
    spec: ModelSpec
    settings: ModelSettings
    engine: Engine
    replicas: Callable[[], list[EngineStatus]]
    """This gives the status of each working copy of the model, one for each GPU."""
    queue_limit: int = 0
    open_requests: int = 0

    @functools.cached_property
    def revision(self) -> str:
        described = self.spec.model_dump_json(exclude={"path", "as_found"})
        described += self.settings.model_dump_json(include={"inputs"})
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def bind(self, values: Mapping[str, object]) -> tuple[InputValue, ...]:
        """Return the model's further inputs, from a request's values and the configured ones."""
        if not values and not self.spec.further_inputs:
            return ()
        from ..core.inputs import bind_inputs

        return bind_inputs(self.spec, {**self.settings.inputs, **values})


class Service:
    """The service's owner calls `switch` to give it models, and `refresh` when an engine's status changes."""

    def __init__(self, settings: Settings, queue: QueueUsage, totals: Callable[[], Awaitable[Counts]]) -> None:
        """`totals` gives the counts of the whole server, of which `seen` is this process's part."""
        self.settings = settings
        self.queue = queue
        self.seen = Observations()
        self.models: list[Model] = []
        self.phase = "loading"
        self.reload = ReloadStatus()
        self.open_requests = 0
        self.tracer: Tracer | None = None
        self.logs_requests = settings.server.log_format == "json"
        self.key = api_key_of(settings.server)
        self._totals = totals

    def switch(self, settings: Settings, models: list[Model]) -> None:
        """Give these models to new requests. Open requests keep the models that they have."""
        self.settings, self.models, self.key = settings, models, api_key_of(settings.server)
        self.refresh()

    async def wait_until_unused(self, models: Sequence[Model]) -> None:
        """Wait until the requests that hold these models finish, for at most as long as a shutdown would."""
        server = self.settings.server
        deadline = time.monotonic() + server.upload_timeout_seconds + server.inference_timeout_seconds
        while any(model.open_requests for model in models) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def refresh(self) -> None:
        statuses = [model.engine.status() for model in self.models]
        for model, status in zip(self.models, statuses, strict=True):
            if status.provider:
                model.queue_limit = self.settings.limits.max_queued_images or default_queue_limit(model.replicas())
        if self.phase != "draining" and statuses and all(status.provider for status in statuses):
            self.phase = "ready"
        elif self.phase == "ready":
            self.phase = "restarting"

    def drain(self) -> None:
        """Admit no more requests. Those that are open go on."""
        self.phase = "draining"

    def require_ready(self) -> None:
        if self.phase != "ready":
            doing = "shutting down" if self.phase == "draining" else f"{self.phase} its models"
            raise RequestError("unavailable", f"the server is {doing}; try again shortly")

    def redacted(self, error: ClassifyError) -> ClassifyError:
        """Return an error as a client may see it, and log it whole if that differs."""
        if (message := without_paths(error.message, self.settings)) == error.message:
            return error
        logger.warning("%s", error.message)
        return ClassifyError(error.code, message)

    def find_model(self, name: str | None) -> Model:
        """Return the model of this name, or the default one for None."""
        if not self.models:
            self.require_ready()
        for model in self.models:
            if name is None or name == model.spec.name:
                return model
        names = ", ".join(model.spec.name for model in self.models)
        raise RequestError("unknown_model", f"there is no model {name!r:.80}; this server has {names}")

    async def metrics(self) -> bytes:
        counts: Counts = {("restarts", "engine"): 0, ("restarts", "http"): 0, **await self._totals()}
        counts["ready",] = self.phase == "ready"
        counts["queued_bytes",] = self.queue.queued_bytes()
        counts["last_reload_failed",] = self.reload.error is not None
        counts["build_info", VERSION, platform.python_version(), _runtime_version()] = 1
        for model in self.models:
            counts["model_info", model.spec.name, model.spec.content_hash] = 1
            counts["queued_images", model.spec.name] = self.queue.queued_images(model.index)
            counts["queue_limit_images", model.spec.name] = model.queue_limit
            for provider, engines in Counter(status.provider for status in model.replicas()).items():
                counts["provider", model.spec.name, str(provider)] = engines
        return render(counts)


@functools.cache
def _runtime_version() -> str:
    """Return ONNX Runtime's version without importing it. The name of its wheel varies with the provider."""
    from importlib.metadata import distributions

    return next((each.version for each in distributions() if (each.name or "").startswith("onnxruntime")), "")
