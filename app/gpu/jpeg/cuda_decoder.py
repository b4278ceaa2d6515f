"""Decodes and resizes batches of JPEGs on the CUDA cores."""

import functools
import itertools
import logging
import statistics
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter

from ...config.settings import MIB
from ...core.failures import describe
from ...core.recipe import Recipe
from ...images.decoders.cpu_decoder import reduction_for
from ...images.decoders.decoder import Decoded, Decoder, Image, Started
from ...images.formats.header import Header
from ..device import sharing_the_gpu
from ..launching import Queue
from ..resizing import Fitter, Fitting
from .batch import Files, JpegBatch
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
_HEADER = attrgetter("header")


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


def _choose_window(recipe: Recipe, may_reduce: bool, header: Header | None) -> DecodeWindow | None:
    if not (header and _MIN_SIDE <= header.width <= _MAX_SIDE and _MIN_SIDE <= header.height <= _MAX_SIDE):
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
        window: Callable[[Header | None], DecodeWindow | None],
        file_bytes: int,
        scratch: Scratch,
        part: range,
    ) -> None:
        self._fitting, self._progressive, self._window = fitting, progressive, window
        self._fitter = Fitter(fitting, 1)
        self.max_bytes, self._scratch = file_bytes, scratch
        self.batch = JpegBatch(fitting.cupy, kernels, self._fitter.queue, file_bytes, part)

    def decode(self, images: Sequence[Image]) -> Sequence[Decoded]:
        return self._decode(images, self._windows(images))

    def start(self, images: Sequence[Image]) -> Started:
        windows, files, model_queue = self._windows(images), [item.image for item in images], self._fitting.model_queue
        baseline = [window for window in windows if window and not window.progressive]
        if model_queue and len(baseline) == len(files) == self.batch.room_for(files, baseline, self.batch.scratch):
            return self._launch(files, baseline, self.batch.scratch, None, model_queue)
        return Started(self._decode(images, windows))

    def _windows(self, images: Sequence[Image]) -> list[DecodeWindow | None]:
        self._fitting.use_device()
        return list(map(self._window, map(_HEADER, images)))

    def _decode(self, images: Sequence[Image], windows: Sequence[DecodeWindow | None]) -> list[Decoded]:
        decoded: list[Decoded] = [None] * len(images)
        baseline = {at: window for at, window in enumerate(windows) if window and not window.progressive}
        self._decode_all(images, baseline, None, decoded)
        if len(baseline) == len(images):
            return decoded
        progressive = {at: window for at, window in enumerate(windows) if window and window.progressive}
        if progressive and (kernels := self._progressive.kernels(self.batch, self._scratch)):
            median = statistics.median(len(images[at].image) for at in progressive)
            most = max(_NEVER_LONG_BYTES, _LONGEST_OVER_MEDIAN * median)
            short = {at: window for at, window in progressive.items() if len(images[at].image) <= most}
            self._decode_all(images, short, kernels, decoded)
        return decoded

    def _decode_all(
        self,
        images: Sequence[Image],
        chosen: dict[int, DecodeWindow],
        progressive: ProgressiveKernels | None,
        decoded: list[Decoded],
    ) -> None:
        """Decode the images at the chosen places, in as many batches as it takes."""
        places, windows, files = list(chosen), list(chosen.values()), [images[at].image for at in chosen]
        while places:
            if not (count := self.batch.room_for(files, windows, scratch := self.batch.scratch)):
                count = self.batch.room_for(files[:1], windows, scratch := self._scratch.whole)
            if count:
                pictures, doubted = self._launch(files[:count], windows[:count], scratch, progressive)
                for place, picture in zip(places, pictures, strict=False):
                    decoded[place] = picture
                for number in doubted():
                    decoded[places[number]] = None
            del places[: count or 1], files[: count or 1], windows[: count or 1]

    def _launch(
        self,
        files: Files,
        windows: Sequence[DecodeWindow],
        scratch: range,
        progressive: ProgressiveKernels | None,
        follower: Queue | None = None,
    ) -> Started:
        batch, queue = self.batch, self._fitter.queue
        (turn := self._scratch.using(whole=scratch is not batch.scratch)).hold()
        try:
            with sharing_the_gpu():
                pictures = self._fitter.start(batch.decode(files, windows, scratch, progressive), len(files))
                if follower:
                    follower.follow(queue)
        except BaseException:
            turn.release()
            raise

        def doubted() -> list[int]:
            # Naming the pictures here keeps their memory from other streams until they are made.
            try:
                with sharing_the_gpu():
                    queue.wait()
            finally:
                turn.release()
            # A doubted file's picture was made from whatever the scratch memory held.
            return list(itertools.compress(range(len(pictures)), batch.doubts(len(pictures))))

        return Started(pictures, doubted)
