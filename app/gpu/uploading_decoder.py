"""Decodes on a thread and resizes on the GPU. Resizing costs a core as much as decoding, partly under the GIL."""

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
from .frame_uploads import FrameUploads
from .pixel_uploads import MAX_STAGED, Staged, Uploads
from .staging import aligned


class UploadingDecoder(CpuDecoder):
    on_device = True
    max_images = MAX_STAGED

    def __init__(
        self, uploads: Uploads, frames: FrameUploads, size: int, limits: Limits, *, may_reduce: bool, threads: int
    ) -> None:
        super().__init__(uploads.fitting.recipe, limits, may_reduce=may_reduce, threads=threads)
        self._uploads, self._frames, self._size = uploads, frames, size
        self._decoded: list[Decoded] = []
        self._waiting: dict[int, Staged] = {}
        self._used = 0

    @cached_property
    def _buffer(self) -> Pixels:
        with sharing_the_gpu():
            self._uploads.fitting.use_device()
            return pinned_array(self._uploads.fitting.cupy, (self._size,), np.uint8)

    def decode(self, images: Sequence[Image]) -> Sequence[Decoded]:
        made = self._frames.pictures([image.image for image in images])
        for place, image in enumerate(images):
            self._decoded.append(made[place] if place in made else self.decode_one(image))
        self._resize_waiting()
        decoded, self._decoded = self._decoded, []
        return decoded

    def groups(self, image: Image) -> bool:
        return type(image.image) is Planes

    def _room(self, size: int) -> Pixels | None:
        if size > self._size:
            return None
        if self._used + size > self._size:
            self._resize_waiting()
        return self._buffer[self._used : self._used + size]

    def _fit(self, pixels: Pixels, recipe: Recipe, full_size: tuple[int, int]) -> Decoded:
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

    def _resize_waiting(self) -> None:
        waiting, self._waiting, self._used = self._waiting, {}, 0
        if waiting:
            pictures = self._uploads.resize(self._buffer.ctypes.data, list(waiting.values()))
            for place, picture in zip(waiting, pictures, strict=True):
                self._decoded[place] = picture
