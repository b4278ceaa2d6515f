"""Decoding in the GPU's JPEG hardware. It decodes in full, since it is no quicker at reduced scale."""

from collections.abc import Sequence
from typing import NamedTuple

from ..config.settings import MIB
from ..decoders.base import Decoded, Decoder, Image
from ..formats.header import Header
from .checking import ScanCheck
from .device import sharing_the_gpu
from .fitting import Fitter, Fitting, Task
from .nvjpeg import NvJpeg
from .staging import Staging, aligned

# What nvJPEG's hardware takes for certain.
_MIN_SIDE, _MAX_SIDE = 32, 16384


class _Placed(NamedTuple):
    place: int
    jpeg: bytes | memoryview
    task: Task
    target: int
    pitch: int


class HardwareDecoder(Decoder):
    name = "hardware"
    on_device = True
    max_images = 96
    max_bytes = 14 * MIB

    def __init__(self, fitting: Fitting, budget: int) -> None:
        self._nvjpeg = NvJpeg()
        self._fitting = fitting
        self._fitter = Fitter(fitting, self.max_images)
        # The rest is left for nvJPEG's own buffers.
        self._pixel_bytes = aligned(budget * 2 // 3 + 1)
        self._pixels = fitting.cupy.cuda.Memory(self._pixel_bytes)
        self._staging = Staging(fitting.cupy, aligned(budget // 12 + 1))
        self._check = ScanCheck(fitting.cupy, self.max_images, self._staging.size)

    def takes(self, header: Header) -> bool:
        width, height = header.width, header.height
        in_range = _MIN_SIDE <= width <= _MAX_SIDE and _MIN_SIDE <= height <= _MAX_SIDE
        return in_range and aligned(3 * width) * height <= self._pixel_bytes

    def decode(self, images: Sequence[Image]) -> Sequence[Decoded]:
        self._fitting.use_device()
        decoded: list[Decoded] = [None] * len(images)
        batch: list[_Placed] = []
        pixels_used = files_used = 0
        for place, item in enumerate(images):
            header, file_size = item.header, aligned(len(item.image))
            assert header is not None
            pitch = aligned(3 * header.width)
            task = self._fitting.task(header.width, header.height, pitch, header.orientation, header.upright_size)
            if task is None or file_size > self._staging.size:
                continue
            if pixels_used + pitch * header.height > self._pixel_bytes or files_used + file_size > self._staging.size:
                self._run(batch, decoded)
                batch, pixels_used, files_used = [], 0, 0
            batch.append(_Placed(place, item.image, task, self._pixels.ptr + pixels_used, pitch))
            pixels_used += pitch * header.height
            files_used += file_size
        if batch:
            self._run(batch, decoded)
        return decoded

    def close(self) -> None:
        with sharing_the_gpu():
            self._nvjpeg.close()

    def _run(self, batch: list[_Placed], decoded: list[Decoded]) -> None:
        """Fills in a picture for each file whose data is whole."""
        places, jpegs, tasks, targets, pitches = zip(*batch, strict=True)
        sizes, queue = list(map(len, jpegs)), self._fitter.queue
        with sharing_the_gpu():
            offsets = self._staging.upload(jpegs, self._check.queue)
            self._check.start([self._staging.device.ptr + offset for offset in offsets], sizes)
            sources = [self._staging.host_address + offset for offset in offsets]
            if self._nvjpeg.decode(sources, sizes, targets, pitches, queue.stream.ptr):
                pictures = self._fitter.fit(tasks, targets)
            else:
                pictures = []
                queue.wait()
            verdicts = self._check.finish()
        for place, picture, whole in zip(places, pictures, verdicts, strict=False):
            if whole:
                decoded[place] = picture
