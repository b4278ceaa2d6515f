"""Opens the decoders that leave their pictures on a GPU."""

import logging
import sys
from typing import Any

from ..config.settings import MIB, Limits, ModelSettings
from ..core.failures import describe
from ..core.host import available_cpus
from ..core.recipe import Recipe
from ..errors import ProviderError
from ..images.decoders.decoder import Decoder, Decoders
from .device import sharing_the_gpu
from .frame_uploads import FrameUploads
from .jpeg.cuda_decoder import open_cuda_decoders
from .launching import Queue
from .pixel_uploads import Uploads
from .process_decoder import open_process_decoders
from .resizing import Fitting
from .staging import aligned
from .uploading_decoder import UploadingDecoder

logger = logging.getLogger(__name__)

_THREADS = 3
# This many decode more than one engine's GIL can pass on.
_MOST_PROCESSES = 32
_LEAST_BYTES_A_THREAD = 4 * MIB


def open_device_decoders(
    cupy: Any,
    device_id: int,
    recipe: Recipe,
    settings: ModelSettings,
    limits: Limits,
    *,
    budget: int,
    cpu_threads: int,
    model_queue: Queue | None = None,
) -> Decoders:
    """Open the decoders within `budget` bytes of the GPU's memory. Whatever fails here leaves that part to the CPU."""
    cpu: list[Decoder] = []
    processes: list[Decoder] = []
    may_reduce = settings.reduced_decode
    try:
        with sharing_the_gpu():
            fitting = Fitting(cupy, device_id, recipe, model_queue)
            uploads = Uploads(fitting, budget // 8)
            frames = FrameUploads(fitting, budget * 3 // 4)  # A job of videos leaves the JPEG decoders' share idle.
            size = min(uploads.size, aligned(limits.host_decode_bytes // 8 // cpu_threads + 1))
            cpu += [
                UploadingDecoder(uploads, frames, size, limits, may_reduce=may_reduce, threads=cpu_threads)
                for _ in range(cpu_threads)
            ]
            if sys.platform != "win32":  # Windows cannot hand a child the descriptors.
                # A process rests while the GPU takes its pixels, so spare ones keep the cores busy.
                count = min(max(2, available_cpus() * 5 // 4), _MOST_PROCESSES)
                processes += open_process_decoders(uploads, limits, may_reduce=may_reduce, count=count)
            if settings.decoder == "cpu":
                return Decoders(cpu, processes=processes)
            budget = budget * 7 // 8
            if not (threads := min(_THREADS, budget // _LEAST_BYTES_A_THREAD)):
                raise ProviderError("gpu_mem_limit or decode_memory_bytes leaves the GPU no room to decode; raise it")
            accelerators = open_cuda_decoders(fitting, may_reduce=may_reduce, threads=threads, budget=budget)
            return Decoders(cpu, accelerators, processes=processes)
    except Exception as error:
        if settings.decoder == "auto":  # The engine reports a choice that the user made.
            logger.warning("the GPU cannot decode JPEGs, so the CPU does: %s", describe(error))
        return Decoders(cpu, [], describe(error), processes)
