"""Keeps what is known of each photo in one SQLite file in the cache, for `learn` and `search`.

A photo is known by the hash of its file. Every write is one short transaction, so other runs wait only a moment, and a
kill or a full disk loses only the photos that were not saved yet.
"""

import contextlib
import functools
import logging
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...config.settings import MIB, Settings
from ...core.cache import cache_key
from ...core.recipe import Recipe
from ...core.safe_writing import remove_quietly
from ...core.spec import ModelSpec
from ...errors import ConfigError
from .provenance import Provenance

logger = logging.getLogger(__name__)

T = TypeVar("T")

THUMBNAIL_SIDE = 16
# Raise this when a table, or anything that is kept in one, changes.
_VERSION = 1
_KEYS_A_QUERY = 900
_SAVE_SECONDS = 2
_SAVE_BYTES = 32 * MIB
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Look(msgspec.Struct, array_like=True, gc=False):
    """A look holds all that is needed to tell whether a photo is a copy, and how good a copy."""

    thumbnail: bytes
    provenance: Provenance
    format: str
    pixel_count: int
    file_bytes: int
    has_more_frames: bool = False


def thumbnails_of(looks: Collection[Look]) -> NDArray[np.uint8]:
    joined = b"".join([look.thumbnail for look in looks])
    return np.frombuffer(joined, np.uint8).reshape(len(looks), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)


class PhotoStore:
    """Each way of preparing photos has a table of looks, and each model a table of vectors."""

    def __init__(
        self, database: sqlite3.Connection, settings: Settings, recipe: Recipe, spec: ModelSpec | None
    ) -> None:
        model = settings.models[0]
        view = cache_key(recipe.model_dump(exclude={"scale", "mean", "std", "layout"}), model.reduced_decode)
        self._database, self._looks = database, f"looks_{view}"
        self._vectors = f"vectors_{cache_key(view, _way_of_running(spec, settings))}" if spec else None
        self._tables = [self._looks, *filter(None, [self._vectors])]
        self._unsaved: dict[str, list[tuple[Any, ...]]] = {}
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()
        # A page of the usual 4 KiB would hold only one of SigLIP's vectors.
        database.execute("PRAGMA page_size = 16384")
        database.execute("PRAGMA cache_size = -32768")
        database.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, stamp, digest) WITHOUT ROWID")
        for table in (*self._tables, "verdicts"):
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} (digest UNIQUE, value)")

    def seen_files(self, paths: Collection[bytes]) -> dict[tuple[bytes, int | None], bytes]:
        """Return the photo that was last read at each absolute path, by that path and the stamp that it then had."""
        # Reading all that lie between them is quicker than looking each one up.
        query, ends = "SELECT * FROM files WHERE path BETWEEN ? AND ?", (min(paths, default=0), max(paths, default=0))
        return {(path, stamp): digest for path, stamp, digest in self._database.execute(query, ends)}

    def holding(self, digests: Iterable[bytes]) -> set[bytes]:
        """Return those of the photos that need no more work. A vector is never saved without its look."""
        return {digest for (digest,) in self._select(f"SELECT digest FROM {self._tables[-1]} WHERE digest", digests)}

    def looks(self, digests: Iterable[bytes]) -> dict[bytes, Look]:
        decode = msgspec.msgpack.Decoder(Look).decode
        return {digest: decode(value) for digest, value in self._values(self._looks, digests)}

    def vectors(self, digests: Iterable[bytes]) -> Iterator[tuple[bytes, NDArray[np.float32]]]:
        """Yield the photos' vectors in any order, holding only a few at a time."""
        return ((digest, np.frombuffer(value, "<f4")) for digest, value in self._values(self._tables[-1], digests))

    def verdict(self, question: str, digests: Iterable[bytes], kind: type[T], judge: Callable[[], T]) -> T:
        """Return the kept answer to a question about some photos, or else judge them now and keep that."""
        key = question.encode() + b"".join(sorted(digests))
        if value := self._verdicts.get(key):
            return msgspec.msgpack.decode(value, type=kind)
        self._add("verdicts", (key, msgspec.msgpack.encode(verdict := judge())), len(key))
        self._save_if_due()
        return verdict

    def add_file(self, path: bytes, stamp: int, digest: bytes) -> None:
        self._add("files", (path, stamp, digest), len(path))
        self._save_if_due()

    def add_photo(self, digest: bytes, look: Look, vector: NDArray[Any] | None) -> None:
        self._add(self._looks, (digest, encoded := msgspec.msgpack.encode(look)), len(encoded))
        if self._vectors:
            self._add(self._vectors, (digest, encoded := np.asarray(vector, "<f4").tobytes()), len(encoded))
        self._save_if_due()

    def save(self) -> None:
        unsaved, self._unsaved, self._unsaved_bytes = self._unsaved, {}, 0
        with self._database:
            for table, rows in unsaved.items():
                # A photo's row never moves, since another run may be about to read it by its number.
                verb, marks = ("REPLACE", "?, ?, ?") if table == "files" else ("IGNORE", "?, ?")
                self._database.executemany(f"INSERT OR {verb} INTO {table} VALUES ({marks})", rows)
        self._saved_at = time.monotonic()

    @functools.cached_property
    def _verdicts(self) -> dict[bytes, bytes]:
        return dict(self._database.execute("SELECT * FROM verdicts"))

    def _add(self, table: str, row: tuple[Any, ...], size: int) -> None:
        self._unsaved.setdefault(table, []).append(row)
        self._unsaved_bytes += size

    def _save_if_due(self) -> None:
        if self._unsaved_bytes >= _SAVE_BYTES or time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()

    def _values(self, table: str, digests: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
        # Going by the rows' numbers reads the file once, from its start to its end.
        numbers = [number for (number,) in self._select(f"SELECT rowid FROM {table} WHERE digest", digests)]
        return self._select(f"SELECT digest, value FROM {table} WHERE rowid", numbers)

    def _select(self, query: str, keys: Iterable[Any]) -> Iterator[Any]:
        """Yield the rows for `keys`. No lock is held between queries, so a slow reader never blocks a writer."""
        ordered = sorted(set(keys))
        for start in range(0, len(ordered), _KEYS_A_QUERY):
            some = ordered[start : start + _KEYS_A_QUERY]
            yield from self._database.execute(f"{query} IN ({','.join('?' * len(some))})", some).fetchall()


def _way_of_running(spec: ModelSpec, settings: Settings) -> dict[str, Any]:
    # The precision that was asked for is known without starting the model, and the one in use agrees with it.
    asked = settings.models[0].model_dump(include={"inputs", "precision"})
    return spec.model_dump(include={"content_hash", "recipe", "output", "headless"}) | asked


def with_store(settings: Settings, seen_by: ModelSpec | Recipe, work: Callable[[PhotoStore], T]) -> T:
    """Do `work` on the store, and once more on an empty one if it proves damaged. A recipe alone keeps no vectors."""
    path = Path(settings.cache_dir, "embeddings", f"photos-{_VERSION}.sqlite")
    recipe, spec = (seen_by, None) if isinstance(seen_by, Recipe) else (seen_by.recipe, seen_by)

    def attempt() -> T:
        with contextlib.suppress(OSError):  # Opening the store then fails, and says so.
            path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
            return work(PhotoStore(database, settings, recipe, spec))

    try:
        try:
            return attempt()
        except (sqlite3.Error, msgspec.DecodeError) as error:
            if isinstance(error, sqlite3.Error) and error.sqlite_errorcode & 0xFF not in _DAMAGED:
                raise
        logger.warning("%s is damaged, so it is made again", path)
        remove_quietly(str(path))
        return attempt()
    except sqlite3.Error as error:
        raise ConfigError(
            f"cannot keep embeddings in {path}: {error}; set CLASSIFY_CACHE_DIR to a writable folder with room"
        ) from None
