"""Has other processes read files ahead, so that a GPU waits neither for the disk nor for the GIL.

Reading a file here takes four system calls, and after each the thread has to win the GIL back.
"""

import functools
import itertools
import logging
import os
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Pipe
from typing import Any, TypeVar

import numpy as np
from msgspec import msgpack

from ..config.settings import Limits
from ..core.host import SharedFiles, child_environment, create_shared_memory
from . import prefetch_process
from .files import Source
from .prefetch_process import BLOCK_BYTES, UNREAD, BlockContents

logger = logging.getLogger(__name__)

Image = TypeVar("Image")

_READERS = 4
_CHUNK_FILES = 96
# The rest of a block is for larger files than were expected.
_CHUNK_BYTES = BLOCK_BYTES * 3 // 4
_decode_reply = msgpack.Decoder(BlockContents).decode


def read_ahead(images: Iterable[Image], limits: Limits) -> Generator[Image | Source, None, None]:
    """Yield `images` in order, with a `Source` for each regular file that could be read. This needs Linux."""
    remaining = iter(images)
    with ExitStack() as stack:
        try:
            blocks = _Blocks()
            readers = [stack.enter_context(closing(_ReaderProcess(blocks.file, limits))) for _ in range(_READERS)]
        except OSError as error:
            logger.warning("files are read more slowly, since no process could be started for that: %s", error)
            yield from remaining
            return

        pending: deque[Callable[[], tuple[list[Image | Source], int]]] = deque()
        turns, count = itertools.cycle(readers), 1
        while True:
            while len(pending) < 2 * _READERS and (chunk := list(itertools.islice(remaining, count))):
                pending.append(next(turns).ask(chunk, blocks.lend()))
            if not pending:
                return
            loaded, mean_size = pending.popleft()()
            count = min(_CHUNK_FILES, 2 * count, max(1, _CHUNK_BYTES // max(mean_size, 1)))
            yield from loaded


class _Loan(np.ndarray[Any, np.dtype[np.uint8]]):
    """A loan holds a block of shared memory for as long as any file in it is in use."""

    shared_files: SharedFiles
    offset: int


class _Blocks:
    """The shared memory grows by a block whenever all of its blocks are on loan."""

    def __init__(self) -> None:
        self.file = create_shared_memory(0)
        weakref.finalize(self, os.close, self.file)
        self._size = 0
        self._free: list[tuple[SharedFiles, int]] = []

    def lend(self) -> _Loan:
        if not self._free:
            offset, self._size = self._size, self._size + BLOCK_BYTES
            os.ftruncate(self.file, self._size)
            self._free.append((SharedFiles(self.file, BLOCK_BYTES, offset=offset), offset))
        block = self._free.pop()
        loan = _Loan(BLOCK_BYTES, np.uint8, block[0])
        loan.shared_files, loan.offset = block
        weakref.finalize(loan, self._free.append, block)
        return loan


class _ReaderProcess:
    def __init__(self, memory_file: int, limits: Limits) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            descriptors = (theirs.fileno(), memory_file)
            arguments = map(str, (*descriptors, limits.max_bytes, limits.max_pixels))
            # In a session of its own, it is out of reach of Ctrl-C. It ends when its connection does.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", prefetch_process.__name__, *arguments],
                pass_fds=descriptors,
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._has_died = False

    def ask(self, images: list[Image], loan: _Loan) -> Callable[[], tuple[list[Image | Source], int]]:
        """Have the files read into the loan. Call the functions that this returns in the order of the requests."""
        paths = list(map(_path_of, images))
        with suppress(OSError):  # The missing reply shows that the process has died.
            self._connection.send((loan.offset, paths))
        return functools.partial(self._collect, images, paths, loan)

    def _collect(self, images: list[Image], paths: list[str | None], loan: _Loan) -> tuple[list[Image | Source], int]:
        """Return the images with their files, and the mean size of those files."""
        block, reply = loan.data, self._reply(len(paths))
        loaded: list[Image | Source] = [
            Source(path, block[start:end] if header else bytes(block[start:end]), header) if start != UNREAD else image
            for image, path, start, end, header in zip(images, paths, *reply, strict=True)
        ]
        return loaded, max(0, *reply.ends) // max(len(images) - reply.starts.count(UNREAD), 1)

    def _reply(self, count: int) -> BlockContents:
        try:
            return _decode_reply(self._connection.recv_bytes())
        except (OSError, EOFError):
            if not self._has_died:
                logger.warning("a process that was reading files ahead has died, so they are read more slowly")
            self._has_died = True
            return BlockContents([UNREAD] * count, [UNREAD] * count, [None] * count)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _path_of(image: object) -> str | None:
    """Return an image's path, if it is one. `-` is left to the caller, for whom it may mean standard input."""
    return os.fspath(image) if isinstance(image, (str, os.PathLike)) and image != "-" else None
