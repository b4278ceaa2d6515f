"""One run of the main command: list the images, classify them, and deliver each result."""

import contextlib
import itertools
import os
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import BinaryIO

from ..config.settings import Settings
from ..core.inputs import bind_inputs
from ..core.spec import ModelSpec
from ..core.text import count_of
from ..engine.items import Outcome, to_result
from ..errors import ClassifyError, ConfigError, ImageError
from ..heads.base import DRAWN
from ..jobs.executor import Executor, LocalExecutor
from ..jobs.output.rows import JsonRows, write_all
from ..models.loader import load_model
from ..results import Result
from ..sources.listing import Listing, read_path_list
from ..sources.object_store import SCHEMES, walk_store
from ..sources.walk import walk
from .progress import progress_bar
from .text import describe_counts, describe_work, encode_result, tell

# A slow job writes each row at once. A fast one writes by time, since each system call hands the GIL over.
_FAST_ROWS_PER_SECOND = 200
_FLUSH_SECONDS = 0.1
_FAILURES_SHOWN = 10


class Job:
    def __init__(
        self,
        settings: Settings,
        *,
        as_json: bool,
        save_input: str | None,
        ray_address: str | None,
        heat_maps: str | None = None,
    ) -> None:
        self._settings = settings.with_model(settings.models[0], heat_map=DRAWN) if heat_maps else settings
        self._heat_maps = heat_maps
        self._as_json = as_json
        self._save_input = save_input
        self._ray_address = ray_address
        self._passed_over: Counter[str] = Counter()
        self._providers: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._done, self._seconds = 0, 0.0

    def print(self, paths: Sequence[str], files_from: str | None) -> int:
        """Results to standard output. Returns the exit status, as does `write`."""
        if sys.stdout is None:
            raise ConfigError("standard output is closed; open it, or add -o FILE")
        with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as stdout:
            collection = bool(files_from) or any(os.path.isdir(path) or path.startswith(SCHEMES) for path in paths)
            # A pipe often ends on the terminal too, where the bar would be mixed into the results.
            show_progress = collection and stat.S_ISREG(os.fstat(stdout.fileno()).st_mode)
            listing = self._list(paths, files_from, show_progress)
            encode = JsonRows().encode if self._as_json else encode_result
            with self._start(len(listing)) as executor:
                self._deliver(executor, listing, encode, partial(_print, stdout), show_progress, self._as_json)
        if collection:
            self._summarise()
        return int(bool(self._failures))

    def write(self, paths: Sequence[str], files_from: str | None, path: str, *, overwrite: bool, resume: bool) -> int:
        """Results to the file at `path`."""
        from ..jobs.output.file import OutputFile
        from ..jobs.output.resume import describe_run

        output = OutputFile(path, overwrite=overwrite, resume=resume)
        listing = self._list(paths, files_from, show_progress=True)
        with output, contextlib.ExitStack() as stack:
            if listing := output.remaining(listing):
                executor = stack.enter_context(self._start(len(listing)))
                spec, classes = executor.spec, executor.classes
            else:  # the settings are still compared with the earlier ones, but the model need not run for that
                spec = self._find_model()
                classes = spec.classes or output.record.settings["top_k"]
            rows = output.begin(describe_run(self._settings, spec, classes))
            try:
                if listing:
                    self._deliver(executor, listing, rows.encode, output.write, show_progress=True, error_rows=True)
                output.finish()
            except (KeyboardInterrupt, ClassifyError):
                tell(f"Stopped early. Run it again with --resume to finish {path}.")
                raise
        self._summarise()
        total, earlier = count_of(output.earlier.count + len(listing), "row"), output.earlier
        failed = f", of which {earlier.failed:,} failed" if earlier.failed else ""
        tell(f"{path} has {total}" + (f" ({earlier.count:,} from earlier{failed})." if earlier.count else "."))
        return int(bool(self._failures or earlier.failed))

    def _list(self, paths: Sequence[str], files_from: str | None, show_progress: bool) -> Listing:
        """Every path up front: it gives the bar its total, and files that come or go later change nothing."""
        given = itertools.chain(paths, read_path_list(files_from) if files_from else ())
        with progress_bar(None, "Looking for photos", wanted=show_progress) as report:
            listing = Listing(itertools.chain.from_iterable(map(self._expand, given)), report)
        if not listing:
            where = ", ".join([*paths, *([f"the list {files_from}"] if files_from else [])])
            besides = f"; passed over {describe_counts(self._passed_over)}" if self._passed_over else ""
            raise ConfigError(f"found no pictures in {where}{besides}")
        return listing

    def _expand(self, path: str) -> Iterator[str]:
        if path.startswith(SCHEMES):
            return walk_store(path, self._passed_over)
        return walk(
            [path], self._passed_over, leave_out=[folder for folder in (self._save_input, self._heat_maps) if folder]
        )

    def _find_model(self) -> ModelSpec:
        spec = load_model(self._settings.models[0], self._settings.cache_dir)
        bind_inputs(spec, self._settings.models[0].inputs)
        return spec

    @contextlib.contextmanager
    def _start(self, images: int) -> Iterator[Executor]:
        if self._ray_address:
            from ..jobs.ray.cluster import connect

            spec = self._find_model()
            with connect(self._ray_address):
                from ..jobs.ray.executor import RayExecutor

                yield RayExecutor(self._settings, spec, images, bool(self._save_input))
        else:
            with contextlib.closing(LocalExecutor(self._settings, images, bool(self._save_input))) as executor:
                yield executor

    def _deliver(
        self,
        executor: Executor,
        listing: Listing,
        encode: Callable[[Result], bytes],
        write: Callable[[bytes], None],
        show_progress: bool,
        error_rows: bool,
    ) -> None:
        rows: list[bytes] = []
        writing, ended = threading.Lock(), threading.Event()

        def add(source: str | None, outcome: Outcome) -> None:
            self._done += 1
            if not isinstance(outcome, ImageError):
                self._providers[outcome.provider] += 1
                if self._save_input:
                    from ..jobs.output.pictures import save_picture

                    save_picture(self._save_input, source or "", outcome.picture)
                if self._heat_maps:
                    from ..jobs.output.pictures import save_heat_map

                    save_heat_map(self._heat_maps, source or "", outcome.values["heat_map"].pop("jpeg"))
                rows.append(encode(to_result(source, executor.spec, outcome)))
            elif outcome.code == "unavailable":
                raise outcome  # no fault of the image, so it gets no row, and --resume does it
            else:
                self._failures[outcome.code] += 1
                if error_rows:
                    rows.append(encode(Result(source, error=outcome)))
                if not error_rows or self._failures.total() <= _FAILURES_SHOWN:
                    flush()
                    tell(f"error: {source}: {outcome.message} ({outcome.code})")

        def flush() -> None:
            with writing:
                taken = rows[:]
                del rows[: len(taken)]  # first, so that Ctrl-C can lose these rows but never write them twice
                write(b"".join(taken))
                report(self._done)

        def write_during_stalls() -> None:
            while not ended.wait(_FLUSH_SECONDS):
                if time.monotonic() > due + _FLUSH_SECONDS:
                    for named_outcome in executor.finished():
                        add(*named_outcome)
                    flush()

        started = due = time.monotonic()
        with (
            progress_bar(len(listing), "Classifying", wanted=show_progress) as report,
            ThreadPoolExecutor(1, "classify-write") as pool,
            contextlib.closing(executor.run(listing)) as outcomes,
        ):
            try:
                writer = pool.submit(write_during_stalls)
                for source, outcome in outcomes:
                    add(source, outcome)
                    if (now := time.monotonic()) >= due:
                        if writer.done():
                            break  # it has failed
                        flush()
                        due = now + _FLUSH_SECONDS if self._done > _FAST_ROWS_PER_SECOND * (now - started) else now
            finally:
                ended.set()
                flush()
        writer.result()
        self._seconds = time.monotonic() - started

    def _summarise(self) -> None:
        tell(describe_work(self._providers, self._failures, self._seconds))
        if self._passed_over:
            tell(f"Passed over {describe_counts(self._passed_over)}.")


def _print(stdout: BinaryIO, rows: bytes) -> None:
    try:
        write_all(stdout, rows)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot write to standard output: {error.strerror}") from None
