"""Takes a batch of files through the kernels."""

from array import array
from bisect import bisect
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from ...preprocess import Pixels
from ..device import pinned_array
from ..launching import Launch, Queue
from ..resizing import TASK_FIELDS
from ..staging import ALIGNMENT, Staging, aligned
from . import kernels as sizes
from .kernels import IMAGE, MAX_IMAGES, ORDER_BYTES, ORDER_START, STREAM_BYTES, Kernels, ProgressiveKernels
from .window import DecodeWindow

Files = Sequence[bytes | memoryview]

_PIXELS_FIELD, _DOUBTED_AT = 7, ORDER_START.size - MAX_IMAGES
# The kernels count a file's bits, and an image's scratch bytes, in 31 bits.
_MAX_FILE_BYTES, _MAX_SCRATCH_BYTES = 1 << 27, 1 << 30
_RECORD, _SCRATCH_BYTES, _TILES, _PATCHES = map(attrgetter, ("record", "scratch_bytes", "tiles", "patches"))


class JpegBatch:
    """Its one thread calls `decode`, waits for the queue, and reads `doubts`."""

    def __init__(self, cupy: Any, kernels: Kernels, queue: Queue, file_bytes: int, scratch: range) -> None:
        self._kernels, self._queue, self.scratch = kernels, queue, scratch
        room = aligned(min(file_bytes, _MAX_FILE_BYTES)) + MAX_IMAGES * ALIGNMENT
        self._staging = Staging(cupy, room, kernels.gather)
        order = pinned_array(cupy, (ORDER_BYTES,), np.uint8)
        self._order, self._order_address = order.data, order.ctypes.data
        self._records = cupy.cuda.Memory(MAX_IMAGES * (IMAGE.size + 8 * TASK_FIELDS))
        self._images: int = self._records.ptr
        self._tasks: int = self._images + MAX_IMAGES * IMAGE.size

    def room_for(self, files: Files, windows: Sequence[DecodeWindow], scratch: range) -> int:
        """Return how many of the first files can be decoded together at these addresses."""

        def overflows(count: int) -> bool:
            size = sum(map(len, files[:count]))
            needed = sum(map(_SCRATCH_BYTES, windows[:count])) + size // STREAM_BYTES * sizes.WHOLE_SEGMENT_BYTES
            return size + count * ALIGNMENT > self._staging.size or needed > min(len(scratch), _MAX_SCRATCH_BYTES)

        most = min(len(files), MAX_IMAGES)
        return bisect(range(1, most), False, key=overflows) if overflows(most) else most

    def decode(
        self, files: Files, windows: Sequence[DecodeWindow], scratch: range, progressive: ProgressiveKernels | None
    ) -> int:
        """Queue the upload and every stage, for files of one kind. Return the address of the tasks that resize them."""
        self._staging.upload(files, self._queue)
        lengths = array("i", map(len, files))
        start = ORDER_START.pack(self._staging.device.ptr, scratch.start)
        order = b"".join([start, lengths, bytes(4 * (MAX_IMAGES - len(files))), *map(_RECORD, windows)])
        self._order[: len(order)] = order
        segments = sum(lengths) // STREAM_BYTES + len(files)
        work = len(files), segments, sum(map(_TILES, windows)), sum(map(_PATCHES, windows))
        # Rounding up to powers of two lets a few CUDA graphs serve every batch.
        self._queue.launch_together(self._stages, progressive, *[1 << (each - 1).bit_length() for each in work])
        return self._tasks

    def doubts(self, count: int) -> bytes:
        """Return a byte for each file, which is 0 if the CPU would give the same pixels."""
        return bytes(self._order[_DOUBTED_AT : _DOUBTED_AT + count])

    def fetch_first_pixels(self) -> Pixels:
        """Copy the pixels of the first file's window to the host, as they are before resizing."""
        record = IMAGE.unpack(self._fetch(self._images, IMAGE.size).data)
        columns, rows = record[-2:]
        return self._fetch(record[_PIXELS_FIELD], rows, columns, 3)

    def _fetch(self, address: int, *shape: int) -> Pixels:
        found = np.empty(shape, np.uint8)
        self._queue.copy(found.ctypes.data, address, found.nbytes)
        self._queue.wait()
        return found

    def _stages(
        self, progressive: ProgressiveKernels | None, count: int, segments: int, tiles: int, patches: int
    ) -> list[Launch]:
        kernels, walkers = self._kernels, sizes.LEAD_IN + sizes.STRETCHES
        if progressive:
            stages = [
                (progressive.read_scans, (count, 1), 512),
                (progressive.walk_scans, (count, 1), 32 * sizes.MAX_SCANS),
                (progressive.transform_bands, (tiles, 3), sizes.TILE_BLOCKS),
            ]
        else:
            stages = [
                (kernels.read_headers, (count, 1), 512),
                (kernels.count_bytes, (segments, sizes.CHUNKS), sizes.CHUNK_THREADS),
                (kernels.unstuff, (segments, sizes.CHUNKS), sizes.CHUNK_THREADS),
                (kernels.guess_states, (segments, 1), walkers),
                (kernels.repair_segments, (segments, 1), walkers),
                (kernels.find_blocks, (segments, 1), sizes.STRETCHES),
                (kernels.sum_dc, (count, 3), 64),
                (kernels.transform_blocks, (tiles, 3), sizes.TILE_BLOCKS),
            ]
        stages.append((kernels.convert_colours, (patches, 1), 256))
        placing = Launch(kernels.place_images, (1, 1), MAX_IMAGES, (self._order_address, self._images, self._tasks))
        return [placing, *(Launch(*stage, (self._images, count)) for stage in stages)]
