"""Defines a job's options, and the counts and reports that its caller gets back."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import ImageError

ReportDone = Callable[[int], None]


class JobOptions(NamedTuple):
    """Each field is the option of `classify` that has the same name."""

    files_from: str | None = None
    exclude: Sequence[str] = ()
    archives: bool = False
    all_frames: bool = False
    overwrite: bool = False
    resume: bool = False
    retry_failed: bool = False
    moved_from: str | None = None
    save_input: str | None = None
    heat_map: str | None = None
    sort_into: str | None = None
    link: bool = False
    gallery: str | None = None
    ray: str | None = None
    metadata: bool = False
    burst: float | None = None
    reviewed: str | None = None
    xmp: bool = False
    videos: bool = False
    every: float | None = None
    segments: bool = False

    @property
    def picture_folders(self) -> list[str]:
        """Return the folders in which a picture is saved for each photo."""
        return [folder for folder in (self.save_input, self.heat_map) if folder]


class JobCounts:
    """A job counts its work here. The rows that an earlier run wrote count only in the `earlier_` fields."""

    def __init__(self) -> None:
        self.providers: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.passed_over: Counter[str] = Counter()
        self.files = self.rows = self.files_with_more_frames = 0
        self.earlier_rows = self.earlier_failures = self.failed_sidecars = 0
        self.seconds = 0.0

    @property
    def any_failed(self) -> bool:
        return bool(self.failures or self.earlier_failures or self.failed_sidecars)


class JobObserver:
    """A job reports to this class, which ignores it all. Subclass it to show the reports to someone."""

    failure_limit: float = 0
    """`failed` is called for only this many images, since each call makes the job write its rows first."""

    def progress(self, total: int | None, stage: str) -> contextlib.AbstractContextManager[ReportDone]:
        """Return a context for one stage of the work, which gives a function to call with the number done."""
        return contextlib.nullcontext(lambda done: None)

    def note(self, message: str) -> None:
        """Hear a sentence for the user, such as where the photos were sorted to."""

    def failed(self, source: str, frame: int | None, error: ImageError) -> None:
        """Hear of an image that could not be classified."""

    def classified(self, counts: JobCounts) -> None:
        """Hear that every row is written. Sorting and the gallery are finished after this."""
