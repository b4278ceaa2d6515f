"""Runs a job: it lists the images, classifies them, and delivers each outcome in order."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..config.settings import Settings
from ..core.inputs import bind_inputs
from ..core.spec import ModelSpec
from ..core.user_text import count_of
from ..engine.items import Answer, Outcome
from ..errors import ClassifyError
from ..models.model_loader import load_model
from ..sources.finding import Finder
from ..sources.listing import Listing, read_path_list
from ..sources.names import Filter
from ..sources.object_store import NoteVersion
from .executor import Executor, LocalExecutor
from .job_options import JobCounts, JobObserver, JobOptions
from .outcomes import OutcomeHandler
from .output.writer import Encode, RowWriter
from .video_plan import VideoPlan, may_have_frames, plan_videos, sampling_of

# A slow job writes each row at once. A fast one has another thread write by time, since
# each system call hands the GIL over.
_FAST_ROWS_PER_SECOND = 200
_FLUSH_SECONDS = 0.1
# When writing falls this far behind, the job waits for it, so that rows cannot pile up in memory.
_LAG_SECONDS = 0.4


class Job:
    """A job is used for one call of `run` or `write`. It prints nothing, and reports to its observer."""

    def __init__(self, settings: Settings, options: JobOptions, observer: JobObserver | None = None) -> None:
        self._settings = settings.with_model(settings.models[0], heat_map="drawn") if options.heat_map else settings
        self._options, self._observer, self._counts = options, observer or JobObserver(), JobCounts()
        self._handler = OutcomeHandler(settings, options, self._counts)
        self._plan = VideoPlan(sampling_of(options))

    def run(
        self, paths: Sequence[str], encoder: Callable[[ModelSpec], Encode], write: Callable[[bytes], None]
    ) -> JobCounts:
        """Classify the images under `paths`, and write their rows in order, errors included."""
        with self._handler:
            listing = self._list(paths)
            self._handler.prepare(listing, self._observer)
            with self._start(len(listing)) as executor:
                self._handler.open_collectors(executor.spec, self._observer)
                self._deliver(executor, listing, len(listing), RowWriter(encoder(executor.spec), write))
            return self._finish()

    def write(self, paths: Sequence[str], path: str) -> JobCounts:
        """Classify the images under `paths` into the result file at `path`, which a later job can resume."""
        from .output.file import OutputFile
        from .output.resume import Move, describe_run

        options, handler, observer = self._options, self._handler, self._observer
        move = Move(options.moved_from, paths[0]) if options.moved_from else None
        output = OutputFile(
            path, overwrite=options.overwrite, resume=options.resume, retry_failed=options.retry_failed, move=move
        )
        listing = self._list(paths, output.stamper.note)
        with handler:
            handler.prepare(listing, observer, output)
            with output, contextlib.ExitStack() as stack:
                counts_frames = not options.all_frames and may_have_frames(listing)
                listing = output.remaining(listing)
                if output.earlier.count:
                    counts_frames = bool(output.record.settings.get("frames"))
                    self._plan = self._plan.continuing(output.record.settings, options, output.earlier.start)
                if listing:
                    executor = stack.enter_context(self._start(len(listing)))
                    spec, classes = executor.spec, executor.classes
                else:  # The settings are still compared with the earlier ones, but the model need not run for that.
                    spec = self._find_model()
                    classes = spec.classes or output.record.settings["top_k"]
                handler.open_collectors(spec, observer)  # This may refuse, and `begin` replaces the output.
                run = self._plan.describe(describe_run(self._settings, spec, classes, options.all_frames))
                encode = output.begin(run | {"frames": counts_frames or None}, spec)
                if changed := output.earlier.changed:
                    observer.note(f"Classifying again: {count_of(changed, 'photo')} may have changed.")
                try:
                    for row in output.earlier_rows() if handler.collectors else ():
                        handler.collect(row)
                    if listing:
                        self._deliver(executor, output.paths(), len(listing), RowWriter(encode, output.write))
                    output.finish()
                except (KeyboardInterrupt, ClassifyError):
                    if not self._plan.stop:
                        observer.note(f"Stopped early. Run it again with --resume to finish {path}.")
                    raise
            self._counts.earlier_rows, self._counts.earlier_failures = output.earlier.count, output.earlier.failed
            return self._finish()

    def _list(self, paths: Sequence[str], note: NoteVersion | None = None) -> Listing:
        """List every path first, so that the total is known, and files that come or go later change nothing."""
        options, files_from = self._options, self._options.files_from
        written = [folder for folder in (*options.picture_folders, options.sort_into) if folder]
        leave_out = [*written, *filter(None, [options.reviewed])]
        finder = Finder(Filter(options.exclude), leave_out, archives=options.archives, videos=options.videos, note=note)
        passed_over = self._counts.passed_over = finder.passed_over
        given: Iterator[str] = itertools.chain(paths, read_path_list(files_from) if files_from else ())
        if written or options.gallery:
            from .own_files import without_own_files

            given = without_own_files(given, options, passed_over)
        with self._observer.progress(None, "Looking for photos") as report:
            listing = Listing(itertools.chain.from_iterable(map(finder.pictures, given)), report)
        if not listing:
            raise finder.nothing_found(paths, files_from)
        self._plan = plan_videos(options, finder, listing, self._settings.limits.max_bytes, self._settings.min_score)
        return listing

    def _find_model(self) -> ModelSpec:
        spec = load_model(self._settings.models[0], self._settings.cache_dir)
        bind_inputs(spec, self._settings.models[0].inputs)
        return spec

    @contextlib.contextmanager
    def _start(self, images: int) -> Iterator[Executor]:
        options, settings = self._options, self._settings
        if self._handler.makes_the_cut:
            settings = settings.model_copy(update={"min_score": None})
        if options.ray:
            from .ray.cluster import connect

            spec = self._find_model()
            with connect(options.ray):
                from .ray.ray_executor import RayExecutor

                yield RayExecutor(settings, spec, images, options, self._plan)
        else:
            with contextlib.closing(LocalExecutor(settings, images, options, self._plan)) as executor:
                yield executor

    def _deliver(self, executor: Executor, paths: Iterable[str], count: int, rows: RowWriter) -> None:
        take, counts, observer = self._handler.take, self._counts, self._observer
        spec, ended = executor.spec, threading.Event()
        started = due = time.monotonic()

        def add(source: str | None, outcome: Outcome) -> None:
            rows.add(entry := take(source or "", spec, outcome))
            if not isinstance(outcome, Answer) and counts.failures.total() <= observer.failure_limit:
                flush()
                observer.failed(entry[0], entry[1], outcome)

        def flush() -> None:
            nonlocal due
            rows.flush()
            report(counts.rows if self._plan.stop else counts.files)
            now = time.monotonic()
            due = now + _LAG_SECONDS if counts.rows > _FAST_ROWS_PER_SECOND * (now - started) else now

        def write_by_time() -> None:
            seen = 0
            while not ended.wait(_FLUSH_SECONDS):
                if counts.rows == seen:  # The job is held up, perhaps by one file.
                    for named_outcome in executor.finished():
                        add(*named_outcome)
                seen = counts.rows
                flush()

        with (
            self._plan.ended_by_signals(),
            observer.progress(None if self._plan.stop else count, "Classifying") as report,
            ThreadPoolExecutor(1, "classify-write") as pool,
            contextlib.closing(executor.run(paths, count)) as outcomes,
        ):
            try:
                writer = pool.submit(write_by_time)
                for source, outcome in outcomes:
                    add(source, outcome)
                    if time.monotonic() >= due:
                        if writer.done():
                            break  # The writer has failed, and its error is raised below.
                        flush()
            finally:
                ended.set()
                flush()
        writer.result()
        counts.seconds = time.monotonic() - started

    def _finish(self) -> JobCounts:
        self._observer.classified(self._counts)
        if self._counts.files_with_more_frames and not self._options.all_frames:
            files = count_of(self._counts.files_with_more_frames, "file")
            self._observer.note(f"Only the first frame was read of {files} with several; --all-frames reads them all.")
        for collector in self._handler.collectors:
            self._observer.note(collector.finish())
        if self._plan.stdin and self._plan.stop and self._plan.stop.is_set():
            raise KeyboardInterrupt  # The rest of standard input has no rows, so the job must not report success.
        return self._counts
