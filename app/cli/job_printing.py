"""Prints a job's results on standard output, and its progress, failures and summary on standard error."""

import math
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ..config.settings import Settings
from ..core.spec import ModelSpec
from ..core.user_text import count_of, printable
from ..engine.items import Answer, to_result
from ..errors import ConfigError, ImageError
from ..heads.registry import FLAGS, VECTORS
from ..jobs.job_options import JobCounts, JobObserver, JobOptions, ReportDone
from ..jobs.output.columns import ANNOTATION_TYPES
from ..jobs.output.rows import JsonRows
from ..jobs.output.writer import Encode, write_all
from ..jobs.pipeline import Job
from ..results import Result
from ..sources.finding import describe_counts, is_collection
from .progress import progress_bar

# Where every failure has a row of its own, only the first few are repeated on standard error.
_FAILURES_SHOWN = 10


def print_results(settings: Settings, options: JobOptions, paths: Sequence[str], as_json: bool) -> JobCounts:
    if sys.stdout is None:
        raise ConfigError("standard output is closed; open it, or add -o FILE")
    collection = bool(options.files_from) or any(map(is_collection, paths))
    # A pipe often ends on the terminal too, where the bar would be mixed into the results.
    shows_bar = collection and stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    console = Console(None, shows_bar, summarises=collection, failure_limit=_FAILURES_SHOWN if as_json else math.inf)
    encoder = JsonRows().encoder if as_json else _text_encoder
    with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as stdout:

        def write(rows: bytes) -> None:
            try:
                write_all(stdout, rows)
            except BrokenPipeError:
                if not (options.sort_into or options.gallery or options.xmp):  # Those must be finished all the same.
                    raise
            except OSError as error:
                raise ConfigError(f"cannot write to standard output: {error.strerror}") from None

        return Job(settings, options, console).run(paths, encoder, write)


@dataclass
class Console(JobObserver):
    output: str | None
    shows_bar: bool = True
    summarises: bool = True
    failure_limit: float = _FAILURES_SHOWN

    def progress(self, total: int | None, stage: str) -> AbstractContextManager[ReportDone]:
        return progress_bar(total, stage, wanted=self.shows_bar)

    def note(self, message: str) -> None:
        print(printable(message), file=sys.stderr)

    def failed(self, source: str, frame: int | None, error: ImageError) -> None:
        self.note(f"error: {_name_of(source, frame)}: {error.message} ({error.code})")

    def classified(self, counts: JobCounts) -> None:
        self.shows_bar = True  # No more results will be printed, so a bar cannot get in their way.
        if self.summarises or counts.passed_over:
            self.note(_describe_work(counts))
        if counts.passed_over:
            self.note(f"Passed over {describe_counts(counts.passed_over)}.")
        if self.output:
            failed = f", of which {counts.earlier_failures:,} failed" if counts.earlier_failures else ""
            earlier = f" ({counts.earlier_rows:,} from earlier{failed})" if counts.earlier_rows else ""
            self.note(f"{self.output} has {count_of(counts.earlier_rows + counts.rows, 'row')}{earlier}.")


def _text_encoder(spec: ModelSpec) -> Encode:
    return lambda entries: b"".join(
        _encode_result(to_result(source, spec, outcome, frame))
        for source, frame, outcome in entries
        if isinstance(outcome, Answer)
    )


def _encode_result(result: Result) -> bytes:
    lines = [f"{_title_of(result)}  ({result.model} on {result.provider})"]
    if result.unknown:
        lines.append("  unknown: unlike anything learnt. The nearest classes:")
    for name, predictions in (result.heads or {"": result.predictions}).items():
        lines += [f"  {name}"] if name else []
        lines += [f"  {_score(each.score)}  {each.label}" for each in predictions]
        if not predictions and result.embedding is None:
            lines.append("  (no label)")
    for name in (*FLAGS, *ANNOTATION_TYPES):
        if (value := getattr(result, name)) is not None:
            lines.append(f"  {name}: {' '.join(f'{each:.9g}' for each in value) if name in VECTORS else value}")
    text = "".join(f"{printable(line)}\n" for line in lines)
    return text.encode(sys.stdout.encoding, "backslashreplace")


def _title_of(result: Result) -> str:
    if result.time is not None:
        span = " to ".join(f"{each:.10g}" for each in (result.time, result.end) if each is not None)
        title = f"{result.source}, {span} s"
    elif result.frames:
        title = f"{result.source}, first of {result.frames:,} frames"
    else:
        title = _name_of(result.source, result.frame)
    return f"{title}, {result.skipped:,} skipped" if result.skipped else title


def _name_of(source: str | None, frame: int | None) -> str:
    return f"{source}, frame {frame}" if frame else f"{source}"


def _score(score: float) -> str:
    # With no activation, a score need not be a probability.
    return f"{score:7.2%}" if 0 <= score <= 1 else f"{score:7.4g}"


def _describe_work(counts: JobCounts) -> str:
    done, providers = counts.providers.total(), counts.providers.items()
    text = f"Classified {count_of(done, 'image')}"
    if done:
        where = " and ".join(name if count == done else f"{name} ({count:,})" for name, count in providers)
        rate = done / max(counts.seconds, 1e-6)
        text += f" on {where} in {_duration(counts.seconds)} ({rate:,.{int(rate < 100)}f}/s)"
    return f"{text}; {describe_counts(counts.failures, ' failed')}." if counts.failures else f"{text}."


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{1 if seconds >= 1 else 2}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
