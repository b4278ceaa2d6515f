"""Takes video frames to the GPU as they were decoded, and there makes them RGB and resizes them.

Many threads decode video, so each handover of the GIL is slow. A group of frames takes one copy and one wait.
"""

import struct
from collections.abc import Sequence

import cv2
import numpy as np

from ..config.settings import MIB
from ..images.planes import Planes
from .device import DevicePicture, compile_kernel, pinned_array
from .pixel_uploads import MAX_STAGED
from .resizing import Fitter, Fitting, Task
from .slots import Slots

_SLOTS, _LARGEST_SLOT_BYTES = 3, 32 * MIB
_THREADS = 256
_HEADER = struct.Struct("2i3i3i96s")


class _FrameSlot:
    def __init__(self, fitting: Fitting, size: int) -> None:
        cupy = fitting.cupy
        self.fitter, self.kernel = Fitter(fitting, MAX_STAGED), compile_kernel(cupy, "planes", "planes", {})
        self.host, self.planes = pinned_array(cupy, (1, size), np.uint8), cupy.cuda.Memory(size)
        self.rgb = cupy.cuda.Memory(2 * size)  # RGB takes at most twice the room of planes.

    def fit(self, frames: Sequence[Planes], tasks: Sequence[Task]) -> list[DevicePicture]:
        stream, starts, end = self.fitter.queue, [], 0
        parts = []
        for frame in frames:
            starts.append(end)
            end += _room_for(frame)
            pitches, sizes = [plane.shape[1] for plane in frame.planes], [plane.size for plane in frame.planes]
            header = _HEADER.pack(frame.width, frame.height, *pitches, *sizes, frame.to_rgb.tobytes())
            first, padding = np.frombuffer(header, np.uint8), np.empty(8 - sum(sizes) % 8, np.uint8)
            parts += [part.reshape(1, -1) for part in (first, *frame.planes, padding)]
        cv2.hconcat(parts, self.host[:, :end])
        stream.copy(self.planes.ptr, self.host.ctypes.data, end)
        for frame, start in zip(frames, starts, strict=True):
            stream.launch(
                self.kernel.kernel, (frame.height, 1), _THREADS, self.planes.ptr + start, self.rgb.ptr + 2 * start
            )
        return self.fitter.fit(tasks, [self.rgb.ptr + 2 * start for start in starts])


class FrameUploads:
    def __init__(self, fitting: Fitting, budget: int) -> None:
        self._fitting, self._size = fitting, min(_LARGEST_SLOT_BYTES, budget // _SLOTS // 3)
        self._slots = Slots(_FrameSlot, fitting, self._size, _SLOTS)

    def pictures(self, images: Sequence[object]) -> dict[int, DevicePicture]:
        """Return, by their places, the pictures of those of up to `MAX_STAGED` images that are frames and that fit."""
        groups: list[list[tuple[int, Planes, Task]]] = []
        used = self._size
        for place, frame in enumerate(images):
            if type(frame) is not Planes or (size := _room_for(frame)) > self._size:
                continue
            upright = frame.shape[1], frame.shape[0]
            if task := self._fitting.task(frame.width, frame.height, 3 * frame.width, frame.orientation, upright):
                if (used := used + size) > self._size:
                    groups.append([])
                    used = size
                groups[-1].append((place, frame, task))
        made: dict[int, DevicePicture] = {}
        for group in groups:
            places, frames, tasks = zip(*group, strict=True)
            with self._slots.borrowed() as slot:
                made.update(zip(places, slot.fit(frames, tasks), strict=True))
        return made


def _room_for(frame: Planes) -> int:
    """Return the bytes of a frame with its header, and with padding that aligns the next."""
    return _HEADER.size + sum(plane.size for plane in frame.planes) // 8 * 8 + 8
