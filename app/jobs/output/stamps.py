"""Notes each photo's state before it is read, so that `--resume` can tell which have changed since."""

import contextlib
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...config.settings_loader import check_version
from ...core.host import child_environment
from ...sources.listing import Listing, chunked
from ...sources.object_store import SCHEMES, version_of
from . import stamping
from .stamping import ABSENT, STAMP, UNSTAMPED, content_hash, source_hash, stamp_files
from .writer import write_all

Stamps = NDArray[np.void]
FIELDS = np.dtype([("source", "<u8"), ("changed", "<i8"), ("content", "<u4"), ("place", "<u4")])

_MARK, _VERSION = b"stamps\n", 1
_CHUNK = 4096
_REQUESTS = 16


def have_changed(then: Stamps, now: Stamps, since: int) -> NDArray[np.bool_]:
    """Return which photos have changed. A deleted one has not, and an unstamped one has if it is newer than `since`."""
    rewritten = (then["place"] == now["place"]) & (now["place"] != 0) & (then["changed"] != now["changed"])
    differs = np.where(then["content"] == UNSTAMPED, now["changed"] > since, then["content"] != now["content"])
    changed: NDArray[np.bool_] = (differs | rewritten) & (now["content"] != ABSENT)
    return changed


class _Lookup:
    """A lookup finds the last stamp of each source."""

    def __init__(self, stamps: Stamps) -> None:
        self._stamps, self._order = stamps, np.argsort(stamps["source"], kind="stable")
        self._sources = stamps["source"][self._order]

    def find(self, sources: NDArray[np.uint64]) -> Stamps:
        found = np.zeros(len(sources), FIELDS)
        for start in range(0, len(sources) if len(self._sources) else 0, _CHUNK):  # Chunks keep the copies small.
            wanted = sources[start : start + _CHUNK]
            at = np.searchsorted(self._sources, wanted, "right") - 1
            known = self._sources[at] == wanted
            found[start : start + _CHUNK][known] = self._stamps[self._order[at[known]]]
        return found


class StampFile:
    """Stamps are only ever appended to this file, each before its row. The last one for a source counts."""

    def __init__(self, path: str) -> None:
        self._path, self._size = path, 0

    def read(self, sources: NDArray[np.uint64]) -> Stamps:
        """Return the stamp of each source, which is blank if the file has none."""
        stamps = np.zeros(0, FIELDS)
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            if (header := file.read(len(_MARK) + 1))[:-1] == _MARK:
                check_version(header[-1], _VERSION, self._path)
                content = file.read()
                stamps = np.frombuffer(content, FIELDS, len(content) // STAMP.size)
                self._size = len(header) + stamps.nbytes
        return _Lookup(stamps).find(sources)

    def open(self, *, keep: bool) -> BinaryIO:
        self._file = open(self._path, "ab", buffering=0)  # noqa: SIM115
        try:
            self._file.truncate(size := self._size if keep else 0)
            write_all(self._file, b"" if size else _MARK + bytes([_VERSION]))
        except OSError:
            self._file.close()
            raise
        return self._file

    def add(self, stamps: Stamps) -> None:
        write_all(self._file, stamps.tobytes())


class Stamper(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._noted = bytearray()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def note(self, path: str, size: int, mark: int) -> None:
        """Keep the version that a listing gave, which is a zip member's checksum or a stored object's time."""
        self._noted += _stamp_of_version(path, size, mark)

    def start(self, listing: Listing) -> Iterator[tuple[list[str], Stamps]]:
        """Return the paths with their stamps, a chunk at a time. A long listing is stamped ahead, from now on."""
        noted, chunks = _Lookup(np.frombuffer(self._noted, FIELDS)), chunked(listing, _CHUNK)
        if len(listing) <= _CHUNK:
            return ((chunk, _with_versions(chunk, stamp_files(chunk), noted)) for chunk in chunks)
        if self._process is None:
            self._start_process()
        ahead = chunked(listing, _CHUNK)
        pending = deque(self._pool.submit(lambda: self._ask(next(ahead))) for _ in range(0, len(listing), _CHUNK))
        return ((chunk, _with_versions(chunk, pending.popleft().result(), noted)) for chunk in chunks)

    def _start_process(self) -> None:
        # In a session of its own, it is out of reach of Ctrl-C. It ends when its input does.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", stamping.__name__],
            env=child_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._pool = ThreadPoolExecutor(1, "classify-stamp")
        self.callback(self._stop, self._process)

    def _stop(self, process: "subprocess.Popen[bytes]") -> None:
        self._closed = True
        process.kill()
        self._pool.shutdown(cancel_futures=True)
        with contextlib.suppress(OSError, ValueError):
            process.communicate()

    def _ask(self, paths: list[str]) -> bytes:
        assert self._process and self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            self._process.stdin.write(pickle.dumps(paths))
            self._process.stdin.flush()
            if len(stamps := self._process.stdout.read(size := len(paths) * STAMP.size)) == size:
                return stamps
        return b"" if self._closed else stamp_files(paths)  # The process has died.


def _stamp_of_version(path: str, size: int, mark: int) -> bytes:
    return STAMP.pack(source_hash(path), mark if path.startswith(SCHEMES) else 0, content_hash(size, mark), 0)


def _with_versions(paths: Sequence[str], packed: bytes, noted: _Lookup) -> Stamps:
    """Complete the stamps of zip members and of objects in stores."""
    stamps = np.frombuffer(packed, FIELDS).copy()
    versions = noted.find(stamps["source"])
    versions["changed"] = np.maximum(versions["changed"], stamps["changed"])
    known = versions["content"] != UNSTAMPED
    stamps[known] = versions[known]
    if unlisted := [at for at in np.flatnonzero(stamps["content"] == ABSENT).tolist() if paths[at].startswith(SCHEMES)]:
        with ThreadPoolExecutor(_REQUESTS) as pool:
            for at, version in zip(unlisted, pool.map(version_of, (paths[at] for at in unlisted)), strict=True):
                if version:
                    stamps[at] = STAMP.unpack(_stamp_of_version(paths[at], *version))
    return stamps
