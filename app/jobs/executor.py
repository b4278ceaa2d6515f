"""Runs a job's paths through a classifier in this process."""

import sys
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Protocol

from ..classifier import Classifier
from ..config.settings import Settings
from ..core.spec import ModelSpec
from ..engine.items import Outcome
from ..engine.local import MANY_IMAGES
from ..errors import ImageError
from ..sources.files import Source
from ..sources.object_store import download_ahead


class Runner(Protocol):
    """What the command needs of this process or of a cluster."""

    spec: ModelSpec
    classes: int

    def run(self, paths: Iterable[str]) -> Generator[tuple[str | None, Outcome], None, None]:
        """Each path with its outcome, in order."""

    def close(self) -> None: ...


class LocalRunner:
    def __init__(self, settings: Settings, images: int, keep_picture: bool) -> None:
        self._classifier = Classifier.from_settings(settings, workload="few" if images < MANY_IMAGES else "many")
        self._max_bytes = settings.limits.max_bytes
        self._keep_picture = keep_picture
        self.spec = self._classifier.spec
        self.classes = self._classifier.engine.status().classes

    def run(self, paths: Iterable[str]) -> Generator[tuple[str | None, Outcome], None, None]:
        images = self._classifier.read_ahead(self._images(paths), len(paths) if isinstance(paths, Sized) else 0)
        yield from self._classifier.outcomes(images, keep_picture=self._keep_picture)

    def close(self) -> None:
        self._classifier.close()

    def _images(self, paths: Iterable[str]) -> Iterator[str | Source]:
        for path, content in download_ahead(paths, self._max_bytes):
            if path == "-":
                content = self._read_stdin()
            yield path if content is None else Source(path, content)

    def _read_stdin(self) -> bytes | ImageError:
        if sys.stdin is None:
            return ImageError("unreadable", "standard input is closed")
        try:
            content = sys.stdin.buffer.read(self._max_bytes + 1)
        except OSError as error:
            return ImageError("unreadable", f"cannot read standard input: {error.strerror}")
        if len(content) > self._max_bytes:
            return ImageError("too_large", f"the input is over the limit of {self._max_bytes:,} bytes; raise max_bytes")
        return content
