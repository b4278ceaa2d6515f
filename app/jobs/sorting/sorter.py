"""Decides where each photo of a job goes, and puts it there."""

import contextlib
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ...core.folder_names import UNSURE, safe_name
from ...core.output_lock import OutputLock
from ...core.safe_writing import explain_os_error
from ...core.user_text import count_of, path_of
from ...errors import ConfigError, ImageError
from ...sources.reader import AnyReader
from ...sources.video.video_kinds import has_video_suffix
from ...sources.walk import is_picture
from ..output.rows import Row
from ..photo_keys import whole_path
from .clip_labels import ClipLabels
from .copying import copy_photo
from .namesakes import Namesakes
from .placed import Identity, PlacedFiles, files_under, notes_path, original_of

_LINKED, _COPIED, _NOT_LINKED = "linked", "copied", "copied since they cannot be linked"
_MOVED, _KEPT, _GONE = f"moved out of {UNSURE}", "there already", "unreadable"


class _SortedPhoto(NamedTuple):
    path: str
    label: str
    identity: Identity


class Sorter:
    def __init__(self, folder: str, max_bytes: int, cache_dir: Path, *, link: bool = False) -> None:
        self._folder, self._reader, self._link = folder, AnyReader(max_bytes), link
        self._draft = os.path.join(folder, ".copying")
        self._done: Counter[str] = Counter()
        self._namesakes: Counter[str] = Counter()
        self._seen: set[int] = set()
        self._postponed: list[_SortedPhoto] = []
        self._unsure = 0
        self._clip: ClipLabels | None = None
        with self._writing(), contextlib.ExitStack() as stack:
            os.makedirs(folder, exist_ok=True)
            stack.enter_context(OutputLock(folder)).hold_name(os.path.join(folder, ".sorting"))
            self._unlinked = 0 if link else self._replace_links()
            self._placed = stack.enter_context(PlacedFiles(folder, notes_path(cache_dir, folder)))
            self._origins = Namesakes(self._placed.names())
            self._held = stack.pop_all()

    def add(self, row: Row) -> None:
        """Sort the row's file. A video waits for all of its rows, and any other file goes by its first frame."""
        if self._clip and (row.source != self._clip.source or not row.frame):
            self._sort_clip()
        if row.frame == 0 and not row.error and (row.time is not None or has_video_suffix(row.source)):
            self._clip = ClipLabels(row.source)
        if self._clip:
            self._clip.add(row)
        elif not (row.error or row.frame):
            self._sort(row.source, UNSURE if row.sure_label is None else safe_name(row.sure_label))

    def _sort_clip(self) -> None:
        if clip := self._clip:
            self._clip = None
            self._sort(clip.source, clip.folder())

    def _sort(self, source: str, label: str) -> None:
        path = path_of(source)
        key = hash(whole_path(path))
        if key in self._seen:
            return
        self._seen.add(key)
        with self._writing():
            if done := self._place(path, label):
                self._done[done] += 1

    def finish(self) -> str:
        self._sort_clip()
        with self._writing():
            self._place_postponed()
        counts = ", ".join(f"{count:,} {done}" for done, count in sorted(self._done.items())) or "none"
        text = f"Sorted {count_of(self._done.total(), 'photo')} into {self._folder} ({counts})."
        if self._unsure:
            text += f" {self._unsure:,} of them {'is' if self._unsure == 1 else 'are'} in {UNSURE}."
        if self._unlinked:
            text += f" Replaced {count_of(self._unlinked, 'hard link')} there with copies, which are safe to edit."
        return text

    def close(self) -> None:
        self._reader.close()
        self._held.close()

    def _replace_links(self) -> int:
        """Make every hard link to a picture a copy, since editing a link would destroy its original."""
        count = 0
        for path in files_under(self._folder):
            is_link = os.lstat(path).st_nlink > 1 and not os.path.islink(path)
            if is_link and os.access(path, os.R_OK) and (is_picture(path) or has_video_suffix(path)):
                copy_photo(path, path, self._draft)
                count += 1
        return count

    def _place(self, path: str, label: str) -> str | None:
        """Return what was done, or None if that must wait until other photos have claimed their files."""
        original, placed = original_of(path, self._reader), self._placed
        if isinstance(original, ImageError):
            return _GONE
        self._rename(self._origins.meet(path))
        identity, earlier = placed.recognise(path, original)
        photo = _SortedPhoto(path, label, identity)
        if earlier:
            return self._keep(photo, earlier)
        if placed.may_hold(identity):
            self._postponed.append(photo)
            return None
        return self._put(photo, original)

    def _place_postponed(self) -> None:
        """Place the photos whose copies may have been renamed or edited. Equal content has the better claim."""
        placed, photos = self._placed, self._postponed
        renamed = [placed.claim_copy(each.identity) for each in photos]
        for photo, copy in zip(photos, renamed, strict=True):
            if earlier := copy or placed.claim_edited(photo.identity.key):
                self._done[self._keep(photo, earlier)] += 1
            else:
                original = original_of(photo.path, self._reader)
                self._done[_GONE if isinstance(original, ImageError) else self._put(photo, original)] += 1

    def _rename(self, copies: list[tuple[str, str, str]]) -> None:
        """Put the origin into the names of this run's copies, now that they have a namesake."""
        for path, key, copy in copies:
            if os.path.lexists(copy) and (name := self._origins.name(path)) != os.path.basename(copy):
                target = self._free_name(os.path.basename(os.path.dirname(copy)), name)
                os.rename(copy, target)
                self._placed.note(key, copy := target)
            self._origins.record(path, key, copy)

    def _put(self, photo: _SortedPhoto, original: str | bytes) -> str:
        self._unsure += photo.label == UNSURE
        target = self._free_name(photo.label, self._origins.name(photo.path))
        done = _NOT_LINKED if self._link else _COPIED
        if self._link and isinstance(original, str):
            with contextlib.suppress(OSError):
                os.link(original, target)
                done = _LINKED
        if done != _LINKED:
            copy_photo(original, target, self._draft)
        self._placed.note(photo.identity.key, target)
        self._origins.record(photo.path, photo.identity.key, target)
        return done

    def _keep(self, photo: _SortedPhoto, earlier: str) -> str:
        """Keep an earlier copy where someone may have put it. It moves only out of the folder of unsure photos."""
        in_unsure = os.path.dirname(earlier) == os.path.join(self._folder, UNSURE)
        moves = in_unsure and photo.label != UNSURE and os.path.realpath(photo.path) != os.path.realpath(earlier)
        if moves:
            target = self._free_name(photo.label, os.path.basename(earlier))
            os.rename(earlier, target)
            earlier = target
        self._unsure += in_unsure and not moves
        self._placed.note(photo.identity.key, earlier)
        return _MOVED if moves else _KEPT

    def _free_name(self, label: str, name: str) -> str:
        if os.path.islink(folder := os.path.join(self._folder, label)):
            raise ConfigError(f"{folder} is a link, which could lead outside {self._folder}; make it a plain folder")
        os.makedirs(folder, exist_ok=True)
        target = first = os.path.join(folder, name)
        stem, suffix = os.path.splitext(first)
        while os.path.lexists(target):
            self._namesakes[first] += 1
            target = f"{stem} ({self._namesakes[first] + 1}){suffix}"
        return target

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return explain_os_error(f"--sort-into cannot write to {self._folder}")
