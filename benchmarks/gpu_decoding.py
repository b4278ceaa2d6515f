"""How fast JPEGs become a model's pictures on a GPU, and what each stage costs. No model runs.

python benchmarks/gpu_decoding.py FOLDER_OF_JPEGS
"""

import argparse
import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from mosaics import make_mosaics

from onnx_classify.config.settings import Limits, ModelSettings, Settings
from onnx_classify.core.named_recipes import BASIC, NAMED_RECIPES
from onnx_classify.core.recipe import Recipe
from onnx_classify.gpu.decoding import open_device_decoders
from onnx_classify.gpu.device import import_cupy
from onnx_classify.gpu.jpeg.kernels import Kernels
from onnx_classify.gpu.launching import Launch, Queue
from onnx_classify.images.decoders.decoder import Decoder
from onnx_classify.images.formats.header import Header
from onnx_classify.images.formats.jpeg import plain_header

RECIPES = {
    "default": Recipe.model_validate({"size": 224, "resize": "short_side", "resize_to": 256, "filter": "bicubic"}),
    BASIC: Recipe.model_validate({"size": 224, **NAMED_RECIPES[BASIC]}),
}
LIMITS = Limits()
STAGES = ("upload", *Kernels._fields[1:], "fit")


@dataclass
class Photo:
    image: Any
    header: Header | None
    recipe: Recipe | None = None


Batches = list[list[Photo]]


def full_batches(files: list[bytes], decoder: Decoder) -> Batches:
    """Every baseline file at least once, as a deep queue hands them out."""
    headers = {data: plain_header(data, LIMITS.max_pixels) for data in files}
    photos = [Photo(data, header) for data in files if (header := headers[data]) and not header.progressive]
    batches: Batches = [[]]
    size = 0
    for count, photo in enumerate(itertools.cycle(photos)):
        size += len(photo.image)
        if batches[-1] and (len(batches[-1]) == decoder.max_images or size > decoder.max_bytes):
            if count >= len(photos):
                break
            batches.append([])
            size = len(photo.image)
        batches[-1].append(photo)
    return batches


def rate(decoders: Sequence[Decoder], batches: Batches, seconds: float) -> tuple[float, float]:
    """Pictures a second, and the host's CPU microseconds for each."""

    def work(decoder: Decoder) -> int:
        count, turns = 0, itertools.cycle(batches)
        while time.perf_counter() < start + seconds:
            count += sum(picture is not None for picture in decoder.decode(next(turns)))
        return count

    start, cpu_start = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(len(decoders)) as threads:
        count = sum(threads.map(work, decoders))
    return count / (time.perf_counter() - start), (time.process_time() - cpu_start) / count * 1e6


def stage_microseconds(cupy: Any, decoder: Decoder, batches: Batches) -> dict[str, float]:
    """For each image, between events around each call on an otherwise idle GPU."""
    events = []

    def timed(call: Callable[..., None]) -> Callable[..., None]:
        def between_events(queue: Queue, *arguments: Any) -> None:
            before = queue.stream.record()
            call(queue, *arguments)
            events.append((before, queue.stream.record()))

        return between_events

    def singly(queue: Queue, list_launches: Callable[..., list[Launch]], *key: Any) -> None:
        for kernel, grid, threads, arguments in list_launches(*key):
            queue.launch(kernel, grid, threads, *arguments)

    with mock.patch.multiple(Queue, copy_all=timed(Queue.copy_all), launch=timed(Queue.launch), launch_together=singly):
        for batch in batches:
            decoder.decode(batch)
    cupy.cuda.Device().synchronize()
    milliseconds: Counter[str] = Counter()
    for stage, pair in zip(itertools.cycle(STAGES), events):
        milliseconds[stage] += cupy.cuda.get_elapsed_time(*pair)
    return {stage: total * 1000 / sum(map(len, batches)) for stage, total in milliseconds.items()}


def measure(cupy: Any, name: str, recipe_name: str, photos: dict[str, list[bytes]], seconds: float) -> None:
    settings, recipe = ModelSettings.model_validate({"decoder": name}), RECIPES[recipe_name]
    opened = open_device_decoders(cupy, 0, recipe, settings, LIMITS, budget=LIMITS.device_decode_bytes, cpu_threads=3)
    if opened.problem:
        print(f"{name}: {opened.problem}")
        return
    decoders = opened.accelerators or opened.cpu
    for kind, files in photos.items():
        batches = full_batches(files, decoders[0])
        singly = [[photo] for batch in batches for photo in batch]
        rate(decoders, batches, seconds / 4)
        timed = functools.partial(rate, seconds=seconds)
        print(f"{name}, {recipe_name} recipe, {kind}, batches of {len(batches[0])}")
        for count in range(1, len(decoders) + 1):
            speed, cpu = timed(decoders[:count], batches)
            print(f"  threads {count}: {speed:8,.0f} images/s, {cpu:7.1f} us of host CPU each")
        print(f"  one at a time: {1e3 / timed(decoders[:1], singly)[0]:.2f} ms each")
        if name == "cuda":
            for label, work in (("in batches", batches), ("one at a time", singly[:100])):
                stages = stage_microseconds(cupy, decoders[0], work)
                kernels = sum(stages.values()) - stages["upload"]
                print(
                    f"  GPU us an image, {label}: {kernels:.1f} in kernels;",
                    *(f"{k} {v:.2f}" for k, v in stages.items()),
                )
    for decoder in decoders:
        decoder.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--decoders", nargs="+", default=["cuda", "cpu"])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    photos = {"the folder": [path.read_bytes() for path in paths], "12 megapixels": make_mosaics(paths, 16)}
    cupy = import_cupy(Settings().cache_dir)
    for name, recipe_name in itertools.product(arguments.decoders, arguments.recipes):
        measure(cupy, name, recipe_name, photos, arguments.seconds)


if __name__ == "__main__":
    main()
