"""onnx-classify against Triton with DALI, mosec and a DALI folder job: one host, one run, ResNet-50.

    pip install -r benchmarks/requirements.txt    # and wrk, from the system's packages
    python -m venv dali && dali/bin/pip install -r benchmarks/requirements-dali.txt
    python benchmarks/compare.py PHOTOS REFERENCE.json --dali-python dali/bin/python --output results/

REFERENCE.json maps each photo's name to the publisher's `top5` and `scores`.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from comparison import report
from comparison.folders import make_folder, run_folder
from comparison.other_formats import DEFAULT_FORMATS, FORMATS, HEIC, PROGRESSIVE, pillow_rate, save_as
from comparison.servers import GPU, Load, Server, gpu_memory_gb, query_gpu, started
from comparison.systems import FOLDER_JOBS, MOSEC, OURS, SERVERS, System, candidates
from huggingface_hub import snapshot_download
from mosaics import make_mosaics

from onnx_classify.config.settings import DEFAULT_MODEL

CORES = sorted(os.sched_getaffinity(0))
TIE = 0.02
LEAST_AGREEMENT = 0.95
SMALL, LARGE = "small photos", "12 megapixels"
# Each load is a kind of photo and a number of connections.
LOADS = [(SMALL, 256), (SMALL, 1024), (SMALL, 1), (LARGE, 64)]
# In this time buffers grow to fit, and decoding processes start.
_WARM_UP_SECONDS = 2

Row = dict[str, Any]


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        reference = json.loads(options.reference.read_text())
        self.expected = {name: r["top5"][0] for name, r in reference.items() if r["scores"][0] - r["scores"][1] > TIE}
        small = [options.photos / name for name in sorted(reference)]
        self.photos = {SMALL: small, LARGE: [scratch / f"mosaic{index}.jpg" for index in range(8)]}
        for path, data in zip(self.photos[LARGE], make_mosaics(small[:200], 8), strict=True):
            path.write_bytes(data)
        self.photos |= {kind: save_as(kind, small, scratch / "formats") for kind in options.formats}

    def agreement(self, system: System, top_classes: dict[str, int]) -> float:
        share = statistics.mean(top_classes[name] == index for name, index in self.expected.items())
        if share < LEAST_AGREEMENT:
            raise RuntimeError(f"only {share:.1%} of {system.name}'s answers are the publisher's")
        return float(share)

    def systems(self, name: str, cores: int, large: bool) -> list[System]:
        settings = candidates(name, cores, large)[: None if self.options.tune else 1]
        return [System(name, knobs, CORES[:cores], self.options.dali_python) for knobs in settings]

    def measure_servers(self, name: str, cores: int) -> Iterator[Row]:
        """Each load gets the settings that suit it best."""
        with ExitStack() as stack:
            idle_gb, start = gpu_memory_gb(), time.monotonic()
            servers: list[Server] = []
            suited = {large: self.systems(name, cores, large) for large in (False, True)}
            for system in (*suited[False], *suited[True]):
                if all(server.system != system for server in servers):
                    servers.append(stack.enter_context(started(system)))
            for server in servers:
                server.wait_until_ready(self.photos[SMALL][0])
            facts = {"ready_seconds": time.monotonic() - start} if len(servers) == 1 else {}
            # Under load, so that the answers come the way that the timed ones will.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(servers[0].load, self.photos[SMALL], 256, 1)
                facts["agreement"] = self.agreement(servers[0].system, servers[0].top_classes(self.photos[SMALL]))
            loads = LOADS if cores == len(CORES) else [LOADS[0], LOADS[-1]]
            kinds = [kind for kind in self.options.formats if is_served(kind, name)]
            for kind, connections in loads + [(kind, 256) for kind in kinds]:
                rivals = [server for server in servers if server.system in suited[kind == LARGE]]
                row = self.measure_load(rivals, kind, connections) | facts
                # No pool here gives memory back, so the last figure is the peak.
                yield row | ({"gpu_gb": gpu_memory_gb() - idle_gb} if len(servers) == 1 else {})
        time.sleep(0.5)  # The driver frees a killed process's memory a moment later.

    def measure_load(self, rivals: list[Server], kind: str, connections: int) -> Row:
        photos, seconds = self.photos[kind], 1 if connections == 1 else self.options.seconds
        for server in rivals[1:] if kind == SMALL else rivals:
            server.load(photos, connections, _WARM_UP_SECONDS)
        if len(rivals) > 1:
            rivals = sorted(rivals, key=lambda server: -server.load(photos, connections, seconds).rate)
        loads = [rivals[0].load(photos, connections, seconds) for _ in range(self.options.repeats)]
        middle = Load(*map(statistics.median_low, zip(*loads, strict=True)))
        found = middle._replace(failed=sum(load.failed for load in loads))._asdict()
        return describe(rivals[0].system, kind) | {"connections": connections, **found}

    def measure_folder(self, name: str, kind: str) -> Row:
        options, folder = self.options, self.scratch / kind
        if not folder.exists():
            make_folder(self.photos[kind], options.files // (10 if kind in (LARGE, HEIC) else 1), folder)
        systems = self.systems(name, len(CORES), kind == LARGE)
        runs = [run_folder(system, folder, options.repeats, options.seconds) for system in systems]
        system, run = max(zip(systems, runs, strict=True), key=lambda pair: statistics.median(pair[1].rates))
        row = describe(system, kind) | {"rate": statistics.median(run.rates), "ready_seconds": run.start_seconds}
        return row | ({"agreement": self.agreement(system, run.top_classes)} if kind == SMALL else {})

    def rows(self) -> Iterator[Row]:
        for cores in self.options.cores:
            for name in self.options.servers:
                yield from self.measure_servers(name, cores)
        for kind in (SMALL, LARGE):
            for name in self.options.folders:
                yield self.measure_folder(name, kind)
        for kind in self.options.formats if OURS in self.options.folders else ():
            yield self.measure_folder(OURS, kind)
            rates = [pillow_rate(self.photos[kind], self.options.seconds) for _ in range(self.options.repeats)]
            yield describe(System("Pillow processes, no model", {}, CORES, ""), kind) | {
                "rate": statistics.median(rates)
            }


def is_served(kind: str, server: str) -> bool:
    """Return whether to post this kind. mosec reads only JPEG here, DALI no AVIF, and HEIC is timed in folders."""
    return kind == PROGRESSIVE if server == MOSEC else kind != HEIC and (kind != "avif" or server == OURS)


def describe(system: System, kind: str) -> Row:
    return {"system": system.name, "knobs": system.knobs, "cores": len(system.cores), "photos": kind, "connections": 0}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--output", type=Path, required=True, help="a folder for results.json and chart.png")
    parser.add_argument("--dali-python", default=sys.executable, help="one that has requirements-dali.txt")
    parser.add_argument("--model", type=Path, help=f"a folder that holds the repository {DEFAULT_MODEL}")
    parser.add_argument("--servers", nargs="*", default=SERVERS, choices=SERVERS)
    parser.add_argument("--folders", nargs="*", default=FOLDER_JOBS, choices=FOLDER_JOBS)
    parser.add_argument("--formats", nargs="*", default=DEFAULT_FORMATS, choices=FORMATS, help="beside baseline JPEG")
    parser.add_argument("--cores", nargs="+", type=int, default=[len(CORES), 4], help="to pin each server to")
    parser.add_argument("--seconds", type=int, default=2, help="for each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--files", type=int, default=300_000, help="in the folder; a tenth as many of 12 megapixels")
    parser.add_argument("--tune", action="store_true", help="find each peer's best settings on this host")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    model = options.model or snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors"])
    # We would serve from every GPU, and the peers from one.
    os.environ.update(CLASSIFY_MODEL=os.path.abspath(model), CUDA_VISIBLE_DEVICES=GPU)
    os.environ.setdefault("CLASSIFY_PROVIDERS", "cuda")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    subprocess.run([sys.executable, "-m", "onnx_classify", "pull"], check=True, stdout=subprocess.DEVNULL)
    options.output.mkdir(parents=True, exist_ok=True)
    print(f"{query_gpu('name,driver_version')}; {len(CORES)} cores\n")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in Comparison(options, Path(scratch)).rows():
            print(row, file=sys.stderr)
            rows.append(row)
            (options.output / "results.json").write_text(json.dumps(rows, indent=1))
    print(report.table(rows))
    report.chart(rows, options.output / "chart.png")


if __name__ == "__main__":
    main()
