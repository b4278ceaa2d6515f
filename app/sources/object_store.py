"""Lists and downloads photos at addresses such as `s3://bucket/photos` and `gs://bucket/a.jpg`."""

import functools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ..errors import ConfigError, ImageError, require_extra
from ..images.formats.sniff import SNIFF_BYTES, format_of
from .buckets.bucket import Bucket, Version
from .files import Source
from .names import NOT_PICTURES, Filter, has_picture_suffix
from .video.video_kinds import VIDEOS, has_video_suffix

Image = TypeVar("Image")
NoteVersion = Callable[[str, int, int], None]
"""This callback is given a path, its size, and a number that changes with its content."""

SCHEMES = ("s3://", "gs://")
_EXTRA_AND_MODULE = {"s3": ("s3", "botocore"), "gs": ("parquet", "pyarrow")}
_DOWNLOADS = 16
_opening = threading.Lock()


def walk_store(
    url: str, passed_over: Counter[str], keys: Filter, note: NoteVersion | None = None, *, videos: bool = False
) -> Iterator[str]:
    """Give the pictures under `url`, chosen and ordered as in a local folder."""
    require_extra(*_EXTRA_AND_MODULE[url.partition(":")[0]], f"reading {url}")
    if has_picture_suffix(url):
        yield url  # Asking about each line of a long list would take longer than the job.
        return
    try:
        bucket, key = _locate(url)
        prefix = key if key.endswith("/") or not key else f"{key}/"
        # A key can name an object and begin the names of others too. An empty one only stands for a folder.
        is_object = prefix != key and (version_of(url) or (0, 0))[0] > 0
        listed = _list(bucket, prefix, may_be_refused=is_object)
    except ImageError as error:
        raise ConfigError(f"cannot list {url}: {error.message}") from None
    if (is_object and (not listed or _is_picture(bucket, key))) or (prefix != key and not listed):
        yield url
    folder = url if url.endswith("/") else f"{url}/"
    for name in sorted(listed, key=lambda name: name.replace("/", "\0")):
        if not name or name.endswith("/"):
            continue
        plain = "/".join(part for part in name.split("/") if part not in ("", ".", ".."))
        if reason := keys.passes_over_key(folder.rstrip("/"), plain):
            passed_over[reason] += 1
        elif has_video_suffix(name) and not videos:
            passed_over[VIDEOS] += 1
        elif (
            has_picture_suffix(name)
            or has_video_suffix(name)
            or (listed[name][0] and _is_picture(bucket, prefix + name))
        ):
            if note:
                note(folder + name, *listed[name])
            yield folder + name
        else:
            passed_over[NOT_PICTURES] += 1


def download_ahead(images: Iterable[Image], max_bytes: int) -> Iterator[Image | Source]:
    """Give `images` in order, with a `Source` for each address in a store. Several downloads run at once."""
    pending: deque[Image | Future[Source]] = deque()

    def oldest() -> Image | Source:
        return image.result() if isinstance(image := pending.popleft(), Future) else image

    with ThreadPoolExecutor(_DOWNLOADS, "download") as pool:
        for image in images:
            if isinstance(image, str) and image.startswith(SCHEMES):
                pending.append(pool.submit(lambda url: Source(url, download(url, max_bytes)), image))
            elif pending:
                pending.append(image)
            else:
                yield image
            while pending and (not isinstance(pending[0], Future) or len(pending) > _DOWNLOADS):
                yield oldest()
        while pending:
            yield oldest()


def download(url: str, max_bytes: int) -> bytes | ImageError:
    try:
        bucket, key = _locate(url)
        return bucket.read(key, max_bytes)
    except ImageError as error:
        return error.with_traceback(None)


def version_of(url: str) -> Version | None:
    """Return an object's version, as `walk_store` notes it, or None if it is missing or forbidden."""
    try:
        bucket, key = _locate(url)
        return bucket.version(key)
    except ImageError as error:
        if error.code == "unavailable":
            raise
        return None


def _list(bucket: Bucket, prefix: str, *, may_be_refused: bool) -> dict[str, Version]:
    try:
        return {key[len(prefix) :]: version for key, version in bucket.list(prefix)}
    except ImageError as error:
        if error.code == "unavailable" or not may_be_refused:
            raise
        return {}


def _is_picture(bucket: Bucket, key: str) -> bool:
    try:
        return bool(format_of(bucket.start_of(key, SNIFF_BYTES)))
    except ImageError:
        return True  # It may be one, so it gets its error.


def _locate(url: str) -> tuple[Bucket, str]:
    """Split an address by hand, since a key is literal, and may hold spaces, `%`, `?` and `#`."""
    scheme, _, path = url.partition("://")
    name, _, key = path.partition("/")
    if not name:
        raise ImageError("unreadable", "it names no bucket; write it like s3://bucket/photos")
    with _opening:
        return _bucket(scheme, name), key


@functools.cache
def _bucket(scheme: str, name: str) -> Bucket:
    if scheme == "s3":
        from .buckets.s3 import S3Bucket

        return S3Bucket(name)
    from .buckets.gcs import GcsBucket

    return GcsBucket(name)
