"""A process that reads files into shared memory for `prefetch.py`. It imports little, so as to start quickly."""

import mmap
import os
import stat
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from msgspec import msgpack

from ..formats.header import Header
from ..formats.jpeg import plain_header
from .files import read_file

Reply = list[tuple[int, Header | None] | None]
"""For each path its size and header, the files lying end to end. None leaves it, and any error, to the parent."""


def serve(connection: int, memory_file: int, max_bytes: int, max_pixels: int) -> None:
    parent, memory, own_memory = Connection(connection), mmap.mmap(memory_file, 0), os.fstat(memory_file)

    def read(path: str) -> tuple[int, Header | None] | None:
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return None
        # A pipe can be read only once, and /dev/fd/3 is not here what it is in the parent.
        if not stat.S_ISREG(found.st_mode) or os.path.samestat(found, own_memory):
            return None
        data = read_file(path, min(max_bytes, len(memory) - memory.tell()))
        return (memory.write(data), plain_header(data, max_pixels)) if isinstance(data, bytes) else None

    with suppress(EOFError, ConnectionError):
        while True:
            paths = parent.recv()
            memory.seek(0)
            parent.send_bytes(msgpack.encode([read(path) if path else None for path in paths]))


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
