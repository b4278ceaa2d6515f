"""Opening the decoders that leave their pictures on a GPU."""

from typing import Any

from ..config.settings import MIB, Limits, ModelSettings
from ..core.failures import describe
from ..core.recipe import Recipe
from ..decoders.base import Decoder, Decoders
from ..errors import ProviderError
from .device import FILTER_REACH, sharing_the_gpu
from .fitting import Fitting
from .hardware import HardwareDecoder
from .staging import aligned
from .uploads import UploadingDecoder

_UPLOAD_BYTES = 8 * MIB
_HARDWARE_THREADS = 3
_LEAST_HARDWARE_BYTES = 4 * MIB


def open_device_decoders(
    cupy: Any, device_id: int, recipe: Recipe, settings: ModelSettings, limits: Limits, *, budget: int, cpu_threads: int
) -> Decoders:
    """Whatever fails here, such as memory on a shared GPU, leaves that part to the CPU. `budget` is in GPU bytes."""
    if recipe.exact or recipe.filter not in FILTER_REACH:
        return Decoders(
            [], [], f"the recipe's {'exact ' if recipe.exact else ''}{recipe.filter} resize exists only there"
        )
    cpu: list[Decoder] = []
    try:
        with sharing_the_gpu():
            fitting = Fitting(cupy, device_id, recipe)
            size = aligned(min(_UPLOAD_BYTES, budget // 8 // cpu_threads) + 1)
            cpu += [
                UploadingDecoder(fitting, size, limits, may_reduce=settings.reduced_decode, threads=cpu_threads)
                for _ in range(cpu_threads)
            ]
            if settings.decoder == "cpu":
                return Decoders(cpu)
            share = budget * 7 // 8 // _HARDWARE_THREADS
            if share < _LEAST_HARDWARE_BYTES:
                raise ProviderError("gpu_mem_limit or decode_memory_bytes leaves the hardware no room")
            return Decoders(cpu, [HardwareDecoder(fitting, share) for _ in range(_HARDWARE_THREADS)])
    except Exception as error:
        return Decoders(cpu, [], describe(error))
