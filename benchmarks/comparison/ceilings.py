"""What each stage gives alone. Run as a module, so that its CUDA context is gone before any server starts."""

import itertools
import json
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from app.config.loader import load_settings
from app.engine.future import Future
from app.engine.items import Item
from app.engine.queues import HARDWARE_IMAGES, Job
from app.formats.decode import decode, read_header
from app.gpu.decoding import DeviceDecoding, HardwareLane
from app.gpu.driver import ask_for_more_work_queues
from app.models.loader import load_model
from app.runtime import Runtime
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
    runtime = Runtime(spec, settings.models[0], settings.cache_dir, workload="many")
    assert runtime.runner is not None
    jpegs = [photo.read_bytes() for photo in sorted(folder.iterdir())]
    images = itertools.cycle([(data, read_header(data, settings.limits)) for data in jpegs])
    pictures: list[object] = []
    lock = threading.Lock()

    def in_hardware(lane: HardwareLane) -> int:
        work = [
            (Job(Item(data, {}), Future(lock), 0, 0), header)
            for data, header in itertools.islice(images, HARDWARE_IMAGES)
        ]
        lane.decode([entry for entry in work if entry[1].plain_jpeg])
        made = [job.picture for job, _ in work if job.picture is not None]
        if len(pictures) < batch_size:
            pictures.extend(made)
        return len(made)

    batch_size = runtime.runner.max_batch_size
    ceilings = {"CPU decode only, every core": rate([lambda: bool(decode(*next(images)).size)] * available_cpus())}
    lanes = DeviceDecoding(runtime.runner.plan, settings.limits, 1).hardware_lanes if runtime.runner.plan.tuned else []
    if lanes:
        ceilings["hardware decode and resize only"] = rate([partial(in_hardware, lane) for lane in lanes])
        batch = pictures[:batch_size]
        ceilings["model only, pictures on the GPU"] = rate([lambda: len(runtime.run(batch, ()))])
        plain = [data for data in jpegs if read_header(data, settings.limits).plain_jpeg]
        ceilings["hardware decode only, through nvImageCodec"] = nvimagecodec_rate(plain)
    print(json.dumps(ceilings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
