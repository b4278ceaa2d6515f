"""Timing a job over a large folder from outside, by watching its output grow."""

import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from .servers import OURS, PEERS, Knobs, peer_environment


class FolderRun(NamedTuple):
    rate: float
    """Images a second after the first tenth."""
    start_seconds: float
    """Until the first row."""
    top_classes: dict[str, int]


def make_folder(photos: list[Path], count: int, folder: Path) -> Path:
    """Hard links, so that the page cache serves every system alike. None of them notices a repeated file."""
    for index in range(count):
        copy, photo = divmod(index, len(photos))
        name = photos[photo].name
        (folder / f"{copy:05}").mkdir(parents=True, exist_ok=True)
        if copy:
            os.link(folder / "00000" / name, folder / f"{copy:05}" / name)
        else:
            shutil.copyfile(photos[photo], folder / "00000" / name)
    return folder


def run_folder(system: str, knobs: Knobs, weights: str, folder: Path, count: int) -> FolderRun:
    output = folder.with_suffix(".csv")
    ours = ["-m", "app", str(folder), "-o", str(output)]
    peer = [str(PEERS / "with_dataloader.py"), weights, str(folder), str(output)]
    start, rows, offset = time.monotonic(), -1, 0
    progress: list[tuple[float, int]] = []
    with subprocess.Popen([sys.executable, *(ours if system == OURS else peer)], env=peer_environment(knobs)) as job:
        ended = False
        while not ended:
            ended = job.poll() is not None
            time.sleep(0.02)
            if output.exists() and output.stat().st_size > offset:
                with output.open("rb") as file:
                    file.seek(offset)
                    rows += file.read().count(b"\n")
                    offset = file.tell()
                if rows > 0:
                    progress.append((time.monotonic() - start, rows))
    if job.returncode or rows != count:
        raise RuntimeError(f"{system} wrote {rows} of {count} rows, and ended with status {job.returncode}")
    with output.open(newline="", encoding="utf-8-sig") as table:
        top_classes = {os.path.basename(row["source"]): int(row["index_1"]) for row in csv.DictReader(table)}
    for leftover in output.parent.glob(f"{output.name}*"):
        leftover.unlink()
    warm_at, warm_rows = next(point for point in progress if point[1] >= count // 10)
    return FolderRun((count - warm_rows) / (progress[-1][0] - warm_at), progress[0][0], top_classes)
