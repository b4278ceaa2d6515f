"""Counts each outcome of a job, saves its pictures, and annotates it, and passes it on to the collectors."""

import contextlib
import operator
from bisect import bisect_right
from typing import TYPE_CHECKING, Protocol

from ..config.settings import Settings
from ..core.spec import ModelSpec
from ..engine.items import Answer, Outcome
from ..errors import ConfigError
from ..heads.asking import check_min_score
from ..heads.top_k import Best
from ..sources.frames import Frame
from ..sources.listing import Listing
from ..sources.objects import Loader
from .job_options import JobCounts, JobObserver, JobOptions
from .output.picture_folder import save_pictures
from .output.rows import Row
from .output.writer import Entry

if TYPE_CHECKING:
    from .annotating.annotator import Annotator
    from .output.file import OutputFile
    from .output.set_aside import SetAsideLabels


class Collector(Protocol):
    """A collector makes something of all of a job's rows, including those that an earlier run wrote."""

    def add(self, row: Row) -> None: ...

    def finish(self) -> str:
        """Complete the work, and return a sentence that sums it up."""


class OutcomeHandler(contextlib.ExitStack):
    def __init__(self, settings: Settings, options: JobOptions, counts: JobCounts) -> None:
        super().__init__()
        self._settings, self._options, self._counts = settings, options, counts
        self.collectors: list[Collector] = []
        self._saves_pictures = bool(options.picture_folders)
        self._first_frame = 0 if options.all_frames else None
        self._annotator: Annotator | None = None
        self._set_aside: SetAsideLabels | None = None
        self._keeps_best_guess = self._makes_results = False
        if options.gallery:
            from .gallery.page import check_destination

            check_destination(options.gallery, options.overwrite)

    @property
    def makes_the_cut(self) -> bool:
        """Say whether `--min-score` is applied here and not by the engine, since the best guess is wanted."""
        return self._settings.min_score is not None and (self._keeps_best_guess or bool(self._options.gallery))

    def prepare(self, listing: Listing, observer: JobObserver, output: "OutputFile | None" = None) -> None:
        """Read what the annotations need. This comes before the model loads, so that a mistake shows at once."""
        options = self._options
        self._makes_results = not (output and output.is_table)
        self._keeps_best_guess = not self._makes_results and self._settings.min_score is not None
        if options.metadata or options.reviewed or options.burst is not None:
            from .annotating.annotator import Annotator

            self._annotator = self.enter_context(contextlib.closing(Annotator(self._settings, options)))
            self._annotator.prepare(listing, observer)
        if output:
            output.annotations, output.keeps_best_guess = self._annotator, self._keeps_best_guess
            self._set_aside = output.set_aside

    def open_collectors(self, spec: ModelSpec, observer: JobObserver) -> None:
        options, limits = self._options, self._settings.limits
        check_min_score(spec, self._settings.min_score)
        if spec.headless and (options.sort_into or options.gallery):
            raise ConfigError(f"{spec.name} gives no labels, which --sort-into and --gallery need; see classify learn")
        if spec.headless and options.xmp:
            raise ConfigError(f"{spec.name} gives no labels, which --xmp needs; see classify learn")
        if options.sort_into:
            from .sorting.sorter import Sorter

            sorter = Sorter(options.sort_into, limits.max_bytes, self._settings.cache_dir, link=options.link)
            self.collectors.append(self.enter_context(contextlib.closing(sorter)))
        if options.gallery:
            from .gallery.page import Gallery

            title, loader = f"Photos labelled by {spec.name}", Loader(limits, spec.recipe.bit_depth)
            self.collectors.append(Gallery(options.gallery, title, loader, observer, spec.labels or ()))
        if options.xmp:
            from .keywords.sidecars import Sidecars

            self.collectors.append(Sidecars(self._counts, observer))

    def collect(self, row: Row) -> None:
        if row.label_1 is None:
            row.label_1, row.score_1 = row.best_label, row.best_score
        if (least := self._settings.min_score) is not None and not row.error:
            row.low_score = row.score_1 is None or row.score_1 < least
        for collector in self.collectors:
            collector.add(row)

    def take(self, source: str, spec: ModelSpec, outcome: Outcome) -> Entry:
        """Count the outcome, do all that is asked besides writing its row, and return what the row is made from."""
        frame, counts = self._first_frame, self._counts
        if type(source) is Frame:
            counts.files_with_more_frames += (is_only_first := "frames" in source.fields)
            if isinstance(outcome, Answer):
                outcome.values |= source.fields
            frame, source = None if is_only_first else source.number, str(source)
        if isinstance(outcome, Answer):
            if self._saves_pictures:
                save_pictures(self._options, source, frame, outcome)
            if self._annotator:
                outcome.values |= (fields := self._annotator.fields(source, frame))
                if self._makes_results:
                    outcome.values["_asked"] = tuple(fields)
            if (aside := self._set_aside) and aside.returning and (label := aside.take(source, frame)):
                outcome.values["reviewed_label"] = label
            elif aside and self._annotator and self._annotator.names(source, frame, None):
                aside.note(source, frame, outcome.values["reviewed_label"])
            counts.providers[outcome.provider] += 1
        elif outcome.code == "unavailable":
            raise outcome  # The image is not at fault, so it gets no row, and --resume does it.
        else:
            counts.failures[outcome.code] += 1
        counts.rows += 1
        counts.files += not frame
        entry = source, frame, outcome
        if self.collectors:
            self.collect(Row.of(entry, spec))
        if (least := self._settings.min_score) is not None and isinstance(outcome, Answer):
            indices, scores = outcome.values["predictions"]
            if self._keeps_best_guess and indices:
                label = spec.labels[indices[0]] if spec.labels else str(indices[0])
                outcome.values |= {"best_label": label, "best_score": scores[0]}
            if self.makes_the_cut:
                _cut_at(outcome, least)
        return entry


def _cut_at(answer: Answer, least: float) -> None:
    def kept(indices: list[int], scores: list[float]) -> Best:
        count = bisect_right(scores, -least, key=operator.neg)
        return indices[:count], scores[:count]

    answer.values["predictions"] = kept(*answer.values["predictions"])
    if "heads" in answer.values:
        answer.values["heads"] = [kept(*best) for best in answer.values["heads"]]
