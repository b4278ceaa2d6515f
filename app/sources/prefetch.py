"""Files read ahead by other processes, so that a GPU waits neither for the disk nor for the GIL.

Reading a file here takes four system calls, and after each the thread has to win the GIL back.
"""

import itertools
import logging
import mmap
import os
import queue
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing.connection import Pipe
from typing import TypeVar

import numpy as np
from msgspec import msgpack

from ..config.settings import MIB, Limits
from ..system.host import child_environment, create_shared_memory
from . import prefetch_process
from .files import Source

logger = logging.getLogger(__name__)

Image = TypeVar("Image")

_READERS = 4
_CHUNK_FILES = 64
_CHUNK_BYTES = 6 * MIB
# Room for a chunk of larger files than were expected. Only what is used takes memory.
_SHARED_BYTES = 32 * MIB
_decode_reply = msgpack.Decoder(prefetch_process.Reply).decode


def read_ahead(images: Iterable[Image], limits: Limits) -> Generator[Image | Source, None, None]:
    """`images` in order, with a `Source` for each path of a regular file that could be read. Linux only."""
    remaining = iter(images)
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(_READERS, "classify-read"))
        idle: queue.SimpleQueue[_Reader] = queue.SimpleQueue()
        try:
            for _ in range(_READERS):
                idle.put(stack.enter_context(closing(_Reader(limits))))
        except OSError as error:
            logger.warning("files are read more slowly, since no process could be started for that: %s", error)
            yield from remaining
            return

        def read(chunk: list[Image]) -> tuple[list[Image | Source], int]:
            process = idle.get()
            try:
                return process.read(chunk)
            finally:
                idle.put(process)

        pending: deque[Future[tuple[list[Image | Source], int]]] = deque()
        count = 1
        while True:
            while len(pending) < 2 * _READERS and (chunk := list(itertools.islice(remaining, count))):
                pending.append(pool.submit(read, chunk))
            if not pending:
                return
            loaded, size = pending.popleft().result()
            count = min(_CHUNK_FILES, 2 * count, 1 + _CHUNK_BYTES * len(loaded) // max(size, 1))
            yield from loaded


class _Reader:
    def __init__(self, limits: Limits) -> None:
        self._connection, theirs = Pipe()
        with theirs, open(create_shared_memory(_SHARED_BYTES), "r+b", buffering=0) as file:
            self._memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            descriptors = (theirs.fileno(), file.fileno())
            arguments = map(str, (*descriptors, limits.max_bytes, limits.max_pixels))
            # In a session of its own, out of reach of Ctrl-C. It ends when its connection does.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", prefetch_process.__name__, *arguments],
                pass_fds=descriptors,
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._working = True

    def read(self, images: list[Image]) -> tuple[list[Image | Source], int]:
        """Also returns how many bytes they hold."""
        paths = list(map(_path_of, images))
        reply = self._ask(paths)
        size = sum(entry[0] for entry in reply if entry)
        # One copy, without the GIL, frees the shared memory for the next chunk.
        chunk = self._memory[:size].copy().data
        loaded: list[Image | Source] = []
        end = 0
        for image, path, entry in zip(images, paths, reply, strict=True):
            if entry is None:
                loaded.append(image)
                size += len(image.content) if isinstance(image, Source) and isinstance(image.content, bytes) else 0
                continue
            content, header = chunk[end : (end := end + entry[0])], entry[1]
            loaded.append(Source(path, content if header else bytes(content), header))
        return loaded, size

    def _ask(self, paths: list[str | None]) -> prefetch_process.Reply:
        if self._working:
            try:
                self._connection.send(paths)
                return _decode_reply(self._connection.recv_bytes())
            except (OSError, EOFError):
                if self._working:
                    logger.warning("a process that was reading files ahead has died, so they are read more slowly")
                self._working = False
        return [None] * len(paths)

    def close(self) -> None:
        self._working = False
        self._process.kill()
        self._process.wait()


def _path_of(image: object) -> str | None:
    return os.fspath(image) if isinstance(image, (str, os.PathLike)) else None
