"""Finds the file that stands for a photo among those that were sorted earlier, whatever the user has done with it."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...core.cache import cache_key
from ...errors import ImageError
from ...sources.names import is_hidden
from ...sources.reader import AnyReader
from .namesakes import possible_names


class Identity(NamedTuple):
    key: str
    """The key identifies the photo as it is now, however its path is spelt."""
    size: int
    digest: bytes | None = None


class _Note(NamedTuple):
    """A photo was last seen as this file."""

    photo: str
    inode: int
    size: int
    modified: int
    name: bytes


def notes_path(cache_dir: Path, folder: str) -> Path:
    return cache_dir / "sorted" / f"{cache_key(os.path.realpath(folder))}.jsonl"


def original_of(path: str, reader: AnyReader) -> str | bytes | ImageError:
    """Return the real path of a plain file, or else the photo's bytes."""
    return os.path.realpath(path) if os.path.isfile(path) and os.access(path, os.R_OK) else reader.read(path)


def files_under(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        paths = (os.path.join(parent, name) for name in sorted(names) if not is_hidden(name))
        yield from filter(os.path.isfile, paths)


def digest_of(original: str | bytes) -> bytes:
    if isinstance(original, bytes):
        return hashlib.sha256(original).digest()
    with open(original, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class PlacedFiles(contextlib.ExitStack):
    """Each file that was in the folder before this run can be claimed by one photo.

    Notes in the cache identify a copy without reading it, even an edited one. Without a note, the content decides.
    """

    def __init__(self, folder: str, notes: Path, *, read_only: bool = False) -> None:
        super().__init__()
        self._by_inode: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
        self._by_size: defaultdict[int, list[str]] = defaultdict(list)
        self._by_name: defaultdict[str, list[str]] = defaultdict(list)
        self._by_content: defaultdict[tuple[bytes, str | None], list[str]] = defaultdict(list)
        self._by_status: defaultdict[tuple[int, int, int], list[str]] = defaultdict(list)
        self._claimed: set[str] = set()
        self._sizes_read: set[int] = set()
        self._notes = {note.photo: note for note in _read_notes(notes)}
        untouched = {(note.size, note.modified) for note in self._notes.values()}
        for path in files_under(folder):
            found = os.stat(path)
            self._by_size[found.st_size].append(path)
            self._by_status[found.st_ino, found.st_size, found.st_mtime_ns].append(path)
            if found.st_nlink > 1 or os.path.islink(path):
                self._by_inode[found.st_dev, found.st_ino].append(path)
            if (found.st_size, found.st_mtime_ns) not in untouched:
                self._by_name[os.path.basename(path)].append(path)
        self._new_notes = None
        if read_only:
            return
        with contextlib.suppress(OSError):  # The cache may be read-only.
            notes.parent.mkdir(parents=True, exist_ok=True)
            self._new_notes = self.enter_context(open(notes, "ab" if self._by_size else "wb", buffering=0))  # noqa: SIM115

    def names(self) -> Iterator[str]:
        return (os.path.basename(path) for paths in self._by_status.values() for path in paths)

    def recognise(self, path: str, original: str | bytes) -> tuple[Identity, str | None]:
        """Identify a photo, and claim the file that is surely its own: a noted one, a link, or a copy of its name."""
        if isinstance(original, bytes):
            digest = digest_of(original)
            photo = Identity(cache_key(os.path.basename(path), digest.hex()), len(original), digest)
            links: list[str] = []
        else:
            found = os.stat(original)
            photo = Identity(cache_key(original, found.st_size, found.st_mtime_ns, found.st_ctime_ns), found.st_size)
            links = self._by_inode.get((found.st_dev, found.st_ino), [])
        earlier = self._claim_unchanged(photo.key) or self._claim(links)
        if not earlier and photo.size in self._by_size:
            photo = photo._replace(digest=photo.digest or digest_of(original))
            earlier = next(filter(None, (self.claim_copy(photo, name) for name in possible_names(path))), None)
        return photo, earlier

    def _claim_unchanged(self, photo: str) -> str | None:
        """Claim the file that was noted for this photo, if it has only been moved or renamed since."""
        note = self._notes.get(photo)
        return self._claim(self._by_status.get((note.inode, note.size, note.modified), [])) if note else None

    def claim_copy(self, photo: Identity, name: str | None = None) -> str | None:
        """Claim a file with this content, and with this name if one is given."""
        if not photo.digest:
            return None
        self._read_unclaimed(photo.size)
        return self._claim(self._by_content.get((photo.digest, name), []))

    def spare_copies(self, file: str) -> list[str]:
        """Return the files with this file's content that no photo has claimed. Ask once every photo has claimed."""
        self._read_unclaimed(size := os.path.getsize(file))
        if size not in self._sizes_read:
            return []
        return [path for path in self._by_content.get((digest_of(file), None), []) if path not in self._claimed]

    def noted_name(self, photo: str) -> bytes | None:
        return note.name if (note := self._notes.get(photo)) else None

    def may_hold(self, photo: Identity) -> bool:
        """Say whether a renamed or an edited copy of the photo may be here."""
        return (photo.digest, None) in self._by_content or photo.key in self._notes

    def claim_edited(self, photo: str) -> str | None:
        """Claim a file that has been saved anew under the name that this photo's copy had."""
        note = self._notes.get(photo)
        return self._claim(self._by_name.get(os.fsdecode(note.name), [])) if note else None

    def note(self, photo: str, path: str) -> None:
        found = os.stat(path)
        note = _Note(photo, found.st_ino, found.st_size, found.st_mtime_ns, os.fsencode(os.path.basename(path)))
        if self._new_notes and note != self._notes.get(photo):
            with contextlib.suppress(OSError):
                self._new_notes.write(b"\n" + msgspec.json.encode(note))

    def _read_unclaimed(self, size: int) -> None:
        unread = self._by_size.get(size, [])
        while unread:
            if (path := unread.pop()) not in self._claimed:
                with contextlib.suppress(OSError):
                    self._by_content[found := digest_of(path), os.path.basename(path)].append(path)
                    self._by_content[found, None].append(path)
                    self._sizes_read.add(size)

    def _claim(self, paths: list[str]) -> str | None:
        while paths:
            if (path := paths.pop()) not in self._claimed:
                self._claimed.add(path)
                return path
        return None


def _read_notes(path: Path) -> Iterator[_Note]:
    decode = msgspec.json.Decoder(_Note).decode
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, msgspec.DecodeError):
                yield decode(line)
