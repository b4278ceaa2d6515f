"""Lists the photos that a search covers, and keeps the store up to date with them."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ...classifier import Classifier
from ...config.settings import Settings
from ...core.host import available_cpus
from ...core.recipe import Recipe
from ...core.spec import ModelSpec
from ...engine.items import Item
from ...engine.local import MANY_IMAGES
from ...errors import ImageError
from ...images.decoders.cpu_decoder import CpuDecoder
from ...jobs.job_options import JobObserver, JobOptions
from ...jobs.own_files import without_own_files
from ...sources.files import Source
from ...sources.finding import Finder
from ...sources.listing import read_path_list
from ...sources.names import Filter
from ...sources.object_store import SCHEMES
from ..training.indexing import Indexed, See, Sight, index, seen_by
from ..training.photo_store import PhotoStore


class Library:
    def __init__(self, settings: Settings, paths: Sequence[str], options: JobOptions, observer: JobObserver) -> None:
        self.settings, self._observer = settings, observer
        self._object_stamps: dict[str, int] = {}
        finder = Finder(Filter(options.exclude), archives=options.archives, note=self._note_version)
        self.passed_over = finder.passed_over
        given: Iterable[str] = itertools.chain(paths, read_path_list(options.files_from) if options.files_from else ())
        given = without_own_files(given, options, self.passed_over)
        self.paths = list(dict.fromkeys(itertools.chain.from_iterable(map(finder.pictures, given))))
        if not self.paths:
            raise finder.nothing_found(paths, options.files_from)
        self.indexed = Indexed({}, {}, 0)

    def index(self, store: PhotoStore, see: See) -> dict[str, bytes]:
        """Return the key in the store of each photo that can be read."""
        with self._observer.progress(len(self.paths), "Indexing") as report:
            self.indexed = index(store, self.paths, see, self.settings.limits, report, self._object_stamps)
        return self.indexed.digests

    def _note_version(self, path: str, size: int, version: int) -> None:
        if path.startswith(SCHEMES):
            self._object_stamps[path] = hash((size, version))


def each_file_once(paths: Iterable[str]) -> Iterator[str]:
    """Leave out further ways to one file, through a symbolic link or another spelling of its path."""
    met = set()
    for path in paths:
        if (place := _place_of(path)) not in met:
            met.add(place)
            yield path


def _place_of(path: str) -> object:
    """Identify a file's entry in its folder. Hard links differ in this, and each survives the other's removal."""
    folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
    with contextlib.suppress(OSError):
        if inode := os.stat(path).st_ino:
            # A folder may be mounted twice, and a file system may ignore the case of names.
            holder = os.stat(folder or ".")
            return holder.st_dev, holder.st_ino, inode, name.casefold()
    return os.path.realpath(path)


def decoded(settings: Settings, recipe: Recipe, sources: Iterable[Source]) -> Iterator[Sight | ImageError]:
    """Yield each photo's picture, with no model."""
    threads = available_cpus()
    decoder = CpuDecoder(recipe, settings.limits, may_reduce=settings.models[0].reduced_decode, threads=threads)

    def decode(source: Source) -> Sight | ImageError:
        picture = decoder.decode_one(Item(source.content, {}))
        return picture if isinstance(picture, ImageError) else Sight(np.asarray(picture))

    pending: deque[Future[Sight | ImageError]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for source in sources:
            pending.append(pool.submit(decode, source))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def embedded(
    settings: Settings, spec: ModelSpec, sources: Iterator[Source], at_most: int
) -> Iterator[Sight | ImageError]:
    """Yield each photo's picture and vector. The model starts only when a photo needs it."""
    # A damaged file is tried again at every search, and must not start the model each time.
    for source in sources:
        [outcome] = decoded(settings, spec.recipe, [source])
        if isinstance(outcome, Sight):
            with Classifier.from_settings(settings, "many" if at_most >= MANY_IMAGES else "few", spec) as classifier:
                yield from seen_by(classifier, itertools.chain([source], sources))
            return
        yield outcome
