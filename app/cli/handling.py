"""What the main command does with each outcome besides writing its row: counts, pictures, sorting, the gallery."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

from ..config.settings import Settings
from ..core.spec import ModelSpec
from ..core.text import count_of
from ..engine.items import Outcome, to_result
from ..errors import ConfigError, ImageError
from ..jobs.output.rows import Row
from ..results import Prediction, Result
from ..sources.frames import Frame
from ..sources.objects import Loader
from .progress import progress_bar
from .text import tell


class Options(NamedTuple):
    """Those of the main command that are not settings."""

    as_json: bool = False
    overwrite: bool = False
    resume: bool = False
    retry_failed: bool = False
    moved_from: str | None = None
    exclude: Sequence[str] = ()
    archives: bool = False
    all_frames: bool = False
    save_input: str | None = None
    heat_maps: str | None = None
    sort_into: str | None = None
    gallery: str | None = None
    ray: str | None = None


class Collector(Protocol):
    """Makes something of a job's rows, the earlier ones of a resumed job included."""

    def add(self, row: Row) -> None: ...

    def finish(self) -> str:
        """Returns a line for the summary."""

    def close(self) -> None: ...


class Handler(contextlib.ExitStack):
    def __init__(self, settings: Settings, options: Options) -> None:
        super().__init__()
        self._settings, self._options = settings, options
        self.collectors: list[Collector] = []
        self.providers: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.files = self.rows = self._with_more_frames = 0
        if options.gallery:
            from ..jobs.gallery.page import check_destination

            check_destination(options.gallery, options.overwrite)

    def open_collectors(self, spec: ModelSpec) -> None:
        options, limits = self._options, self._settings.limits
        if spec.headless and (options.sort_into or options.gallery):
            raise ConfigError(f"{spec.name} gives no labels, which --sort-into and --gallery need; see classify learn")
        if options.sort_into:
            from ..jobs.sorting import Sorter

            self.collectors.append(self.enter_context(contextlib.closing(Sorter(options.sort_into, limits.max_bytes))))
        if options.gallery:
            from ..jobs.gallery.page import Gallery

            gallery = Gallery(options.gallery, spec.name, Loader(limits, spec.recipe.bit_depth), progress_bar)
            self.collectors.append(self.enter_context(contextlib.closing(gallery)))

    def collect(self, row: Row) -> None:
        for collector in self.collectors:
            collector.add(row)

    def finish(self) -> None:
        if self._with_more_frames and not self._options.all_frames:
            files = count_of(self._with_more_frames, "file")
            tell(f"Only the first frame was read of {files} with several; --all-frames reads them all.")
        for collector in self.collectors:
            tell(collector.finish())

    @property
    def only_counts(self) -> bool:
        """Whether `count` is all that `result` would do with a whole file's answer."""
        options = self._options
        return not (self.collectors or options.save_input or options.heat_maps or options.all_frames)

    def count(self, outcome: Outcome, frame: int = 0) -> None:
        if not isinstance(outcome, ImageError):
            self.providers[outcome.provider] += 1
        elif outcome.code == "unavailable":
            raise outcome  # no fault of the image, so it gets no row, and --resume does it
        else:
            self.failures[outcome.code] += 1
        self.rows += 1
        self.files += not frame

    def result(self, source: str, spec: ModelSpec, outcome: Outcome) -> Result:
        """Counts it, and does all that is asked besides writing its row."""
        options, frame = self._options, 0
        if isinstance(source, Frame):
            frame, source = source.number, str(source)
            self._with_more_frames += not frame
        if (options.save_input or options.heat_maps) and not isinstance(outcome, ImageError):
            from ..jobs.output.pictures import save_heat_map, save_picture

            name = f"{source}-{frame}" if frame else source
            if options.save_input:
                save_picture(options.save_input, name, outcome.picture)
            if options.heat_maps:
                save_heat_map(options.heat_maps, name, outcome.values["heat_map"].pop("jpeg"))
        self.count(outcome, frame)
        result = to_result(source, spec, outcome)
        if options.all_frames:
            result = msgspec.structs.replace(result, frame=frame)
        if self.collectors:
            row, least = Row.of(result), self._settings.min_score
            if least is not None and row.score_1 is not None:
                row.unknown, result = row.unknown or row.score_1 < least, _from_score(result, least)
            self.collect(row)
        return result


def _from_score(result: Result, least: float) -> Result:
    def kept(predictions: tuple[Prediction, ...]) -> tuple[Prediction, ...]:
        return tuple(each for each in predictions if each.score >= least)

    heads = result.heads and {name: kept(predictions) for name, predictions in result.heads.items()}
    return msgspec.structs.replace(result, predictions=kept(result.predictions), heads=heads)
