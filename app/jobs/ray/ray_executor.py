"""Runs a job's paths on Ray Data, once `connect` has been entered. Workers classify, and the driver writes the rows."""

import contextlib
import functools
import logging
import logging.handlers
import math
import os
import pickle
import queue
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...config.settings import Settings
from ...core.cache import cache_key, cached_folder
from ...core.spec import ModelSpec
from ...engine.stream import NamedOutcome
from ...errors import ClassifyError, ImageError, ProviderError
from ...models.derived.store import check_unchanged
from ...models.folder import write_model_folder
from ...sources.archives.zip_names import ENCODING_VARIABLE
from ...sources.frames import Frame
from ...sources.listing import chunked, pack_paths, unpack_paths
from ...sources.object_store import SCHEMES
from ...sources.video.sampling import START
from ...version import PACKAGE
from ..executor import Executor, LocalExecutor
from ..job_options import JobOptions
from ..video_plan import VideoPlan
from .cluster import plan_layout

logger = logging.getLogger(__name__)

# A task is the work that is lost with a worker, so each takes seconds at most.
_CPU_TASK_IMAGES = 128
_GPU_TASK_IMAGES = 4096
_TASK_VIDEOS = 8
# Ray Data retries for ever, which an image that crashes its worker would turn into a hang.
_TASK_ATTEMPTS = 5


@dataclass(frozen=True)
class _WorkerSetup:
    settings: Settings
    options: JobOptions
    plan: VideoPlan
    model_name: str
    model_key: str
    model_files: ray.ObjectRef
    """The model travels with the job, so that workers need neither the Hub nor a shared disk."""
    attempts: ray.actor.ActorHandle
    images: int
    threads: int
    folder: str = field(default_factory=os.getcwd)
    """Relative paths start in this folder."""
    zip_encoding: str = field(default_factory=lambda: os.environ.get(ENCODING_VARIABLE, ""))


class _AttemptCounter(Counter[int]):
    def add(self, task: int) -> int:
        self[task] += 1
        return self[task]


class RayExecutor(Executor):
    def __init__(self, settings: Settings, spec: ModelSpec, images: int, options: JobOptions, plan: VideoPlan) -> None:
        self.spec = spec
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._layout = _, cpus, gpus = plan_layout(nodes, settings.models[0].providers)
        with tempfile.TemporaryDirectory() as scratch:
            write_model_folder(spec, Path(scratch))
            check_unchanged(spec, settings.cache_dir)  # The spec was read before Ray started.
            files = (file for file in Path(scratch).rglob("*") if file.is_file())
            model = ray.put({file.relative_to(scratch).as_posix(): file.read_bytes() for file in files})
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        attempts = ray.remote(num_cpus=0, scheduling_strategy=here)(_AttemptCounter).remote()
        key = cache_key(spec.model_dump(exclude={"path"}))
        self._setup = _WorkerSetup(settings, options, plan, spec.name, key, model, attempts, images, max(1, cpus))
        # One worker loads the model before the output is touched.
        with _explain_ray_error():
            trial = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1)(_try_model).remote(self._setup)
            self.classes, warnings = ray.get(trial)
        for warning in warnings:
            _warn_once(warning)

    def run(self, paths: Iterable[str], count: int) -> Generator[NamedOutcome, None, None]:
        actors, cpus, gpus = self._layout
        largest = _GPU_TASK_IMAGES if gpus and not self._setup.options.save_input else _CPU_TASK_IMAGES
        largest = _TASK_VIDEOS if self._setup.plan.has_videos else largest
        parts = chunked(paths, max(1, min(largest, math.ceil(count / actors / 4))))
        tasks = [pa.table({"task": [task], "paths": [pack_paths(part)]}) for task, part in enumerate(parts)]
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        dataset = ray.data.from_arrow(tasks).map_batches(
            _RayWorker,
            fn_constructor_args=(self._setup,),
            compute=ray.data.ActorPoolStrategy(size=min(actors, len(tasks))),
            batch_size=1,  # A row is a whole task. With a GPU, Ray refuses to leave the size open.
            batch_format="pyarrow",
            num_cpus=cpus,
            num_gpus=gpus,
        )
        with _explain_ray_error():
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                for outcomes, warnings in map(pickle.loads, batch["reply"].to_pylist()):
                    for warning in warnings:
                        _warn_once(warning)
                    yield from outcomes


@functools.cache
def _warn_once(warning: str) -> None:
    logger.warning(f"on a Ray worker: {warning}")


@contextlib.contextmanager
def _explain_ray_error() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        cause: BaseException = getattr(error, "cause", None) or error
        while cause.__cause__ and not isinstance(cause, ClassifyError):
            cause = cause.__cause__
        if isinstance(cause, ClassifyError):
            raise ClassifyError(cause.code, f"on a Ray worker: {cause.message}") from None
        reason = str(cause).strip().rpartition("\n")[2] or type(cause).__name__
        if "ModuleNotFoundError" in str(error):
            reason = "a Ray worker lacks a package; install onnx-classify with its ray extra on every node"
        raise ProviderError(f"the Ray job failed: {reason}") from None


def _try_model(setup: _WorkerSetup) -> tuple[int, list[str]]:
    worker = _RayWorker(setup)
    worker.executor.close()
    return worker.executor.classes, worker.take_warnings()


class _RayWorker:
    def __init__(self, setup: _WorkerSetup) -> None:
        self._setup = setup
        os.environ[ENCODING_VARIABLE] = setup.zip_encoding
        # A step down the ladder must reach the user, who does not see a worker's log.
        self._log: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        handler = logging.handlers.QueueHandler(self._log)
        handler.setLevel(logging.WARNING)
        logging.getLogger(PACKAGE).addHandler(handler)
        self.executor = LocalExecutor(_worker_settings(setup), setup.images, setup.options, setup.plan)

    def __call__(self, batch: pa.Table) -> pa.Table:
        paths = [path for packed in batch["paths"].to_pylist() for path in unpack_paths(packed)]
        outcomes: list[NamedOutcome]
        if ray.get(self._setup.attempts.add.remote(task := batch["task"][0].as_py())) > _TASK_ATTEMPTS:
            message = (
                f"{_TASK_ATTEMPTS} workers in a row died on the images from {paths[0]!r} to {paths[-1]!r}; "
                "give the workers more memory, or try those images without --ray"
            )
            outcomes = [(paths[0], ImageError("unavailable", message))]
        else:
            located = [path if path.startswith(SCHEMES) else os.path.join(self._setup.folder, path) for path in paths]
            outcomes, given, path = [], iter(paths), ""
            start = START if task else self._setup.plan.start
            if start != START:  # A video that is continued has no first frame, and perhaps no frame at all.
                path = next(given)
            for name, outcome in self.executor.run(located, len(located), start):
                if not (isinstance(name, Frame) and name.number):
                    path = next(given)
                outcomes.append((Frame(path, name.number, **name.fields) if isinstance(name, Frame) else path, outcome))
        return pa.table({"reply": [pickle.dumps((outcomes, self.take_warnings()))]})

    def take_warnings(self) -> list[str]:
        return [self._log.get().getMessage() for _ in range(self._log.qsize())]


def _worker_settings(setup: _WorkerSetup) -> Settings:
    def unpack(folder: Path) -> None:
        for name, content in ray.get(setup.model_files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    settings, model = setup.settings, setup.settings.models[0]
    cache_dir = settings.cache_dir if "cache_dir" in settings.model_fields_set else Settings().cache_dir
    folder = cached_folder(cache_dir / "ray" / setup.model_key, unpack)
    session = model.session.model_copy(update={"intra_op_threads": model.session.intra_op_threads or setup.threads})
    changes: dict[str, object] = {"model": str(folder), "name": setup.model_name, "session": session}
    changes |= dict.fromkeys(("labels", "recipe", "classes", "prompt")) | {"outputs": {}}  # The folder holds these.
    return settings.model_copy(update={"models": (model.model_copy(update=changes),), "cache_dir": cache_dir})
