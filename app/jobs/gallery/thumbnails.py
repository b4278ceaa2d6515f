"""Makes the gallery's thumbnails, which are kept from one run to the next."""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from ...core.cache import file_identity
from ...core.host import available_cpus
from ...core.recipe import Recipe
from ...core.user_text import path_of
from ...engine.items import Item
from ...errors import ImageError
from ...images.decoders.cpu_decoder import CpuDecoder
from ...images.formats.decode import read_header
from ...preprocess import Pixels
from ...sources.names import archive_of
from ...sources.objects import Loader
from ...sources.own_pictures import own_name
from ...sources.reader import AnyReader
from ...sources.stills import stills
from ..output.rows import Row

_SIDE = 256
_NAME = re.compile(r"thumbnail-[0-9a-f]{20}\.jpg")


def write_thumbnails(
    rows: Sequence[Row], fingerprints: Sequence[str], folder: Path, loader: Loader, report: Callable[[int], None]
) -> list[str | None]:
    """Return the name of each row's thumbnail in `folder`, or None if it has none. Old thumbnails are removed."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [*map(_name, rows, fingerprints)]
    present, threads = {path.name for path in folder.iterdir()}, available_cpus()
    missing: dict[str, dict[int, str]] = {}
    for row, name in zip(rows, names, strict=True):
        if name and name not in present:
            missing.setdefault(path_of(row.source), {})[row.frame or 0] = name
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(threads) as pool, contextlib.closing(AnyReader(loader.limits.max_bytes)) as reader:
        for done, (path, wanted) in enumerate(missing.items(), len(rows) - len(missing)):
            for number, content in stills(path, wanted, reader, loader):
                pending.append(pool.submit(_write, content, folder / wanted[number], loader))
                while len(pending) > 2 * threads:
                    pending.popleft().result()
            report(done)
        for future in pending:
            future.result()
    for name in filter(_NAME.fullmatch, present.difference(names)):
        (folder / name).unlink()
    present = {path.name for path in folder.iterdir()}
    return [name if name in present else None for name in names]


def _name(row: Row, fingerprint: str) -> str | None:
    """Return a name that no search takes for a photo's, and that changes when the photo does."""
    path = path_of(row.source)
    identity = (path, row.frame or 0, fingerprint, file_identity(Path(archive_of(path) or path)))
    return None if row.error or path == "-" else own_name("thumbnail", ascii(identity).encode(), "jpg")


def _write(image: bytes | Pixels, target: Path, loader: Loader) -> None:
    with contextlib.suppress(ImageError):
        size = read_header(image, loader.limits).upright_size if isinstance(image, bytes) else image.shape[1::-1]
        width, height = (max(1, round(side * min(1, _SIDE / max(size)))) for side in size)
        recipe = Recipe(size=(height, width), filter="cv2_area", scale=1, bit_depth=loader.bit_depth)
        picture = CpuDecoder(recipe, loader.limits, may_reduce=True, threads=available_cpus()).decode_one(
            Item(image, {})
        )
        if isinstance(picture, np.ndarray):
            jpeg = cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
            (draft := target.with_suffix(".draft")).write_bytes(jpeg.tobytes())
            draft.replace(target)
