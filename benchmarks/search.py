"""Measures `classify search` against its targets.

    python benchmarks/search.py words PHOTOS        files named like n01440764_tench.JPEG, one for each class
    python benchmarks/search.py reference PHOTOS    the same in transformers; needs `export` and sentencepiece
    python benchmarks/search.py copies PHOTOS SHOTS SHOTS holds different shots of the same things, and no copies
    python benchmarks/search.py indexing PHOTOS
    python benchmarks/search.py scale PHOTOS

`scale` writes small real files, cut from PHOTOS, and stores a made-up vector for each in place of running the model.
Every sixth file is a copy of the one before, saved again.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onnx_classify.config.settings import ZERO_SHOT_MODEL
from onnx_classify.config.settings_loader import load_settings
from onnx_classify.jobs.job_options import JobObserver, JobOptions
from onnx_classify.models.derived.zero_shot import DEFAULT_PROMPT
from onnx_classify.sources.files import Source
from onnx_classify.sources.walk import walk
from onnx_classify.tools.search.library import Library
from onnx_classify.tools.search.ranking import by_text, model_for_search
from onnx_classify.tools.training.indexing import Sight
from onnx_classify.tools.training.photo_store import with_store

# Each kind of copy has a scale, and Pillow's options for saving it.
COPIES: dict[str, tuple[float, dict[str, Any]]] = {
    "half.jpg": (0.5, {"quality": 85}),
    "quarter.jpg": (0.25, {"quality": 75}),
    "again.jpg": (1, {}),
    "poor.jpg": (1, {"quality": 30}),
    "same.png": (1, {"compress_level": 1}),
    "smaller.webp": (0.7, {"quality": 70, "method": 0}),
    "finer.jpg": (1, {"quality": 98, "subsampling": 0}),
    "enlarged.jpg": (1.6, {"quality": 88}),
}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    printed: str


def run(*arguments: object, cache: Path | None = None) -> Run:
    environment = os.environ | ({"CLASSIFY_CACHE_DIR": str(cache)} if cache else {})
    start, command = time.perf_counter(), [sys.executable, "-m", "onnx_classify", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return Run(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, printed)


def empty_store(cache: Path) -> Path:
    """Make a cache that has the usual one's models, and no embeddings."""
    run("pull", ZERO_SHOT_MODEL)
    cache.mkdir()
    for entry in load_settings().cache_dir.iterdir():
        if entry.name != "embeddings":
            (cache / entry.name).symlink_to(entry)
    return cache


def name_of(path: str) -> str:
    return Path(path).stem.partition("_")[2].replace("_", " ")


def print_places(who: str, cosines: NDArray[Any]) -> None:
    """`cosines` has a row for each name, and a column for each photo."""
    places = (cosines > cosines.diagonal()[:, None]).sum(axis=1)
    print(
        f"{who}: of {len(places)} names, {sum(places < 1)} put their photo first, {sum(places < 5)} in the first five"
    )


def words(photos: list[str]) -> NDArray[Any]:
    settings = load_settings(model=ZERO_SHOT_MODEL, embedding=True, top_k=len(photos))
    library = Library(settings, photos, JobOptions(), JobObserver())
    scores = [dict(by_text(library, name_of(path), None)) for path in photos]
    print_places("classify search", cosines := np.array([[each[path] for path in photos] for each in scores]))
    return cosines


def reference(photos: list[str]) -> None:
    import torch
    from transformers import AutoModel, AutoProcessor

    model = AutoModel.from_pretrained(ZERO_SHOT_MODEL)
    prepare = AutoProcessor.from_pretrained(ZERO_SHOT_MODEL)
    pairs = ((DEFAULT_PROMPT.format(name_of(path)), Image.open(path).convert("RGB")) for path in photos)
    with torch.inference_mode():
        runs = [
            model(**prepare(text=text, images=image, padding="max_length", return_tensors="pt"))
            for text, image in pairs
        ]
    theirs = (
        torch.cat([each.text_embeds for each in runs]) @ torch.cat([each.image_embeds for each in runs]).T
    ).numpy()
    print_places("transformers", theirs)
    ours = words(photos)
    same = sum(ours.argmax(axis=1) == theirs.argmax(axis=1))
    print(f"the first hit is the same for {same}, and cosines differ by at most {np.abs(ours - theirs).max():.4f}")


def copies(photos: list[str], shots: Path, scratch: Path) -> None:
    (folder := scratch / "copies").mkdir()
    original_of = {}
    for number, path in enumerate(photos):
        image = Image.open(path).convert("RGB")
        for kind, (scale, options) in COPIES.items():
            copy = folder / f"{number}-{kind}"
            image.resize((round(image.width * scale), round(image.height * scale))).save(copy, **options)
            os.utime(copy, (0, 0))  # The original must not win by its age.
            original_of[str(copy)] = path
    printed = run("search", *photos, folder, shots, "--duplicates", "--json", cache=scratch / "cache").printed
    groups = [json.loads(line)["sources"] for line in printed.splitlines()]
    found = Counter(path.rpartition("-")[2] for group in groups for path in group if original_of.get(path) in group)
    pairs = (pair for group in groups for pair in itertools.combinations(group, 2))
    false = [pair for pair in pairs if len({original_of.get(path, path) for path in pair}) > 1]
    first = Counter(group[0].rpartition("-")[2] if group[0] in original_of else "original" for group in groups)
    print(f"found {found.total()} of {len(original_of)} copies ({found.total() / len(original_of):.1%}): {dict(found)}")
    print(f"first in their group: {dict(first)}")
    print(f"{len(false)} false pairs, with {len(list(walk([str(shots)])))} other shots among them: {false}")


def indexing(photos: list[str], scratch: Path) -> None:
    plain = ("--classes", "cat,dog", "--json")
    run(photos[0], *plain)
    for attempt in range(2):
        classifying = run(*photos, *plain)
        searching = run("search", *photos, "--text", "a cat", cache=empty_store(scratch / str(attempt)))
        wall, cpu = classifying.seconds / searching.seconds, classifying.cpu_seconds / searching.cpu_seconds
        print(
            f"a first search of {len(photos)} photos has {wall:.2f}x the speed of classifying, {cpu:.2f}x by CPU time"
        )


def scale(photos: list[str], scratch: Path, counts: list[int]) -> None:
    cache, chance = empty_store(scratch / "cache"), np.random.default_rng(0)
    settings = load_settings(model=ZERO_SHOT_MODEL, embedding=True, cache_dir=cache)
    wholes = [Image.open(path).convert("RGB").resize((96, 96)) for path in photos]

    def made_up(sources: Iterator[Source], _: int) -> Iterator[Sight]:
        for source in sources:
            yield Sight(np.asarray(Image.open(str(source.name))), chance.standard_normal(768, np.float32))

    written, path = 0, Path()
    print("| Photos | Search | Seconds | CPU seconds | Peak MB |\n| --- | --- | --- | --- | --- |")
    for count in counts:
        for number in range(written, count):
            (folder := scratch / "photos" / str(number // 500)).mkdir(parents=True, exist_ok=True)
            if number % 6 == 5:
                Image.open(path).save(folder / f"{number}.jpg", quality=95)
            else:
                box = (*chance.integers(0, 32, 2), *chance.integers(64, 96, 2))
                crop = wholes[number % len(wholes)].crop(box).resize((16, 16), Image.Resampling.BOX)
                crop.save(path := folder / f"{number}.jpg")
        written = count
        time.sleep(0.1)  # The store does not trust the times of a file that has only just been written.
        library = Library(settings, [str(scratch / "photos")], JobOptions(), JobObserver())
        with_store(settings, model_for_search(settings), partial(library.index, see=made_up))
        for query in (["--text", "a cat"], ["--like", path], ["--duplicates"]):
            runs = [run("search", scratch / "photos", *query, cache=cache)[:3] for _ in range(3)]
            seconds, cpu_seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
            print(f"| {count:,} | `{query[0]}` | {seconds:.1f} | {cpu_seconds:.1f} | {megabytes:.0f} |", flush=True)
    print(f"the store takes {sum(file.stat().st_size for file in cache.glob('embeddings/*')) / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["words", "reference", "copies", "indexing", "scale"])
    parser.add_argument("photos")
    parser.add_argument("shots", type=Path, nargs="?")
    parser.add_argument("--every", type=int, default=2, help="take every Nth photo")
    parser.add_argument("--start", type=int, default=0, help="leave out this many photos first")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    if options.what == "copies" and not options.shots:
        parser.error("copies needs SHOTS")
    photos = list(walk([options.photos]))[options.start :: options.every]
    with tempfile.TemporaryDirectory() as scratch:
        measures: dict[str, Callable[[], object]] = {
            "words": lambda: words(photos),
            "reference": lambda: reference(photos),
            "copies": lambda: copies(photos, options.shots, Path(scratch)),
            "indexing": lambda: indexing(photos, Path(scratch)),
            "scale": lambda: scale(photos, Path(scratch), options.counts),
        }
        measures[options.what]()


if __name__ == "__main__":
    main()
