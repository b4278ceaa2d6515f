"""Works out which images have a row that still holds, and which are to do."""

import array
import bisect
import os
from collections.abc import Iterable, Iterator

import numpy as np

from ...core.user_text import path_of
from ...sources.video.sampling import START, Position
from ..photo_keys import PhotoKeys
from .rows import Row
from .stamping import ABSENT, UNSTAMPED, source_hash, stamp_files
from .stamps import FIELDS, StampFile, Stamps, have_changed

NEVER = 2**63 - 1


class EarlierRows:
    """The rows of an earlier run are held as 64-bit hashes of their paths, so that millions fit in memory.

    Each hash has a count, because a path that is given twice gets two rows.
    """

    def __init__(
        self, rows: Iterable[tuple[Row, str]] = (), stamps: StampFile | None = None, *, retry_failed: bool = False
    ) -> None:
        """Take each row with the source that it is stored under, which differs if its photo has moved."""
        self._photo = PhotoKeys().of
        self.count = self.failed = self.changed = 0
        keys, sources, moved, doubtful = array.array("q"), array.array("Q"), array.array("Q"), array.array("q")
        cuts, row = [], None
        for row, stored_source in rows:
            key = hash(self._photo(row.source))
            if not row.frame:
                if row.source != stored_source:
                    moved.extend((len(keys), source_hash(row.source)))
                keys.append(key)
                sources.append(source_hash(stored_source))
            if row.error and row.source.endswith("/") and os.path.isfile(path_of(row.source)[:-1]):
                cuts.append(row.source)
            elif row.error and retry_failed:
                doubtful.append(key)
            self.count += 1
            self.failed += bool(row.error)
        self.start = START
        """The first path that is still to do is a video with rows, which is continued from here."""
        self._unfinished: tuple[int, Position] | None = None
        if row and row.frame is not None:  # The run may have stopped between two of its frames.
            if row.time is not None and keys.count(key) == 1:
                self._unfinished = key, Position(row.frame + 1, row.end or 0)
            else:
                doubtful.append(key)
        self._keys, first, counts = np.unique(np.asarray(keys), return_index=True, return_counts=True)
        self._counts = counts.astype(np.int32)
        del keys, counts
        by_row = np.asarray(sources)
        self._stamps = stamps.read(by_row[first]) if stamps else np.zeros(len(first), FIELDS)
        by_row[np.asarray(moved)[::2]] = np.asarray(moved)[1::2]
        self._restamped = (self._stamps["source"] != by_row[first]) & (self._stamps["content"] != UNSTAMPED)
        self._stamps["source"] = by_row[first]
        self._doubtful = np.isin(self._keys, np.asarray(doubtful))
        self._redone = np.zeros(len(self._keys), bool)
        # A damaged archive has an error row named ARCHIVE/, which must go once the archive has been replaced.
        for source in cuts:
            now = np.frombuffer(stamp_files([path_of(source)]), FIELDS)
            if (at := self._find(source)) is not None and (
                retry_failed or have_changed(self._stamps[[at]], now, NEVER)
            ):
                self._redone[at], self._counts[at] = True, 0
        self._unclaimed = self._counts.copy()

    def without_rows(self, listing: Iterable[tuple[list[str], Stamps]], since: int) -> Iterator[str]:
        """Yield the paths that are still to do, or to do again. Each of the others claims its row.

        A photo with no stamp, as after an earlier release, is done again if it has changed after the time `since`.
        """
        unclaimed, is_first = self._unclaimed.data, True
        video, start = self._unfinished or (None, START)
        video_at = None if video is None else int(np.searchsorted(self._keys, video))
        for paths, now in listing:
            if not len(self._keys):
                yield from paths
                continue
            keys = np.array([hash(self._photo(path)) for path in paths])
            places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
            found, then = self._keys[places] == keys, self._stamps[places]
            changed = found & have_changed(then, now, since)
            self.changed += len(np.unique(places[changed & ~self._redone[places]]))
            self._redone[places[changed | (found & self._doubtful[places])]] = True
            again = self._redone[places]
            now["source"] = then["source"]
            newer = found & ~again & (now != then) & (now["content"] != ABSENT)
            self._stamps[places[newer]], self._restamped[places[newer]] = now[newer], True
            for path, at, has_row, redone in zip(paths, places.tolist(), found.tolist(), again.tolist(), strict=True):
                if has_row and unclaimed[at]:
                    unclaimed[at] -= 1
                    if not redone:
                        if at != video_at:
                            continue
                        # Only the last rows can be known as unfinished, so no others may come between a video's.
                        self._redone[at], self.start = not is_first, start if is_first else START
                is_first = False
                yield path

    def new_stamps(self) -> Stamps:
        """Return the stamps to add for rows that stay: those that were missing, and those of photos that have moved."""
        return self._stamps.compress(self._restamped & ~self._redone)

    @property
    def unclaimed(self) -> int:
        return int(self._unclaimed.sum())

    @property
    def none_claimed(self) -> bool:
        return 0 < self.unclaimed == int(self._counts.sum())

    @property
    def any_redone(self) -> bool:
        return bool(self._redone.any())

    def is_claimed(self, row: Row) -> bool:
        return (at := self._find(row.source)) is not None and bool(self._unclaimed[at] < self._counts[at])

    def drop_if_redone(self, row: Row) -> bool:
        if dropped := (at := self._find(row.source)) is not None and bool(self._redone[at]):
            self.count -= 1
            self.failed -= bool(row.error)
        return dropped

    def _find(self, source: str) -> int | None:
        keys, key = self._keys.data, hash(self._photo(source))
        return at if (at := bisect.bisect_left(keys, key)) < len(keys) and keys[at] == key else None
