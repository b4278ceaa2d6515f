"""A folder through DALI and a fused ResNet-50, into a CSV without labels: `with_dali.py FOLDER OUTPUT`."""

import csv
import itertools
import os
import sys
from collections import deque
from typing import Any

import torch
from common import knob
from dali_resnet import FusedResNet, preprocess
from nvidia.dali import Pipeline, fn

BATCH = knob("batch")


def start_pipeline(paths: list[str]) -> Any:
    with Pipeline(BATCH, knob("threads"), device_id=0, prefetch_queue_depth=3) as pipeline:
        pipeline.set_outputs(preprocess(fn.readers.file(files=paths, prefetch_queue_depth=2)[0]))
    pipeline.build()
    return pipeline


def main(folder: str, output: str) -> None:
    paths = sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    batches = [paths[start : start + BATCH] for start in range(0, len(paths), BATCH)]
    # Each has its own reader and decoder, and takes every n-th batch.
    count = knob("pipelines")
    pipelines = [start_pipeline(list(itertools.chain(*batches[first::count]))) for first in range(count)]
    torch.backends.cudnn.benchmark = True
    model = FusedResNet(os.environ["CLASSIFY_MODEL"], [BATCH])
    running: deque[tuple[list[str], Any, Any, Any]] = deque()
    with open(output, "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["source", *(f"{column}_{rank}" for column in ("index", "score") for rank in range(1, 6))])

        def write_oldest() -> None:
            names, best, done, _ = running.popleft()
            done.synchronize()
            columns = zip(names, best[:, :5].int().tolist(), best[:, 5:].tolist(), strict=False)
            rows.writerows([name, *indices, *scores] for name, indices, scores in columns)
            file.flush()

        for names, pipeline in zip(batches, itertools.cycle(pipelines)):
            [images] = pipeline.run()
            best = model(images).to("cpu", non_blocking=True)
            running.append((names, best, torch.cuda.current_stream().record_event(), images))
            if len(running) > 1:  # so the GPU has a batch to run while rows are written
                write_oldest()
        write_oldest()


if __name__ == "__main__":
    main(*sys.argv[1:])
