"""One run of the main command: list the images, classify them, and deliver each result."""

import contextlib
import itertools
import os
import stat
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from ..config.settings import Settings
from ..core.text import count_of
from ..engine.items import to_result
from ..errors import ClassifyError, ConfigError, ImageError
from ..jobs.executor import LocalRunner, Runner
from ..jobs.output.rows import JsonRows, write_all
from ..results import Result
from ..sources.listing import Listing, read_path_list
from ..sources.object_store import SCHEMES, walk_store
from ..sources.walk import walk
from .progress import progress_bar
from .text import describe_passed_over, describe_work, encode_result, tell

# A slow job writes each row at once. A fast one writes by time, since each system call hands the GIL over.
_FAST_ROWS_PER_SECOND = 200
_FLUSH_SECONDS = 0.1
_FAILURES_SHOWN = 10


class Job:
    def __init__(self, settings: Settings, *, as_json: bool, save_input: str | None, ray_address: str | None) -> None:
        self._settings = settings
        self._as_json = as_json
        self._save_input = save_input
        self._ray_address = ray_address
        self._passed_over: Counter[str] = Counter()
        self._providers: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._seconds = 0.0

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
            with self._start(listing) as runner:
                self._deliver(runner, listing, encode, lambda rows: _print(stdout, rows), show_progress, to_file=False)
        if collection:
            self._summarise()
        return int(bool(self._failures))

    def write(self, paths: Sequence[str], files_from: str | None, path: str, *, overwrite: bool, resume: bool) -> int:
        """Results to the file at `path`."""
        from ..jobs.output.file import OutputFile
        from ..jobs.output.resume import describe_run

        output = OutputFile(path, overwrite=overwrite, resume=resume)
        listing = self._list(paths, files_from, show_progress=True)
        with output:
            listing = output.remaining(listing)
            with self._start(listing) as runner:
                rows = output.begin(describe_run(self._settings, runner.spec, runner.classes))
                try:
                    self._deliver(runner, listing, rows.encode, output.write, show_progress=True, to_file=True)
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
        """Every path up front: it gives the bar its total, and files that come or go meanwhile change nothing."""
        given = itertools.chain(paths, read_path_list(files_from) if files_from else ())
        with progress_bar(None, "Looking for photos", wanted=show_progress) as report:
            listing = Listing(itertools.chain.from_iterable(map(self._expand, given)), report)
        if not listing:
            where = ", ".join([*paths, *([f"the list {files_from}"] if files_from else [])])
            besides = f"; passed over {describe_passed_over(self._passed_over)}" if self._passed_over else ""
            raise ConfigError(f"found no pictures in {where}{besides}")
        return listing

    def _expand(self, path: str) -> Iterator[str]:
        if path.startswith(SCHEMES):
            return walk_store(path, self._passed_over)
        return walk([path], self._passed_over, leave_out=self._save_input)

    def _start(self, listing: Listing) -> contextlib.closing[Runner]:
        arguments = self._settings, len(listing), bool(self._save_input)
        if self._ray_address and listing:
            from ..jobs.ray.executor import RayRunner

            return contextlib.closing(RayRunner(*arguments, self._ray_address))
        return contextlib.closing(LocalRunner(*arguments))

    def _deliver(
        self,
        runner: Runner,
        listing: Listing,
        encode: Callable[[Result], bytes],
        write: Callable[[bytes], None],
        show_progress: bool,
        to_file: bool,
    ) -> None:
        rows: list[bytes] = []

        def flush() -> None:
            data = b"".join(rows)
            rows.clear()  # first, so that Ctrl-C can lose these rows but never write them twice
            write(data)

        started = due = time.monotonic()
        with (
            progress_bar(len(listing), "Classifying", wanted=show_progress) as report,
            contextlib.closing(runner.run(listing)) as outcomes,
        ):
            try:
                for done, (source, outcome) in enumerate(outcomes, 1):
                    if not isinstance(outcome, ImageError):
                        self._providers[outcome.provider] += 1
                        if self._save_input:
                            from ..jobs.output.pictures import save_picture

                            save_picture(self._save_input, source or "", outcome.picture)
                        rows.append(encode(to_result(source, runner.spec, outcome)))
                    elif outcome.code == "unavailable":
                        raise outcome  # no fault of the image, so it gets no row, and --resume does it
                    else:
                        self._failures[outcome.code] += 1
                        if to_file or self._as_json:
                            rows.append(encode(Result(source, error=outcome)))
                        if not (to_file or self._as_json) or self._failures.total() <= _FAILURES_SHOWN:
                            flush()
                            tell(f"error: {source}: {outcome.message} ({outcome.code})")
                    if (now := time.monotonic()) >= due:
                        flush()
                        report(done)
                        due = now + _FLUSH_SECONDS if done > _FAST_ROWS_PER_SECOND * (now - started) else now
            finally:
                flush()
        self._seconds = time.monotonic() - started

    def _summarise(self) -> None:
        tell(describe_work(self._providers, self._failures, self._seconds))
        if self._passed_over:
            tell(f"Passed over {describe_passed_over(self._passed_over)}.")


def _print(stdout: BinaryIO, rows: bytes) -> None:
    try:
        write_all(stdout, rows)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot write to standard output: {error.strerror}") from None
