"""Runs a job's paths on Ray Data. Actors read and classify; the rows are written here, as in a local run."""

import contextlib
import logging
import logging.handlers
import math
import os
import pickle
import queue
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.settings import Settings
from ...core.inputs import bind_inputs
from ...engine.items import Outcome
from ...errors import ClassifyError, ImageError, ProviderError
from ...models.folder import write_model_folder
from ...models.loader import load_model
from ...sources.listing import chunked, pack_paths, unpack_paths
from ...sources.object_store import SCHEMES
from ...system.cache import cache_key, cached_folder
from ..executor import LocalRunner
from .cluster import connect, plan_layout

logger = logging.getLogger(__name__)

# A task is the work that is lost with a worker, so each takes seconds at most.
_CPU_TASK_IMAGES = 128
_GPU_TASK_IMAGES = 4096
# Ray Data retries for ever, which an image that crashes its worker would turn into a hang.
_TASK_ATTEMPTS = 5


@dataclass(frozen=True)
class _Job:
    settings: Settings
    model_key: str
    desk_name: str
    folder: str
    """Where relative paths start."""
    images: int
    threads: int
    keep_picture: bool


class _Desk:
    """An actor beside the driver. It hands out the model, so that workers need neither the Hub nor a shared copy."""

    def __init__(self, model_files: dict[str, bytes]) -> None:
        self._model_files = model_files
        self._attempts: Counter[int] = Counter()

    def model_files(self) -> dict[str, bytes]:
        return self._model_files

    def count_attempt(self, task: int) -> int:
        self._attempts[task] += 1
        return self._attempts[task]


class RayRunner:
    def __init__(self, settings: Settings, images: int, keep_picture: bool, address: str) -> None:
        model = settings.models[0]
        self.spec = load_model(model, settings.cache_dir)
        bind_inputs(self.spec, model.inputs)
        self._warned: set[str] = set()
        with contextlib.ExitStack() as cleanup:
            # Ray reports a dead worker on standard output, which is for results.
            cleanup.enter_context(contextlib.redirect_stdout(sys.stderr))
            self._ray = ray = connect(address)
            cleanup.callback(ray.shutdown)
            self._layout = plan_layout([node["Resources"] for node in ray.nodes() if node["Alive"]], model.providers)
            key = cache_key(self.spec.model_dump(exclude={"path"}))
            name = f"classify-{uuid.uuid4().hex}"
            self._desk = self._open_desk(name)
            named = settings.model_copy(update={"models": (model.model_copy(update={"name": self.spec.name}),)})
            self._job = _Job(named, key, name, os.getcwd(), images, max(1, self._layout.cpus), keep_picture)
            self.classes = self._prove()
            self._cleanup = cleanup.pop_all()

    def run(self, paths: Iterable[str]) -> Generator[tuple[str | None, Outcome], None, None]:
        import pyarrow as pa

        layout = self._layout
        largest = _GPU_TASK_IMAGES if layout.gpus and not self._job.keep_picture else _CPU_TASK_IMAGES
        size = max(1, min(largest, math.ceil(self._job.images / layout.actors / 4)))
        tasks = [
            pa.table({"task": [task], "paths": [pack_paths(part)]}) for task, part in enumerate(chunked(paths, size))
        ]
        self._configure()
        dataset = self._ray.data.from_arrow(tasks).map_batches(
            _Actor,
            fn_constructor_args=(self._job,),
            compute=self._ray.data.ActorPoolStrategy(size=min(layout.actors, len(tasks))),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=layout.cpus,
            num_gpus=layout.gpus,
        )
        try:
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                for reply in batch["reply"].to_pylist():
                    outcomes, warnings = pickle.loads(reply)
                    self._warn(warnings)
                    yield from outcomes
        except self._ray.exceptions.RayError as error:
            raise _cluster_failure(error) from None

    def close(self) -> None:
        self._cleanup.close()

    def _open_desk(self, name: str) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        with tempfile.TemporaryDirectory() as scratch:
            write_model_folder(self.spec, Path(scratch))
            files = (file for file in Path(scratch).rglob("*") if file.is_file())
            contents = {file.relative_to(scratch).as_posix(): file.read_bytes() for file in files}
        here = NodeAffinitySchedulingStrategy(self._ray.get_runtime_context().get_node_id(), soft=True)
        return self._ray.remote(num_cpus=0, scheduling_strategy=here)(_Desk).options(name=name).remote(contents)

    def _prove(self) -> int:
        """Load the model on one worker before the output is touched, and learn its number of classes."""
        task = self._ray.remote(num_cpus=self._layout.cpus, num_gpus=self._layout.gpus, max_calls=1)(_try_model)
        try:
            classes, warnings = self._ray.get(task.remote(self._job))
        except self._ray.exceptions.RayError as error:
            raise _cluster_failure(error) from None
        self._warn(warnings)
        return int(classes)

    def _configure(self) -> None:
        context = self._ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                logger.warning(f"on a Ray worker: {warning}")


def _cluster_failure(error: Exception) -> ClassifyError:
    cause: BaseException = getattr(error, "cause", None) or error
    while cause.__cause__ and not isinstance(cause, ClassifyError):
        cause = cause.__cause__
    if isinstance(cause, ClassifyError):
        return ClassifyError(cause.code, f"on a Ray worker: {cause.message}")
    if "ModuleNotFoundError" in str(error):
        return ProviderError("a Ray worker lacks a package; install onnx-classify with its ray extra on every node")
    return ProviderError(f"the Ray job failed: {str(cause).strip().rpartition(chr(10))[2] or type(cause).__name__}")


def _try_model(job: _Job) -> tuple[int, list[str]]:
    actor = _Actor(job)
    actor.runner.close()
    return actor.runner.classes, actor.take_warnings()


class _Actor:
    def __init__(self, job: _Job) -> None:
        import ray

        self._folder = job.folder
        self._desk = ray.get_actor(job.desk_name)
        # A step down the ladder must reach the user, who does not see a worker's log.
        self._log: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        handler = logging.handlers.QueueHandler(self._log)
        handler.setLevel(logging.WARNING)
        logging.getLogger("onnx_classify").addHandler(handler)
        self.runner = LocalRunner(_worker_settings(job, self._desk), job.images, job.keep_picture)

    def __call__(self, batch: Any) -> Any:
        import pyarrow as pa
        import ray

        paths = [path for packed in batch["paths"].to_pylist() for path in unpack_paths(packed)]
        outcomes: list[tuple[str, Outcome]]
        if ray.get(self._desk.count_attempt.remote(batch["task"][0].as_py())) > _TASK_ATTEMPTS:
            message = (
                f"{_TASK_ATTEMPTS} workers in a row died on the images from {paths[0]!r} to {paths[-1]!r}; "
                "give the workers more memory, or try those images without --ray"
            )
            outcomes = [(paths[0], ImageError("unavailable", message))]
        else:
            located = [path if path.startswith(SCHEMES) else os.path.join(self._folder, path) for path in paths]
            outcomes = [(path, outcome) for path, (_, outcome) in zip(paths, self.runner.run(located), strict=True)]
        return pa.table({"reply": [pickle.dumps((outcomes, self.take_warnings()))]})

    def take_warnings(self) -> list[str]:
        return [self._log.get().getMessage() for _ in range(self._log.qsize())]


def _worker_settings(job: _Job, desk: Any) -> Settings:
    import ray

    def unpack(folder: Path) -> None:
        for name, content in ray.get(desk.model_files.remote()).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    settings, model = job.settings, job.settings.models[0]
    cache_dir = settings.cache_dir if "cache_dir" in settings.model_fields_set else Settings().cache_dir
    folder = cached_folder(cache_dir / "ray" / job.model_key, unpack)
    session = model.session.model_copy(update={"intra_op_threads": model.session.intra_op_threads or job.threads})
    model = model.model_copy(update={"model": str(folder), "labels": None, "recipe": None, "session": session})
    return settings.model_copy(update={"models": (model,), "cache_dir": cache_dir})
