"""Brings the store up to date with some photos, reading only the files that are new or have changed."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ...classifier import Classifier
from ...config.settings import Limits
from ...engine.items import Answer
from ...errors import ImageError
from ...images.formats.decode import read_header
from ...images.formats.pillow import further_frames
from ...preprocess import Pixels
from ...sources.files import Source
from ...sources.names import archive_of
from ...sources.object_store import SCHEMES
from ...sources.reader import AnyReader
from .photo_store import THUMBNAIL_SIDE, Look, PhotoStore
from .provenance import read_provenance

_SECOND = 10**9
# A file that changes twice within one tick of its file system's clock keeps its times. FAT's tick is the longest.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND


class Sight(NamedTuple):
    picture: Pixels
    vector: NDArray[Any] | None = None


See = Callable[[Iterator[Source], int], Iterable[Sight | ImageError]]
"""This function is given photos and the most that there can be, and gives an outcome for each, in order."""


class Indexed(NamedTuple):
    digests: dict[str, bytes]
    """This gives the key in the store of each photo that could be read, in the order of the paths."""
    failed: dict[str, ImageError]
    fresh: int
    """This counts the different files that were not in the store."""


def hash_of(picture: Pixels) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(picture).data).digest()


def seen_by(classifier: Classifier, sources: Iterable[Source | str]) -> Iterator[Sight | ImageError]:
    for _, outcome in classifier.outcomes(sources, heads={"embedding": True}, keep_picture=True):
        if isinstance(outcome, Answer):
            yield Sight(outcome.picture, outcome.values["embedding"])
        elif outcome.code == "unavailable":
            raise outcome  # The photo is not at fault.
        else:
            yield outcome


def index(
    store: PhotoStore,
    paths: Iterable[str],
    see: See,
    limits: Limits,
    report_progress: Callable[[int], object],
    object_stamps: Mapping[str, int] | None = None,
) -> Indexed:
    """Add what the store lacks of `paths`. An object in a bucket is read every time, unless it has a stamp."""
    here = os.path.join(os.getcwd(), "")
    keys = {path: _key_of(path, here) for path in paths}
    stamps = {path: (object_stamps or {}).get(path) or _stamp_of(path) for path in keys}
    seen = store.seen_files(keys.values())
    found: dict[str, bytes | ImageError] = {
        path: digest for path, key in keys.items() if (digest := seen.get((key, stamps[path])))
    }
    held = store.holding(digest for digest in found.values() if isinstance(digest, bytes))
    unread = [path for path in keys if found.get(path) not in held]
    waiting: dict[bytes, Look] = {}
    faults: dict[bytes | ImageError, ImageError] = {}
    done, fresh = len(keys) - len(unread), 0

    def new_photos() -> Iterator[Source]:
        nonlocal done
        for path in unread:
            content = reader.read(path)
            if isinstance(content, ImageError):
                found[path] = content
            else:
                found[path] = digest = hashlib.sha256(content).digest()[:16]
                if stamp := stamps[path]:
                    store.add_file(keys[path], stamp, digest)
                if not (digest in held or digest in waiting or digest in faults or store.holding([digest])):
                    waiting[digest] = _look_of_file(content, limits)
                    yield Source(path, content)
                    continue
            report_progress(done := done + 1)

    with contextlib.closing(AnyReader(limits.max_bytes)) as reader:
        try:
            for outcome in see(new_photos(), len(unread)):
                look = waiting.pop(digest := next(iter(waiting)))
                if isinstance(outcome, ImageError):
                    faults[digest] = outcome.with_traceback(None)
                else:
                    store.add_photo(digest, _with_picture(look, outcome.picture), outcome.vector)
                    held.add(digest)
                    fresh += 1
                report_progress(done := done + 1)
        finally:
            store.save()  # Ctrl-C must not lose what is embedded already.
    outcomes = {path: faults.get(found[path], found[path]) for path in keys}
    return Indexed(
        {path: digest for path, digest in outcomes.items() if isinstance(digest, bytes)},
        {path: error for path, error in outcomes.items() if isinstance(error, ImageError)},
        fresh,
    )


def _key_of(path: str, here: str) -> bytes:
    return os.fsencode(path if os.path.isabs(path) or path.startswith(SCHEMES) else here + path.removeprefix("./"))


def _stamp_of(path: str) -> int | None:
    """Return a number that changes when the file does, or None if only reading it can tell."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return _stamp_of(archive) if (archive := archive_of(path)) else None
    # Photo editors can put the time of modification back, but not the time of change.
    changed = status.st_ctime_ns
    is_settled = abs(time.time_ns() - changed) > (_FINE_TICK if status.st_mtime_ns % _SECOND else _COARSE_TICK)
    return hash((status.st_size, status.st_mtime_ns, changed)) if is_settled and stat.S_ISREG(status.st_mode) else None


def _look_of_file(content: bytes, limits: Limits) -> Look:
    look = Look(b"", read_provenance(content), "", 0, len(content))
    with contextlib.suppress(Exception):  # The decoder meets the same fault, and words it.
        header = read_header(content, limits)
        look.format, look.pixel_count = header.format, header.width * header.height
        look.has_more_frames = next(further_frames(content, limits.max_pixels), None) is not None
    return look


def _with_picture(look: Look, picture: Pixels) -> Look:
    look.thumbnail = cv2.resize(picture, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA).tobytes()
    look.provenance = look.provenance._replace(pixels=hash_of(picture))
    return look
