"""Decodes on a thread and resizes on the GPU. Resizing costs a core as much as decoding, partly under the GIL."""

import struct
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..config.settings import Limits
from ..core.recipe import Recipe
from ..images.decoders.cpu_decoder import CpuDecoder
from ..images.decoders.decoder import Decoded, Image
from ..images.planes import Planes
from ..preprocess import Pixels
from .device import pinned_array, sharing_the_gpu
from .staging import aligned
from .uploads import MAX_STAGED, Staged, Uploads

_FRAME_HEADER = struct.Struct("2q96s")


class UploadingDecoder(CpuDecoder):
    on_device = True
    max_images = MAX_STAGED

    def __init__(self, uploads: Uploads, size: int, limits: Limits, *, may_reduce: bool, threads: int) -> None:
        super().__init__(uploads.fitting.recipe, limits, may_reduce=may_reduce, threads=threads)
        self._uploads, self._size = uploads, size
        self._decoded: list[Decoded] = []
        self._waiting: dict[int, Staged] = {}
        self._used = 0

    @cached_property
    def _buffer(self) -> Pixels:
        with sharing_the_gpu():
            self._uploads.fitting.use_device()
            return pinned_array(self._uploads.fitting.cupy, (self._size,), np.uint8)

    def decode(self, images: Sequence[Image]) -> Sequence[Decoded]:
        for image in images:
            self._decoded.append(self.decode_one(image))
        self._resize_waiting()
        decoded, self._decoded = self._decoded, []
        return decoded

    def _room(self, size: int) -> Pixels | None:
        if size > self._size:
            return None
        if self._used + size > self._size:
            self._resize_waiting()
        return self._buffer[self._used : self._used + size]

    def _fit(self, pixels: Pixels | Planes, recipe: Recipe, full_size: tuple[int, int]) -> Decoded:
        if isinstance(pixels, Planes):
            return None if self._stage_planes(pixels, full_size) else super()._fit(pixels, recipe, full_size)
        height, width, _ = pixels.shape
        room = self._room(pixels.nbytes)
        if room is None:
            return super()._fit(pixels, recipe, full_size)
        task = self._uploads.fitting.task(width, height, 3 * width, 1, full_size)
        if task is None:
            # Without a copy, a picture that needs no resizing would be a view of the buffer.
            return super()._fit(pixels.copy(), recipe, full_size)
        if not np.may_share_memory(room, pixels):
            room.reshape(pixels.shape)[:] = pixels
        self._waiting[len(self._decoded)] = Staged(self._used, self._used + pixels.nbytes, task)
        self._used += aligned(pixels.nbytes)
        return None

    def _stage_planes(self, frame: Planes, full_size: tuple[int, int]) -> bool:
        (height, width), planes, at = frame.luma.shape, [frame.luma, *frame.chroma], _FRAME_HEADER.size
        task = self._uploads.fitting.task(width, height, 3 * width, frame.orientation, full_size)
        if task is None or (room := self._room(at + sum(plane.size for plane in planes))) is None:
            return False
        _FRAME_HEADER.pack_into(room.data, 0, width, height, frame.to_rgb.tobytes())
        for plane in planes:
            room[at : (at := at + plane.size)].reshape(plane.shape)[:] = plane
        self._waiting[len(self._decoded)] = Staged(self._used, self._used + at, task, plane_rows=height)
        self._used += aligned(at)
        return True

    def _resize_waiting(self) -> None:
        waiting, self._waiting, self._used = self._waiting, {}, 0
        if waiting:
            pictures = self._uploads.resize(self._buffer.ctypes.data, list(waiting.values()))
            for place, picture in zip(waiting, pictures, strict=True):
                self._decoded[place] = picture
