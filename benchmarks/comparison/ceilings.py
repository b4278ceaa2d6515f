"""What each stage gives alone. Run as a module, so that its CUDA context is gone before any server starts."""

import itertools
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from app.backends.base import Batch
from app.config.loader import load_settings
from app.decoders.base import Decoder, Picture
from app.engine.items import Item
from app.errors import ImageError
from app.formats.decode import decode, read_header
from app.gpu.driver import ask_for_more_work_queues
from app.models.loader import load_model
from app.runtime import Options, Runtime
from app.system.host import available_cpus

SECONDS = 2


def rate(workers: list[Callable[[], int]]) -> float:
    """Each worker is called over and over on a thread of its own, and says how many images it did."""

    def repeat(work: Callable[[], int]) -> float:
        work()
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS:
            count += work()
        return count / (time.perf_counter() - start)

    if len(workers) == 1:
        return repeat(workers[0])  # a CUDA graph belongs to this thread
    with ThreadPoolExecutor(len(workers)) as pool:
        return sum(pool.map(repeat, workers))


def nvimagecodec_rate(jpegs: list[bytes]) -> float:
    """The same hardware through NVIDIA's Python library, in batches of 256, with no resize or check."""
    import cupy
    from nvidia import nvimgcodec

    decoder = nvimgcodec.Decoder(backends=[nvimgcodec.Backend(nvimgcodec.BackendKind.HW_GPU_ONLY)])
    images = itertools.cycle(jpegs)

    def decode_batch() -> int:
        pictures = decoder.decode(list(itertools.islice(images, 256)))
        cupy.cuda.Device().synchronize()
        return sum(picture is not None for picture in pictures)

    return rate([decode_batch])


def main(folder: Path) -> None:
    ask_for_more_work_queues()
    settings = load_settings()
    spec = load_model(settings.models[0], settings.cache_dir)
    runtime = Runtime(spec, settings.models[0], settings.cache_dir, Options())
    jpegs = [photo.read_bytes() for photo in sorted(folder.iterdir())]
    images = itertools.cycle([(data, read_header(data, settings.limits)) for data in jpegs])
    pictures: list[Picture] = []

    def accelerated(decoder: Decoder) -> int:
        work = [Item(data, {}, header=header) for data, header in itertools.islice(images, decoder.max_images)]
        decoded = decoder.decode(
            [item for item in work if item.header and item.header.plain_jpeg and decoder.takes(item.header)]
        )
        made = [picture for picture in decoded if not (picture is None or isinstance(picture, ImageError))]
        if len(pictures) < batch_size:
            pictures.extend(made)
        return len(made)

    batch_size = runtime.runner.max_batch_size
    ceilings = {"CPU decode only, every core": rate([lambda: bool(decode(*next(images)).size)] * available_cpus())}
    decoders = runtime.runner.open_decoders(settings.limits, 1)
    if decoders and decoders.accelerators:
        name = decoders.accelerators[0].name
        ceilings[f"{name} decode and resize only"] = rate(
            [partial(accelerated, each) for each in decoders.accelerators]
        )
        batch = Batch(pictures[:batch_size])
        ceilings["model only, pictures on the GPU"] = rate(
            [lambda: len(runtime.wait(runtime.launch(batch))[spec.output.name])]
        )
        plain = [data for data in jpegs if read_header(data, settings.limits).plain_jpeg]
        ceilings["hardware decode only, through nvImageCodec"] = nvimagecodec_rate(plain)
    print(json.dumps(ceilings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
