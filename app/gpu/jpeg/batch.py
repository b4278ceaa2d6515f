"""Takes a batch of files through the kernels, and gives each file a part of the scratch memory to itself."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...preprocess import Pixels
from ..device import pinned_array
from ..launching import Queue
from ..staging import ALIGNMENT, Staging, aligned
from . import kernels as sizes
from .kernels import (
    IMAGE,
    IMAGE_SHAPE,
    LAYOUT_BYTES,
    MAX_IMAGES,
    SEGMENT_BYTES,
    STREAM_BYTES,
    TASK,
    Kernels,
    ProgressiveKernels,
)
from .window import DecodeWindow

_RECORDS_BYTES = aligned(MAX_IMAGES * IMAGE.size) + aligned(MAX_IMAGES * TASK.size)
# A damaged progressive file may be read for one whole block past its end.
_SLACK_BYTES = 272
_PIXELS_FIELD = 7
# The kernels count a file's bits, and an image's scratch bytes, in 31 bits.
_MAX_FILE_BYTES, _MAX_SCRATCH_BYTES = 1 << 27, 1 << 30


class JpegBatch:
    """Its one thread calls `add` and `decode`, waits for the queue, reads `doubts`, and calls `clear`."""

    def __init__(self, cupy: Any, kernels: Kernels, queue: Queue, file_bytes: int, scratch: range) -> None:
        self._kernels, self._queue = kernels, queue
        self._staging = Staging(cupy, aligned(min(file_bytes, _MAX_FILE_BYTES)) + _RECORDS_BYTES, kernels.gather)
        self._own_scratch = scratch
        self._files_end: int = self._staging.device.ptr + self._staging.size - _RECORDS_BYTES
        self._doubted = pinned_array(cupy, (MAX_IMAGES,), np.uint8)
        self._doubted_address: int = self._doubted.ctypes.data
        self._images_address = 0
        self.clear()

    def clear(self, borrowed: range | None = None) -> None:
        """Begin an empty batch, which works at the `borrowed` addresses or else in its own scratch memory."""
        scratch = (borrowed or self._own_scratch)[:_MAX_SCRATCH_BYTES]
        self._scratch_end = scratch.stop
        self._files: list[bytes | memoryview] = []
        self._images: list[bytes] = []
        self._tasks: list[bytes] = []
        self._next: tuple[int, ...] = (self._staging.device.ptr, scratch.start, 0, 0, 0)

    def add(self, files: Iterable[tuple[bytes | memoryview, DecodeWindow]]) -> int:
        """Add files in order, for as long as there is room, and return how many that was."""
        file, layout, first_segment, first_tile, first_patch = self._next
        before = len(self._files)
        verdicts = range(self._doubted_address + before, self._doubted_address + MAX_IMAGES)
        pack_image, pack_task = IMAGE.pack, TASK.pack
        for verdict, (data, window) in zip(verdicts, files, strict=False):
            shape, marks_bytes, blocks_bytes, planes_bytes, pixels_bytes, tiles, patches, offset, task_shape = window
            size = len(data)
            segment_count = -(-size // STREAM_BYTES)
            segments = layout + LAYOUT_BYTES
            stream = segments + segment_count * SEGMENT_BYTES
            marks = stream + (segment_count * STREAM_BYTES + _SLACK_BYTES)
            blocks = marks + marks_bytes
            planes = blocks + blocks_bytes
            pixels = planes + planes_bytes
            next_file, next_layout = file + (size + -size % ALIGNMENT), pixels + pixels_bytes
            if next_file > self._files_end or next_layout > self._scratch_end:
                break
            self._images.append(
                pack_image(
                    file, layout, segments, stream, marks, blocks, planes, pixels, verdict,
                    size, first_segment, first_tile, first_patch, shape,
                )
            )  # fmt: skip
            if task_shape:
                self._tasks.append(pack_task(pixels + offset, task_shape))
            self._files.append(data)
            file, layout = next_file, next_layout
            first_segment += segment_count
            first_tile += tiles
            first_patch += patches
        self._next = (file, layout, first_segment, first_tile, first_patch)
        return len(self._files) - before

    def decode(self, progressive: ProgressiveKernels | None = None) -> int:
        """Queue the upload and every stage, for files of one kind. Return the address of the tasks that resize them."""
        count, (segments, tiles, patches), kernels = len(self._files), self._next[2:], self._kernels
        self._doubted[:count] = 0
        records = [b"".join(self._images), b"".join(self._tasks)]
        self._images_address, tasks_address = self._staging.upload(self._files + records, self._queue)[count:]
        if progressive:
            self._launch(progressive.read_scans, (count, 1), 512)
            self._launch(progressive.walk_scans, (count, 1), 32 * sizes.MAX_SCANS)
            self._launch(progressive.transform_bands, (tiles, 3), sizes.TILE_BLOCKS)
        else:
            self._launch(kernels.read_headers, (count, 1), 512)
            self._launch(kernels.count_bytes, (segments, sizes.CHUNKS), sizes.CHUNK_THREADS)
            self._launch(kernels.unstuff, (segments, sizes.CHUNKS), sizes.CHUNK_THREADS)
            self._launch(kernels.guess_states, (segments, 1), sizes.LEAD_IN + sizes.STRETCHES)
            self._launch(kernels.repair_segments, (segments, 1), sizes.LEAD_IN + sizes.STRETCHES)
            self._launch(kernels.find_blocks, (segments, 1), sizes.STRETCHES)
            self._launch(kernels.sum_dc, (count, 3), 64)
            self._launch(kernels.transform_blocks, (tiles, 3), sizes.TILE_BLOCKS)
        self._launch(kernels.convert_colours, (patches, 1), 256)
        return tasks_address

    def doubts(self) -> bytes:
        """Return a byte for each file, which is 0 if the CPU would give the same pixels."""
        return self._doubted[: len(self._files)].tobytes()

    def fetch_pixels(self, number: int) -> Pixels:
        """Copy the pixels of one file's window to the host, as they are before resizing."""
        record = IMAGE.unpack(self._images[number])
        *_, columns, rows = IMAGE_SHAPE.unpack(record[-1])
        pixels = np.empty((rows, columns, 3), np.uint8)
        self._queue.copy(pixels.ctypes.data, record[_PIXELS_FIELD], pixels.nbytes)
        self._queue.wait()
        return pixels

    def _launch(self, kernel: Any, grid: tuple[int, int], threads: int) -> None:
        self._queue.launch(kernel, grid, threads, self._images_address, len(self._files))
