"""The Python API puts the stages together."""

import math
import numbers
import os
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import closing, suppress
from typing import Any, Literal, Self, Unpack
from weakref import WeakSet, finalize

from .backends.rungs import check_providers
from .config.settings import ALL_CLASSES, Settings
from .config.settings_loader import load_settings
from .core.host import available_cpus
from .core.inputs import bind_inputs
from .core.recipe import Recipe
from .core.spec import ModelSpec
from .engine.items import Answer, Item, Outcome, class_labels, to_result
from .engine.local import LocalEngine
from .engine.stream import Stream
from .errors import ConfigError, ImageError, RequestError
from .footage.recorded import Video, VideoTask, classify_recorded
from .heads.asking import asked_by, check_min_score
from .heads.registry import HeadOptions, Switches
from .images.formats.capture import Capture, read_capture
from .models.model_loader import load_model
from .results import Result
from .runtime import RuntimeOptions, Workload
from .sources.files import Source
from .sources.frames import Frame, with_frames
from .sources.objects import ImageLike, Loader, is_one_image
from .sources.video.sampling import Sampling
from .sources.video.video_facts import video_facts
from .sources.video.video_kinds import is_live, require_pyav, without_secrets

# Starting processes to read files takes a tenth of a second, and pays only where they have cores of their own.
_FILES_FOR_READERS = 2000
_CPUS_FOR_READERS = 4
_ON_VIDEO = "this is a video; give it to classify_video"


class Classifier:
    """A classifier runs a model on the best provider that works. Threads may share it, and it batches their images.

    `model` and `config` are as `-m` and `--config`; `options` are config keys, such as `providers="cuda"`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._open(load_settings(config, model=model, **options), RuntimeOptions("few"), None)

    @classmethod
    def from_settings(
        cls, settings: Settings, workload: Workload = "many", spec: ModelSpec | None = None, **options: Any
    ) -> Self:
        """Open the first model of `settings`, whose `spec` may be loaded already. `options` are the runtime's."""
        classifier = cls.__new__(cls)
        classifier._open(settings, RuntimeOptions(workload, **options), spec)
        return classifier

    def _open(self, settings: Settings, options: RuntimeOptions, spec: ModelSpec | None) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._reading: WeakSet[Generator[Any, None, None]] = WeakSet()
        model = settings.models[0]
        check_providers(model)
        self.spec = spec or load_model(model, settings.cache_dir)
        check_min_score(self.spec, settings.min_score)
        self.engine = LocalEngine(self.spec, model, settings.limits, settings.cache_dir, options)
        # Closing takes a new thread, since the garbage collector may run on one that closing waits for.
        self._close_when_dropped = finalize(self, threading.Thread(target=self.engine.close, daemon=True).start)
        self._close_when_dropped.atexit = False

    @property
    def labels(self) -> list[str]:
        """Return each class's name by index, or the indices as text if the classes have no names."""
        return class_labels(self.spec, self.engine.status().classes)

    def classify(
        self,
        image: ImageLike,
        *,
        top_k: int | Literal["all"] | None = None,
        min_score: float | None = None,
        inputs: Mapping[str, Any] | None = None,
        metadata: bool = False,
        **switches: Unpack[Switches],
    ) -> Result:
        """Classify a path, bytes, a binary file, a Pillow image or an RGB array. A bad image is a result with `error`.

        A switch such as `logits=True`, `embedding=True` or `heat_map=True` adds the field of that name to the result.
        """
        [result] = self.classify_many(
            [image], top_k=top_k, min_score=min_score, inputs=inputs, metadata=metadata, **switches
        )
        return result

    async def classify_async(
        self,
        image: ImageLike,
        *,
        top_k: int | Literal["all"] | None = None,
        min_score: float | None = None,
        inputs: Mapping[str, Any] | None = None,
        metadata: bool = False,
        **switches: Unpack[Switches],
    ) -> Result:
        """Classify an image under asyncio. Concurrent calls share batches, and a cancelled one leaves the queue."""
        import asyncio

        item = self._item(top_k, min_score, inputs, **switches)
        loaded = self._load(image) if isinstance(image, bytes) else await asyncio.to_thread(self._load, image)
        source, item.image = loaded.name, loaded.content
        if isinstance(item.image, ImageError):
            return self._result(source, item.image)
        answered: futures.Future[Outcome] = futures.Future()
        answered.set_running_or_notify_cancel()  # It can then be set after the caller has left.
        [queued] = self.engine.submit([item])
        queued.when_done(lambda done: answered.set_result(done.result()))
        try:
            outcome = await asyncio.wrap_future(answered)
        except asyncio.CancelledError:
            queued.cancel()
            raise
        if metadata and isinstance(outcome, Answer):
            outcome.values |= await asyncio.to_thread(self._metadata_of, loaded)
        return self._result(source, outcome)

    def classify_many(
        self,
        images: Iterable[ImageLike],
        *,
        top_k: int | Literal["all"] | None = None,
        min_score: float | None = None,
        inputs: Mapping[str, Any] | None = None,
        metadata: bool = False,
        **switches: Unpack[Switches],
    ) -> Iterator[Result]:
        """Yield a result for each image, in order. It reads only a little ahead, so `images` may be endless."""
        like = self._item(top_k, min_score, inputs, **switches)
        live = not isinstance(images, list | tuple)
        if metadata and not is_one_image(images):
            return self._with_metadata(images, like, live)
        outcomes = self._stream(images, like, live, counts_frames=True)
        return (self._result(source, outcome) for source, outcome in outcomes)

    def classify_video(
        self,
        source: str | os.PathLike[str] | bytes,
        *,
        every: float | None = None,
        all_frames: bool = False,
        segments: bool = False,
        top_k: int | Literal["all"] | None = None,
        min_score: float | None = None,
        inputs: Mapping[str, Any] | None = None,
        metadata: bool = False,
        **switches: Unpack[Switches],
    ) -> Generator[Result, None, None]:
        """Yield a result for a frame of each second, or of `every` so many. A fault gives a last result with `error`.

        `source` is a video's path or bytes, `rtsp://...` or `camera:N`. A live one runs until the iterator is closed.
        """
        (sampling := Sampling(every, all_frames, segments)).check(str)
        if not isinstance(source, str | bytes | os.PathLike):
            raise TypeError(f"a video is a path, an address or bytes, not {type(source).__name__}")
        task = self.video_task(sampling, None, self._item(top_k, min_score, inputs, **switches))
        facts = Capture()
        if isinstance(source, str) and is_live(source):
            if not source.startswith("camera:"):
                require_pyav("a stream")
            from .footage.live import classify_live

            outcomes = classify_live(task, [source], threading.Event())
        else:
            outcomes = classify_recorded(task, [video := self._video(source)])
            if metadata and isinstance(video.content, str | bytes):
                facts = video_facts(video.name, video.content, self._settings.limits)
        fields = _as_fields(facts) if metadata else {}

        def results() -> Generator[Result, None, None]:
            with closing(outcomes):
                for frame, outcome in outcomes:
                    if isinstance(outcome, Answer):
                        outcome.values |= frame.fields | fields
                    yield to_result(None if isinstance(source, bytes) else str(frame), self.spec, outcome, frame.number)

        self._reading.add(generator := results())
        return generator

    def video_task(
        self, sampling: Sampling, min_score: float | None, like: Item | None = None, *, keep_picture: bool = False
    ) -> VideoTask:
        if sampling.segments and self.spec.headless:
            raise ConfigError(f"{self.spec.name} gives no labels, which segments need; see classify learn")
        like = like or self._item()
        like.keep_picture = keep_picture
        return VideoTask(self.engine, like, sampling, self._settings.limits, min_score)

    def _video(self, source: str | os.PathLike[str] | bytes) -> Video:
        if isinstance(source, bytes):
            return Video("a video", source)
        if os.path.isfile(path := os.fspath(source)):
            return Video(path, path)
        with closing(self.loader()) as loader:  # It may lie in an archive.
            return Video(without_secrets(path), loader.read(path))

    def outcomes(
        self,
        images: Iterable[ImageLike],
        *,
        keep_picture: bool = False,
        heads: HeadOptions | None = None,
        recipe: Recipe | None = None,
    ) -> Stream:
        like = self._item()
        like.keep_picture, like.recipe, like.heads = keep_picture, recipe, like.heads if heads is None else heads
        return self._stream(images, like)

    def loader(self) -> Loader:
        return Loader(self._settings.limits, self.spec.recipe.bit_depth)

    def _with_metadata(self, images: Iterable[ImageLike], like: Item, live: bool) -> Iterator[Result]:
        waiting: deque[dict[str, Any]] = deque()

        def loaded() -> Iterator[Source]:
            with closing(self.loader()) as loader:
                for source in map(loader.load, images):
                    waiting.append(self._metadata_of(source))
                    yield source

        for source, outcome in self._stream(loaded(), like, live, counts_frames=True):
            fields = waiting.popleft()
            if isinstance(outcome, Answer):
                outcome.values |= fields
            yield self._result(source, outcome)

    def _result(self, source: str | None, outcome: Outcome) -> Result:
        if type(source) is Frame:
            if isinstance(outcome, Answer):
                outcome.values |= source.fields
            source = str(source) or None
        return to_result(source, self.spec, outcome)

    def _metadata_of(self, source: Source) -> dict[str, Any]:
        facts = Capture()
        if isinstance(content := source.content, bytes | memoryview):
            with suppress(ImageError):  # The engine gives the image this error.
                facts = read_capture(bytes(content), self._settings.limits)
        elif not isinstance(content, ImageError):
            facts = Capture(width=content.shape[1], height=content.shape[0])
        return _as_fields(facts)

    def _load(self, image: ImageLike) -> Source:
        [source] = with_frames([image], self.loader(), every=False, on_video=_ON_VIDEO)
        return source

    def _item(
        self,
        top_k: int | Literal["all"] | None = None,
        min_score: float | None = None,
        inputs: Mapping[str, Any] | None = None,
        **switches: Unpack[Switches],
    ) -> Item:
        """Return an item that says what to ask of each image, and has no image yet."""
        if os.getpid() != self._pid:
            raise RuntimeError("a Classifier's threads do not survive a fork; make one in each process")
        count = ALL_CLASSES if top_k == "all" else top_k
        if count is not None and (not isinstance(count, int) or count < 1):
            raise RequestError("bad_request", f"top_k must be a whole number, at least 1, or 'all' (got {top_k!r})")
        if min_score is not None and not (isinstance(min_score, numbers.Real) and math.isfinite(min_score)):
            raise RequestError("bad_request", f"min_score must be a number, such as 0.35 (got {min_score!r})")
        heads = asked_by(self._settings, self.spec, count, min_score, switches)
        return Item(b"", heads, bind_inputs(self.spec, {**self._settings.models[0].inputs, **(inputs or {})}))

    def _stream(
        self, images: Iterable[ImageLike], like: Item, live: bool = False, *, counts_frames: bool = False
    ) -> Stream:
        if is_one_image(images):
            raise TypeError("this takes several images; put the one in a list, or call classify()")
        # A generator is not read ahead: it may write each file only as it yields the path, or write it again.
        if isinstance(images, list | tuple):
            images = self.read_ahead(images, sum(isinstance(image, str | os.PathLike) for image in images))
        if counts_frames:
            images = with_frames(iter(images), self.loader(), every=False, on_video=_ON_VIDEO)
        return Stream(self.engine, images, like, self.loader(), live)

    def read_ahead(self, images: Iterable[ImageLike], count: int) -> Iterable[ImageLike]:
        """Return `images`, read by other processes where that is quicker. Their files must exist already, and stay."""
        if not self._reading_ahead_pays(count):
            return images
        from .sources.prefetch import read_ahead

        loaded = read_ahead(images, self._settings.limits)
        self._reading.add(loaded)
        return loaded

    def _reading_ahead_pays(self, count: int) -> bool:
        large = count >= _FILES_FOR_READERS and available_cpus() >= _CPUS_FOR_READERS
        return large and sys.platform == "linux" and self.engine.takes_device_pictures

    def close(self) -> None:
        """Answer what is queued, and stop the threads."""
        self._close_when_dropped.detach()
        self.engine.close()
        for loaded in list(self._reading):
            with suppress(ValueError):  # Another thread is in it, and will find the engine closed.
                loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_fields(facts: Capture) -> dict[str, Any]:
    return {**facts._asdict(), "_asked": facts._fields}
