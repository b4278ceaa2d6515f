"""Decodes and resizes batches of JPEGs on the CUDA cores."""

import functools
import itertools
import logging
import statistics
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ...config.settings import MIB
from ...core.failures import describe
from ...core.recipe import Recipe
from ...images.decoders.cpu_decoder import reduction_for
from ...images.decoders.decoder import Decoded, Decoder, Image, Started
from ...images.formats.header import Header
from ..device import sharing_the_gpu
from ..launching import Queue
from ..resizing import Fitter, Fitting
from .batch import JpegBatch
from .kernels import MAX_IMAGES, Kernels, ProgressiveKernels, compile_kernels
from .pixel_check import check_against_cpu
from .scratch import Scratch
from .window import DecodeWindow, crop_window

logger = logging.getLogger(__name__)

# libjpeg refuses longer sides. With shorter ones it may pick another scale that gives the same size.
_MIN_SIDE, _MAX_SIDE = 8, 65500
_MAX_FILE_BYTES = 32 * MIB
# The rest is scratch memory, of which a photo needs three times its file if reduced, and fifteen times in full.
_FILES_SHARE = 6
# A batch of progressive files takes as long as its longest, so one that is this much above the median is left out.
_LONGEST_OVER_MEDIAN, _NEVER_LONG_BYTES = 3, 64 * 1024

_Files = dict[int, tuple[bytes | memoryview, DecodeWindow]]


def open_cuda_decoders(fitting: Fitting, *, may_reduce: bool, threads: int, budget: int) -> list["CudaDecoder"]:
    """Open a decoder for each thread, within `budget` bytes of the GPU's memory in all."""
    kernels = compile_kernels(fitting.cupy, Kernels)
    window = functools.lru_cache(maxsize=8192)(functools.partial(_choose_window, fitting.recipe, may_reduce))
    file_bytes = min(budget // threads // _FILES_SHARE, _MAX_FILE_BYTES)
    scratch = Scratch(fitting.cupy, budget // threads - file_bytes, threads=threads)
    progressive = _ProgressiveStages(fitting)
    decoders = [CudaDecoder(fitting, kernels, progressive, window, file_bytes, scratch, part) for part in scratch.parts]
    check_against_cpu(decoders[0].batch)
    # The first stays free for baseline files, which are many times quicker.
    for decoder in decoders[1:]:
        decoder.takes_progressive = True
    return decoders


def _choose_window(recipe: Recipe, may_reduce: bool, header: Header) -> DecodeWindow | None:
    if not (_MIN_SIDE <= header.width <= _MAX_SIDE and _MIN_SIDE <= header.height <= _MAX_SIDE):
        return None
    return crop_window(recipe, header, reduction_for(header, recipe) if may_reduce else 1)


class _ProgressiveStages:
    """The kernels for progressive files are compiled and checked when the first of those come."""

    def __init__(self, fitting: Fitting) -> None:
        self._cupy, self._lock = fitting.cupy, threading.Lock()
        self._kernels: ProgressiveKernels | None = None
        self._has_tried = False

    def kernels(self, batch: JpegBatch, scratch: Scratch) -> ProgressiveKernels | None:
        with self._lock:
            if not self._has_tried:
                self._has_tried = True
                try:
                    with scratch.using(whole=False), sharing_the_gpu():
                        check_against_cpu(batch, kernels := compile_kernels(self._cupy, ProgressiveKernels))
                    self._kernels = kernels
                except Exception as error:
                    logger.warning("the GPU cannot decode progressive JPEGs, so the CPU does: %s", describe(error))
        return self._kernels


class CudaDecoder(Decoder):
    name = "cuda"
    on_device = True
    max_images = MAX_IMAGES

    def __init__(
        self,
        fitting: Fitting,
        kernels: Kernels,
        progressive: _ProgressiveStages,
        window: Callable[[Header], DecodeWindow | None],
        file_bytes: int,
        scratch: Scratch,
        part: range,
    ) -> None:
        self._fitting, self._progressive, self._window = fitting, progressive, window
        self._fitter = Fitter(fitting, 1)
        self.max_bytes, self._scratch = file_bytes, scratch
        self.batch = JpegBatch(fitting.cupy, kernels, self._fitter.queue, file_bytes, part)

    def decode(self, images: Sequence[Image]) -> Sequence[Decoded]:
        decoded: list[Decoded] = [None] * len(images)
        baseline, progressive = self._files(images)
        self._decode_all(baseline, None, decoded)
        if progressive and (kernels := self._progressive.kernels(self.batch, self._scratch)):
            median = statistics.median(len(data) for data, _ in progressive.values())
            most = max(_NEVER_LONG_BYTES, _LONGEST_OVER_MEDIAN * median)
            self._decode_all({at: file for at, file in progressive.items() if len(file[0]) <= most}, kernels, decoded)
        return decoded

    def start(self, images: Sequence[Image]) -> Started:
        decoded: list[Decoded] = [None] * len(images)
        baseline, progressive = self._files(images)
        model_queue = self._fitting.model_queue
        if progressive or not (model_queue and 0 < self.batch.add(baseline.values()) == len(baseline)):
            self.batch.clear()
            return super().start(images)
        return Started(decoded, self._launch(list(baseline), None, decoded, follower=model_queue))

    def _files(self, images: Sequence[Image]) -> tuple[_Files, _Files]:
        """Return the baseline and the progressive files that the kernels can take, by their places."""
        self._fitting.use_device()
        window_of = self._window
        files: tuple[_Files, _Files] = {}, {}
        for place, item in enumerate(images):
            if (header := item.header) and (window := window_of(header)):
                files[header.progressive][place] = item.image, window
        return files

    def _decode_all(self, files: _Files, progressive: ProgressiveKernels | None, decoded: list[Decoded]) -> None:
        batch, places, waiting = self.batch, list(files), list(files.values())
        while places:
            if alone := not (count := batch.add(waiting)):
                batch.clear(self._scratch.whole)
                count = batch.add(waiting[:1])
            if count:
                for place in self._launch(places[:count], progressive, decoded, alone=alone)():
                    decoded[place] = None
            batch.clear()
            del places[: count or 1], waiting[: count or 1]

    def _launch(
        self,
        places: list[int],
        progressive: ProgressiveKernels | None,
        decoded: list[Decoded],
        *,
        alone: bool = False,
        follower: Queue | None = None,
    ) -> Callable[[], list[int]]:
        """Queue the batch, and put its pictures in their places. Return what `Started.doubted` needs."""
        batch, queue = self.batch, self._fitter.queue
        with ExitStack() as stack:
            stack.callback(batch.clear)
            stack.enter_context(self._scratch.using(whole=alone))
            with sharing_the_gpu():
                pictures = self._fitter.start(batch.decode(progressive), len(places))
                if follower:
                    follower.follow(queue)
            stack.callback(len, pictures)  # This keeps their memory from other streams until they are made.
            under_way = stack.pop_all()
        for place, picture in zip(places, pictures, strict=True):
            decoded[place] = picture

        def doubted() -> list[int]:
            with under_way, sharing_the_gpu():
                queue.wait()
                # A doubted file's picture was made from whatever the scratch memory held.
                return list(itertools.compress(places, batch.doubts()))

        return doubted
