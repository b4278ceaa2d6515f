"""Works out the fields of `--metadata`, `--burst` and `--reviewed`, for new rows and for those of an earlier run."""

import contextlib
import os
from typing import Any

from ...config.settings import Settings
from ...core.user_text import count_of, path_of
from ...errors import ConfigError, ImageError
from ...images.formats.capture import Capture, read_capture
from ...images.formats.jpeg import SIGNATURE
from ...sources.listing import Listing
from ...sources.reader import AnyReader
from ...sources.video.video_facts import video_facts
from ...sources.video.video_kinds import is_video, is_video_file
from ..job_options import JobObserver, JobOptions
from ..output.rows import Row
from ..photo_keys import PhotoKey, PhotoKeys, composed
from .bursts import Bursts
from .corrections import Labels, read_corrections

# Nearly every JPEG's header ends within this many bytes.
_JPEG_START = 128 * 1024


class Annotator:
    """Call `prepare`, then `recall` for each earlier row, and only then `fields`."""

    def __init__(self, settings: Settings, options: JobOptions) -> None:
        self._settings, self._options = settings, options
        self._reader, self._keys = AnyReader(settings.limits.max_bytes), PhotoKeys()
        self._bursts = None if options.burst is None else Bursts(options.burst)
        self._labels: Labels = {}
        self._unsorted: set[PhotoKey] = set()
        self._last: tuple[str, dict[str, Any]] | None = None
        self.run: dict[str, object] = {"metadata": options.metadata or None, "burst": bool(self._bursts) or None}
        if reviewed := options.reviewed:
            self.run["reviewed"] = os.path.realpath(reviewed) if os.path.isdir(reviewed) else True

    def prepare(self, listing: Listing, observer: JobObserver) -> None:
        if reviewed := self._options.reviewed:
            self._read_labels(reviewed, listing, observer)
        if self._bursts:
            with observer.progress(len(listing), "Reading capture times") as report:
                for done, path in enumerate(listing, 1):
                    self._bursts.add(self._keys.of(path), self._capture(path)["taken"])
                    report(done)

    def recall(self, row: Row) -> None:
        """Let an earlier row keep its place in a burst, even if its photo has been deleted."""
        if self._bursts:
            self._bursts.add(self._keys.of(row.source), row.taken)

    def names(self, source: str, frame: int | None, besides: str | None) -> bool:
        """Say whether this run's review gives the photo a label other than `besides`, or takes its label back."""
        photo = composed(self._keys.of(source))
        given = [self._labels[key] for key in ((photo, frame or 0), (photo, None)) if key in self._labels]
        return bool(given) and (given[0] is None or given[0] != besides)

    def is_unsorted(self, source: str) -> bool:
        """Say whether the photo lies in this run's sorted folder, but under no label."""
        return composed(self._keys.of(source)) in self._unsorted

    def fields(self, source: str, frame: int | None, earlier: Row | None = None) -> dict[str, Any]:
        """Return the fields to set in a row. What an `earlier` row has from its photo is not read again."""
        fields: dict[str, Any] = {}
        photo = self._keys.of(source)
        if self._options.metadata and not (earlier and earlier.width):
            fields |= self._capture(source)
        if self._bursts:
            fields |= {"taken": self._bursts.taken(photo), "burst": self._bursts.number(photo)}
        if self._options.reviewed:
            photo, kept = composed(photo), earlier.reviewed_label if earlier else None
            fields["reviewed_label"] = self._labels.get((photo, frame or 0), self._labels.get((photo, None), kept))
        return fields

    def close(self) -> None:
        self._reader.close()

    def _read_labels(self, reviewed: str, listing: Listing, observer: JobObserver) -> None:
        photos = {composed(self._keys.of(path)): path for path in listing}
        if os.path.isdir(reviewed):
            from ..sorting.reviewed_folder import labels_in_folder

            found = labels_in_folder(reviewed, listing, self._settings.limits.max_bytes, self._settings.cache_dir)
            if not any(found.values()):
                remedy = "move some out of _unsure first" if found else "name the folder that --sort-into made"
                raise ConfigError(f"{reviewed} has none of the photos given under a label; {remedy}")
            by_key = {composed(self._keys.of(source)): label for source, label in found.items()}
            self._labels = {(photo, None): label for photo, label in by_key.items() if label}
            self._unsorted = {photo for photo, label in by_key.items() if not label}
        else:
            self._labels = read_corrections(reviewed, self._keys, photos, observer.note)
        labelled = {photo for (photo, _), label in self._labels.items() if label and photo in photos}
        observer.note(f"{reviewed} gives a label to {len(labelled):,} of {count_of(len(photos), 'photo')}.")

    def _capture(self, source: str) -> dict[str, Any]:
        if not self._last or self._last[0] != source:  # The frames of one file come together.
            self._last = source, self._read_capture(path_of(source))._asdict()
        return self._last[1]

    def _read_capture(self, path: str) -> Capture:
        limits = self._settings.limits
        if is_video_file(path):
            return video_facts(path, path, limits)
        if os.path.isfile(path):
            with contextlib.suppress(OSError, ImageError), open(path, "rb") as file:
                if (start := file.read(_JPEG_START)).startswith(SIGNATURE):
                    return read_capture(start, limits)
        elif os.path.exists(path) and not os.path.isdir(path):
            raise ConfigError(f"--metadata and --burst cannot read {path} a second time; name files or folders")
        # A photo that cannot be read gets its error from the model's side.
        with contextlib.suppress(ImageError):
            if isinstance(content := self._reader.read(path), bytes):
                return video_facts(path, content, limits) if is_video(path, content) else read_capture(content, limits)
        return Capture()
