"""Opens one archive, to list its pictures and read their bytes."""

import array
import bisect
import contextlib
import functools
import posixpath
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...core.cache import file_identity
from ...errors import ImageError
from ...images.formats.header import too_many_bytes
from ...images.formats.sniff import SNIFF_BYTES, format_of
from ..listing import Listing
from ..names import NOT_PICTURES, has_archive_suffix, has_picture_suffix
from ..video.video_kinds import has_video_suffix
from . import tar
from . import zip as zip_format
from .member import ENCRYPTED, IN_TAR, LINK, SPARSE, DamagedError, Member
from .zip_names import ZipNames

_UNREADABLE = {
    ENCRYPTED: "it is encrypted; unpack the archive with its password",
    SPARSE: "it is stored as a sparse file; unpack the archive",
}


class _Index:
    """The index finds a picture by the hash of its name, so a member takes 48 bytes however long its name is."""

    def __init__(self) -> None:
        self.passed_over: Counter[str] = Counter()
        self.fault: ImageError | None = None
        self.names = Listing(())
        self.may_be_garbled = False
        """This is true if some of the names are in a code page that nobody has stated."""
        self.lock, self.is_filled = threading.Lock(), False
        self._members = array.array("q")
        self._hashes = self._order = np.empty(0, np.int64)

    def fill(self, pictures: Iterator[tuple[str, Member]]) -> None:
        self._members = array.array("q")

        def names() -> Iterator[str]:
            for name, member in pictures:
                self._members.extend(member)
                yield name

        self._take_names(names())
        if namesakes := set(self._order[:-1][self._hashes[:-1] == self._hashes[1:]].tolist()):
            self._take_names(self._numbered(namesakes))
        self.is_filled = True

    def _take_names(self, names: Iterator[str]) -> None:
        self.names = Listing(names)
        hashes = np.fromiter(map(hash, self.names), np.int64, len(self.names))
        self._order = np.argsort(hashes, kind="stable")
        self._hashes = hashes[self._order]

    def _numbered(self, namesakes: set[int]) -> Iterator[str]:
        """Give the members at these places names of their own. As when unpacking, the last of a name keeps it."""
        counts: Counter[str] = Counter()
        for place, given in enumerate(self.names):
            name = given
            while place in namesakes and self.find(name):
                counts[given] += 1
                stem, suffix = posixpath.splitext(given)
                name = f"{stem} ({counts[given]}){suffix}"
            yield name

    def find(self, name: str) -> Member | None:
        at = bisect.bisect_right(self._hashes.data, key := hash(name)) - 1
        if at < 0 or self._hashes.data[at] != key:
            return None
        start = len(Member._fields) * self._order.data[at]
        return Member(*self._members[start : start + len(Member._fields)])


@functools.cache
def _index_of(identity: object) -> _Index:
    """Return the index that is kept for each version of a file, since listing a compressed tar expands all of it."""
    return _Index()


class Archive(contextlib.ExitStack):
    """An open archive may be used by only one thread."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self._is_zip = path, path.lower().endswith(".zip")
        self._file: BinaryIO = self.enter_context(open(path, "rb"))  # noqa: SIM115
        if not self._is_zip:
            self._file = self.enter_context(tar.decompressed(self._file))
        self._zip_names = ZipNames()
        self._index = _index_of((file_identity(Path(path)), self._zip_names.encoding))
        with self._index.lock:
            if not self._index.is_filled:
                self._index.fill(self._find_pictures())
                self._index.may_be_garbled = self._zip_names.may_be_garbled
        self.passed_over, self.may_be_garbled = self._index.passed_over, self._index.may_be_garbled

    def names(self) -> Iterator[str]:
        """Give the names in the archive's own order. The empty name comes last, and stands for any damage."""
        yield from self._index.names
        if self._index.fault:
            yield ""

    def version_of(self, name: str) -> tuple[int, int] | None:
        """Return a zip member's size and checksum. A tar has no checksum."""
        member = self._index.find(name) if self._is_zip else None
        return member and (member.size, member.checksum)

    def read(self, name: str, max_bytes: int) -> bytes | ImageError:
        if not (member := self._index.find(name)):
            remedy = "check its name" + ", or give the zip's code page with --zip-encoding" * self.may_be_garbled
            absent = ImageError("unreadable", f"{self.path} holds no such picture; {remedy}")
            return absent if name else self._index.fault or absent
        if member.method != IN_TAR and member.method not in zip_format.EXPANDERS:
            cause = f"it is compressed by zip's method {member.method}, which is not read; unpack the archive"
            return ImageError("unreadable", _UNREADABLE.get(member.method, cause))
        if member.method == IN_TAR and member.size > max_bytes:
            return too_many_bytes(max_bytes)
        try:
            content = self._start_of(member, max_bytes + 1)
            if len(content) > max_bytes:
                return too_many_bytes(max_bytes)
            if len(content) != member.size if member.method == IN_TAR else zlib.crc32(content) != member.checksum:
                raise ValueError("it is not what was packed")
        except tar.READ_ERRORS as error:
            return ImageError("corrupt_image", f"it is damaged in the archive ({error}); get a whole copy of that")
        return content

    def _start_of(self, member: Member, most: int) -> bytes:
        if member.method != IN_TAR:
            return zip_format.expand(self._file, member, most)
        self._file.seek(member.offset)
        return self._file.read(min(member.size, most))

    def _find_pictures(self) -> Iterator[tuple[str, Member]]:
        name, passed_over = "", self._index.passed_over
        passed_over.clear()
        try:
            found = zip_format.list_zip(self._file, self._zip_names) if self._is_zip else tar.list_tar(self._file)
            for given, member, start in found:
                name = _tidy(given)
                if member.method == LINK:
                    passed_over["links in archives"] += 1
                elif has_picture_suffix(name) or has_video_suffix(name) or format_of(start or self._sniff(member)):
                    yield name, member
                else:
                    passed_over["archives in archives" if has_archive_suffix(name) else NOT_PICTURES] += 1
        except (DamagedError, *tar.READ_ERRORS) as error:
            cause = "it ends too early" if isinstance(error, EOFError) else error
            last = f"The last member found is {name!r}" if name else "It must be zip, or tar with gzip, bzip2 or xz"
            message = f"the archive is cut short or damaged ({cause}); get a whole copy of it. {last}"
            self._index.fault = ImageError("corrupt_image", message)

    def _sniff(self, member: Member) -> bytes:
        with contextlib.suppress(*tar.READ_ERRORS):
            if member.method in zip_format.EXPANDERS:
                return self._start_of(member, SNIFF_BYTES)
        return b""


def _tidy(name: str) -> str:
    """Return the name without whatever would lead out of the archive."""
    return "/".join([part for part in name.replace("\0", "").split("/") if part not in ("", ".", "..")]) or "unnamed"
