"""Finding the configured models, and the GPUs to run them on."""

from ..config.settings import Settings, model_name
from ..core.spec import ModelSpec
from ..errors import ConfigError, ModelError

_GPU_RUNGS = ("tensorrt", "cuda")


def load_specs(settings: Settings) -> list[ModelSpec]:
    from ..models.loader import load_model

    names = [model_name(model) for model in settings.models]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"two models are called {name!r}; give each [[models]] table a `name` of its own")
    return [load_model(model, settings.cache_dir) for model in settings.models]


def check_unchanged(specs: list[ModelSpec], settings: Settings) -> None:
    """New weights must not answer under the old labels, recipe and hash."""
    from ..models.graph import graph_facts

    for spec in specs:
        if graph_facts(spec.path, settings.cache_dir.expanduser().absolute()).content_hash != spec.content_hash:
            raise ModelError(f"{spec.path} has changed since the server started; start the server again to use it")


def choose_devices(settings: Settings) -> list[int | None]:
    """One entry for each engine process: its GPU, or None to leave that to the config."""
    from ..gpu.driver import gpu_count

    pinned = any("device_id" in options for model in settings.models for options in model.provider_options.values())
    wants_gpu = any(rung.lower().startswith(_GPU_RUNGS) for model in settings.models for rung in model.providers)
    count = gpu_count() if wants_gpu and not pinned else 0
    return list(range(count)) if count > 1 else [None]
