"""This process decodes batches of files for `process_decoder.py`, into shared memory that the GPU fetches from."""

import functools
import mmap
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import cv2
import numpy as np
from PIL import AvifImagePlugin

from ..config.settings import Limits
from ..core.recipe import Recipe
from ..errors import ImageError
from ..images.decoders.cpu_decoder import as_image_error, reduction_for
from ..images.formats import png_rows
from ..images.formats.decode import decode, decoding_bytes, pixel_bytes, read_header
from ..images.formats.header import Header
from ..preprocess import Pixels, fit
from .pixel_uploads import Staged
from .resizing import plan_task
from .staging import aligned

FileOutcome = Staged | Pixels | ImageError | int
"""Pixels are a picture that the GPU could not have made. A number is the memory that the file must be allowed."""

# The threads that feed the GPU and read requests go first when every core is busy.
_NICENESS = 5
# A process that hangs in a codec ends itself after this long, even if its engine has been killed meanwhile.
_LONGEST_BATCH_SECONDS = 600
# For a smaller AVIF, starting the codec's threads takes longer than they save.
_THREADED_PIXELS, _CODEC_THREADS = 2_000_000, 4


class FileDecoder:
    def __init__(self, buffer: Pixels, recipe: Recipe, limits: Limits, may_reduce: bool) -> None:
        self._buffer, self._recipe, self._limits, self._may_reduce = buffer, recipe, limits, may_reduce
        self._task = functools.lru_cache(maxsize=8192)(functools.partial(plan_task, recipe))

    def decode(self, files: list[bytes], allowance: int) -> list[FileOutcome]:
        """Decode the first files, until the buffer is full. None of them takes more memory than `allowance`."""
        outcomes: list[FileOutcome] = []
        used = 0
        for data in files:
            try:
                outcome = self._decode_file(data, allowance, used)
            except Exception as error:
                outcome = as_image_error(error)
            if outcome is None:
                break
            if isinstance(outcome, Staged):
                used = aligned(outcome.end)
            outcomes.append(outcome)
        return outcomes

    def _decode_file(self, data: bytes, allowance: int, start: int) -> FileOutcome | None:
        """Return None if the pixels must wait for an empty buffer."""
        header = read_header(data, self._limits)
        reduction = reduction_for(header, self._recipe) if self._may_reduce else 1
        if (needed := decoding_bytes(header, reduction)) > allowance:
            return needed
        channels = png_rows.plain_channels(data) if header.format == "PNG" else None
        size = png_rows.rows_bytes(header, channels) if channels else pixel_bytes(header, reduction)
        if size > len(self._buffer):
            return fit(self._pixels(data, header, reduction, None), self._recipe, header.upright_size)
        if start + size > len(self._buffer):
            return None
        if channels and (staged := self._stage_rows(data, header, channels, start)):
            return staged
        room = self._buffer[start : start + pixel_bytes(header, reduction)]
        pixels = self._pixels(data, header, reduction, room)
        height, width, _ = pixels.shape
        if not (task := self._task(width, height, 3 * width, 1, header.upright_size)):
            # Without a copy, a picture that needs no resizing would be a view of the buffer.
            return fit(pixels, self._recipe, header.upright_size).copy()
        if not np.may_share_memory(room, pixels):
            room.reshape(pixels.shape)[:] = pixels
        return Staged(start, start + pixels.nbytes, task)

    def _pixels(self, data: bytes, header: Header, reduction: int, room: Pixels | None) -> Pixels:
        AvifImagePlugin.DEFAULT_MAX_THREADS = _CODEC_THREADS if header.width * header.height > _THREADED_PIXELS else 1
        return decode(data, header, reduction, room, self._recipe.bit_depth)

    def _stage_rows(self, data: bytes, header: Header, channels: int, start: int) -> Staged | None:
        """Only inflate a PNG. Undoing its filters would take as long again, and is left to the GPU."""
        width, height = header.width, header.height
        task = self._task(width, height, 1 + channels * width, header.orientation, header.upright_size, channels)
        if not (task and (rows := png_rows.inflate_rows(data, header, channels))):
            return None
        self._buffer.data[start : start + len(rows)] = rows
        # The first pixel follows the first row's filter.
        return Staged(start, start + len(rows), (task[0] + 1, *task[1:]), (width, height, channels))


def _decode_in_time(decoder: FileDecoder, inbox_file: int, sizes: list[int], allowance: int) -> list[FileOutcome]:
    with open(inbox_file, "rb", closefd=False) as inbox:
        inbox.seek(0)
        files = [inbox.read(size) for size in sizes]
    signal.alarm(_LONGEST_BATCH_SECONDS)
    outcomes = decoder.decode(files, allowance)
    signal.alarm(0)
    return outcomes


def serve(connection: int, memory_file: int, inbox_file: int) -> None:
    os.nice(_NICENESS)
    cv2.setNumThreads(0)
    parent = Connection(connection)
    with suppress(EOFError, ConnectionError):
        decoder = FileDecoder(np.frombuffer(mmap.mmap(memory_file, 0), np.uint8), *parent.recv())
        parent.send("ready")
        while True:
            parent.send(_decode_in_time(decoder, inbox_file, *parent.recv()))


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
