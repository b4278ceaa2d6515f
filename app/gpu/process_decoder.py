"""Decodes all but baseline JPEGs in other processes, so that it grows with the cores and a crash fails one image."""

import logging
import mmap
import os
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import TYPE_CHECKING

import numpy as np

from ..config.settings import MIB, Limits
from ..core.failures import describe
from ..core.host import child_environment, create_shared_memory
from ..errors import ImageError
from ..images.decoders.cpu_decoder import shared_budget
from ..images.decoders.decoder import Decoded, Decoder, Image
from .device import sharing_the_gpu
from .pixel_uploads import Staged, Uploads
from .staging import pin

if TYPE_CHECKING:
    from .decoding_process import FileOutcome

logger = logging.getLogger(__name__)

_PROGRAM = f"{__package__}.decoding_process"
_BATCH_BYTES = 3 * MIB
_DEFAULT_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    # glibc keeps a small photo's memory for the next one, and gives a large one's back at once.
    "MALLOC_MMAP_THRESHOLD_": str(4 * MIB),
    "MALLOC_TRIM_THRESHOLD_": str(16 * MIB),
}


class _Worker:
    """A worker is a pinned buffer and the process that fills it. The buffer outlives a process that crashes."""

    def __init__(self, uploads: Uploads, limits: Limits, may_reduce: bool) -> None:
        self._settings = (uploads.fitting.recipe, limits, may_reduce)
        self._file = create_shared_memory(uploads.size)
        # Files go this way, since the connection would copy each five times and wake the process for every piece.
        self._inbox = create_shared_memory(_BATCH_BYTES)
        for descriptor in (self._file, self._inbox):
            weakref.finalize(self, os.close, descriptor)
        self._memory = mmap.mmap(self._file, uploads.size)
        self.address: int = np.frombuffer(self._memory, np.uint8).ctypes.data
        with sharing_the_gpu():
            uploads.fitting.use_device()
            pin(uploads.fitting.cupy, self._memory)  # Memory that cannot be pinned is only copied more slowly.
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            descriptors = (theirs.fileno(), self._file, self._inbox)
            # A group of its own is out of reach of Ctrl-C. The process ends when its connection does.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", _PROGRAM, *map(str, descriptors)],
                pass_fds=descriptors,
                env=_DEFAULT_VARIABLES | child_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,
            )
        self._connection.send(self._settings)
        self._connection.recv()

    def decode(self, files: list[bytes | memoryview], allowance: int) -> "list[FileOutcome] | None":
        """Return the outcomes of the first files, or None if the process has died."""
        sizes = list(map(len, files))
        try:
            # Each system call here takes the GIL from the thread that feeds the GPU, so there are as few as can be.
            if os.pwritev(self._inbox, files, 0) < sum(sizes):
                raise OSError("there is no memory for the files")
            self._connection.send((sizes, allowance))
            outcomes: list[FileOutcome] = self._connection.recv()
        except (EOFError, OSError):
            self.stop()
            return None
        finally:
            if sum(sizes) > _BATCH_BYTES:
                os.ftruncate(self._inbox, _BATCH_BYTES)
        return outcomes

    def stop(self) -> None:
        if self.process:
            self._connection.close()
            self.process.kill()
            self.process.wait()
            self.process = None


class _Workers:
    """The worker that was used last is lent first, so that light traffic starts only one process."""

    def __init__(self, uploads: Uploads, limits: Limits, may_reduce: bool) -> None:
        self._arguments = (uploads, limits, may_reduce)
        self.idle: list[_Worker] = []
        self.cannot_start = False

    def lend(self) -> _Worker:
        try:
            return self.idle.pop()
        except IndexError:
            return _Worker(*self._arguments)


def open_process_decoders(uploads: Uploads, limits: Limits, *, may_reduce: bool, count: int) -> list["ProcessDecoder"]:
    """Open `count` decoders. None of them starts a process until it is given a file."""
    workers = _Workers(uploads, limits, may_reduce)
    return [ProcessDecoder(workers, uploads, limits.host_decode_bytes, count) for _ in range(count)]


class ProcessDecoder(Decoder):
    """The memory budget is kept here, for the processes and the engine's own threads alike.

    Only the process reads a file's header. So each batch is allowed an equal share, and a file that needs more comes
    back with the amount, and is sent again once that is free.
    """

    name = "cpu"
    on_device = True
    max_images = 8
    max_bytes = _BATCH_BYTES

    def __init__(self, workers: _Workers, uploads: Uploads, budget_bytes: int, count: int) -> None:
        self._workers, self._uploads = workers, uploads
        self._budget, self._share = shared_budget(budget_bytes), budget_bytes // (2 * count)

    def decode(self, images: Sequence[Image]) -> Sequence[Decoded]:
        decoded: list[Decoded] = [None] * len(images)
        worker = self._workers.lend()
        try:
            self._decode_with(worker, [item.image for item in images], decoded)
        finally:
            self._workers.idle.append(worker)
        return decoded

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._workers.idle.pop().stop()

    def _decode_with(self, worker: _Worker, files: list[bytes | memoryview], decoded: list[Decoded]) -> None:
        batches = deque([(list(range(len(files))), self._share)])
        crashed_alone: set[int] = set()
        while batches and (worker.process or self._start(worker)):
            places, allowance = batches.popleft()
            self.busy_since = None  # Waiting for memory is not a hang.
            with self._budget.reserve(allowance):
                self.busy_since = time.monotonic()
                outcomes = worker.decode([files[place] for place in places], allowance)
            if outcomes is not None:
                batches += self._collect(worker, dict(zip(places, outcomes, strict=False)), decoded)
                if rest := places[len(outcomes) :]:
                    batches.appendleft((rest, allowance))
            elif len(places) > 1:
                batches += [([place], allowance) for place in places]
            elif places[0] not in crashed_alone:  # Something else may have ended the process while it was idle.
                crashed_alone.add(places[0])
                batches.appendleft((places, allowance))
            else:
                message = "its decoder crashed, hung or ran out of memory, twice; save it again, or as an ordinary JPEG"
                decoded[places[0]] = ImageError("inference_failed", message)

    def _collect(
        self, worker: _Worker, outcomes: "dict[int, FileOutcome]", decoded: list[Decoded]
    ) -> list[tuple[list[int], int]]:
        """Fill in the pictures and errors. Return a batch for each file that needs more memory."""
        staged, larger = {}, []
        for place, outcome in outcomes.items():
            if isinstance(outcome, Staged):
                staged[place] = outcome
            elif isinstance(outcome, int):
                larger.append(([place], outcome))
            else:
                decoded[place] = outcome
        if staged:
            for place, picture in zip(staged, self._uploads.resize(worker.address, list(staged.values())), strict=True):
                decoded[place] = picture
        return larger

    def _start(self, worker: _Worker) -> bool:
        """Return whether a process has started. If not, its files are left to the engine's own threads."""
        if self._workers.cannot_start:
            return False
        try:
            worker.start()
        except (EOFError, OSError) as error:
            worker.stop()
            if not self._workers.cannot_start:
                self._workers.cannot_start = True
                logger.warning(
                    "all but baseline JPEGs are decoded more slowly, since no process starts: %s", describe(error)
                )
        return worker.process is not None
