"""Times each format but baseline JPEG: through /predict, and as a folder against plain Pillow processes.

python benchmarks/formats.py FOLDER_OF_JPEGS    # It needs wrk, from the system's packages.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil  # type: ignore[import-untyped, unused-ignore]
from comparison.folders import make_folder, run_folder
from comparison.other_formats import DEFAULT_FORMATS, FORMATS, HEIC, MIXED, pillow_rate, save_as
from comparison.servers import GPU, Server, started
from comparison.systems import OURS, System

BASELINE = "baseline"
# A folder must outlast the measurement even at this many times Pillow's speed.
MOST_GAIN, LEAST_FILES = 12, 300


def cpu_seconds(server: Server) -> Counter[str]:
    """Return the time of each kind of process."""
    seconds = Counter[str]()
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            role = next((role for role in ("http", "engine") if role in process.cmdline()), "decoders")
            seconds[role] += sum(process.cpu_times()[:2])
    return seconds


def measure_server(system: System, photos: dict[str, list[Path]], connections: int, seconds: int) -> None:
    with started(system) as server:
        server.wait_until_ready(photos[BASELINE][0])
        for kind, files in photos.items():
            server.load(files, connections, 2)  # The decoders' processes start meanwhile.
            before = cpu_seconds(server)
            load = server.load(files, connections, seconds)
            count = load.rate * seconds + connections  # wrk does not count those that are under way at its end.
            costs = [f"{role} {(used - before[role]) / count * 1000:.2f}" for role, used in cpu_seconds(server).items()]
            print(
                f"/predict, {kind}: {load.rate:,.0f}/s, p50 {load.p50_ms:.1f} ms, {load.failed} failed; "
                f"ms of CPU a file: {', '.join(costs)}",
                flush=True,
            )


def measure_folder(system: System, kind: str, photos: list[Path], scratch: Path, seconds: int) -> None:
    plain = pillow_rate(photos, seconds / 2)
    count = max(LEAST_FILES, int(plain * MOST_GAIN * (seconds + 1.5)))
    [rate] = run_folder(system, make_folder(photos, count, scratch / kind), 1, seconds).rates
    print(f"a folder, {kind}: {rate:,.1f}/s; plain Pillow processes {plain:,.1f}/s; {rate / plain:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", help="a model folder, for a host that is offline")
    served, walked = ([kind for kind in DEFAULT_FORMATS if kind != other] for other in (HEIC, MIXED))
    parser.add_argument("--served", nargs="*", default=served, choices=FORMATS, help="the formats for /predict")
    parser.add_argument("--folders", nargs="*", default=walked, choices=FORMATS, help="the formats for folders")
    parser.add_argument("--saved", type=Path, help="a folder that keeps the photos in each format for the next run")
    parser.add_argument("--connections", type=int, default=256)
    parser.add_argument("--seconds", type=int, default=2, help="for each measurement")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = GPU
    model = ("--model", options.model) if options.model else ()
    system = System(OURS, {}, sorted(os.sched_getaffinity(0)), sys.executable, model)
    jpegs = sorted(path for path in options.photos.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        saved = options.saved or scratch / "saved"
        if options.served:
            photos = {BASELINE: jpegs} | {kind: save_as(kind, jpegs, saved) for kind in options.served}
            measure_server(system, photos, options.connections, options.seconds)
        for kind in options.folders:
            measure_folder(system, kind, save_as(kind, jpegs, saved), scratch, options.seconds)


if __name__ == "__main__":
    main()
