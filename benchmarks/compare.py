"""onnx-classify against FastAPI, LitServe, mosec and a PyTorch DataLoader: one host, one run, one model.

    pip install -r benchmarks/requirements.txt    # and wrk, from the system's packages
    python benchmarks/compare.py PHOTOS REFERENCE.json --output results/

REFERENCE.json maps each photo's name to the publisher's `top5` and `scores`.
"""

import argparse
import importlib.metadata
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from comparison import report
from comparison.folders import make_folder, run_folder
from comparison.servers import OURS, OURS_WITHOUT_HARDWARE, Knobs, Load, running
from mosaics import make_mosaics

from app.config.settings import DEFAULT_MODEL
from app.system.host import available_cpus

CPUS = available_cpus()
DATALOADERS = {"DataLoader, Pillow": 1, "DataLoader, OpenCV": 0}
# The first of each was the best on 16 cores. --tune tries them all.
CANDIDATES: dict[str, list[Knobs]] = {
    OURS: [{}],
    OURS_WITHOUT_HARDWARE: [{}],
    "mosec": [
        {"decoders": max(1, CPUS * share // 16), "models": models}
        for share, models in ((13, 3), (12, 2), (10, 4), (14, 1))
    ],
    "LitServe": [
        {"workers": max(1, CPUS * share // 16), "threads": threads, "servers": max(1, CPUS // 4), "fast_queue": fast}
        for share, threads, fast in ((4, 4, 1), (4, 4, 0), (8, 2, 1))
    ],
    "FastAPI": [{}],
    **{name: [{"workers": max(1, CPUS - 1), "pillow": pillow}] for name, pillow in DATALOADERS.items()},
}
GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
TIE = 0.02
LEAST_AGREEMENT = 0.95
LARGE_CONNECTIONS = 64
WARM_UP_SECONDS = 2


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.idle_gb = gpu_memory_gb()
        reference = json.loads(options.reference.read_text())
        self.photos = [options.photos / name for name in sorted(reference)]
        self.expected = {name: r["top5"][0] for name, r in reference.items() if r["scores"][0] - r["scores"][1] > TIE}
        self.mosaics = [scratch / f"mosaic{index}.jpg" for index in range(8)]
        for path, data in zip(self.mosaics, make_mosaics(self.photos[:200], len(self.mosaics)), strict=True):
            path.write_bytes(data)

    def agreement(self, system: str, top_classes: dict[str, int]) -> float:
        share = statistics.mean(top_classes[name] == index for name, index in self.expected.items())
        if share < LEAST_AGREEMENT:
            raise RuntimeError(
                f"only {share:.1%} of {system}'s answers are the publisher's, so its speed means nothing"
            )
        return float(share)

    def best_knobs(self, system: str) -> Knobs:
        candidates = CANDIDATES[system]
        if not self.options.tune or len(candidates) == 1:
            return candidates[0]
        rates = []
        for knobs in candidates:
            with running(system, knobs, self.photos[0]) as server:
                server.load(self.photos, 256, 1)
                rates.append(server.load(self.photos, 256, self.options.seconds).rate)
            print(f"{system} with {knobs}: {rates[-1]:,.0f}/s", file=sys.stderr)
        return candidates[rates.index(max(rates))]

    def measure_server(self, system: str) -> dict[str, Any]:
        knobs, seconds = self.best_knobs(system), self.options.seconds
        cases = {
            "256": (self.photos, 256, seconds),
            "1024": (self.photos, 1024, seconds),
            "1": (self.photos, 1, max(1, seconds // 2)),
            "large": (self.mosaics, LARGE_CONNECTIONS, seconds),
        }
        with running(system, knobs, self.photos[0]) as server:
            found: dict[str, Any] = {"knobs": knobs, "ready_seconds": server.ready_seconds}
            # Under load, so that the answers come the way that the timed ones will.
            with ThreadPoolExecutor(1) as pool:
                warm_up = pool.submit(server.load, self.photos, 256, WARM_UP_SECONDS)
                found["agreement"] = self.agreement(system, server.top_classes(self.photos))
                warm_up.result()
            for name, case in cases.items():
                loads = [server.load(*case) for _ in range(self.options.repeats)]
                print(f"{system}, {name}: {loads}", file=sys.stderr)
                found[name] = Load(*map(statistics.median_low, zip(*loads, strict=True)))._asdict()
                found[name]["failed"] = sum(load.failed for load in loads)
            # No pool here gives memory back, so the end is the peak.
            found["gpu_gb"] = gpu_memory_gb() - self.idle_gb
        time.sleep(1)  # the driver frees a killed process's memory a moment later
        return found

    def measure_folder(self, system: str) -> dict[str, Any]:
        knobs, count = self.best_knobs(system), self.options.files
        runs = [
            run_folder(system, knobs, self.options.weights, self.folder(count), count)
            for _ in range(self.options.repeats)
        ]
        print(f"{system}, folder: {[round(run.rate) for run in runs]}", file=sys.stderr)
        return {
            "knobs": knobs,
            "rate": statistics.median(run.rate for run in runs),
            "start": statistics.median(run.start_seconds for run in runs),
            "agreement": self.agreement(system, runs[-1].top_classes),
        }

    def folder(self, count: int) -> Path:
        folder = self.scratch / f"folder{count}"
        return folder if folder.exists() else make_folder(self.photos, count, folder)

    def measure_ceilings(self) -> Any:
        command = [sys.executable, "-m", "comparison.ceilings", str(self.options.photos.absolute())]
        return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent).splitlines()[-1])


def query_gpu(fields: str) -> str:
    try:
        return subprocess.check_output(
            ["nvidia-smi", "-i", GPU, f"--query-gpu={fields}", "--format=csv,noheader"], text=True
        )
    except FileNotFoundError:
        return "0"


def gpu_memory_gb() -> float:
    return int(query_gpu("memory.used").split()[0]) * 2**20 / 1e9


def describe_host() -> str:
    names = {
        "onnxruntime-gpu",
        "nvidia-nvimgcodec-cu13",
        "nvidia-nvjpeg",
        "nvidia-cudnn-cu13",
        "mosec",
        "litserve",
        "fastapi",
        "torch",
    }
    versions = {found.name: found.version for found in importlib.metadata.distributions() if found.name in names}
    listed = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    return f"{query_gpu('name,driver_version').strip()}; {CPUS} CPUs; {listed}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--output", type=Path, required=True, help="a folder for results.json and chart.png")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a transformers repository, or a folder that holds one")
    parser.add_argument("--providers", default="cuda")
    parser.add_argument("--servers", nargs="*", default=[OURS, OURS_WITHOUT_HARDWARE, "mosec", "LitServe", "FastAPI"])
    parser.add_argument("--folders", nargs="*", default=[OURS, *DATALOADERS])
    parser.add_argument("--seconds", type=int, default=3, help="for each load")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--files", type=int, default=100_000, help="in the folder")
    parser.add_argument("--tune", action="store_true", help="first find each peer's best worker counts on this host")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    options.weights = os.path.abspath(options.model) if os.path.exists(options.model) else options.model
    os.environ.update(CLASSIFY_MODEL=options.weights, CLASSIFY_PROVIDERS=options.providers)
    os.environ["CUDA_VISIBLE_DEVICES"] = GPU  # we would serve from every GPU, and the peers from one
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    subprocess.run([sys.executable, "-m", "app", "pull"], check=True, stdout=subprocess.DEVNULL)
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(options, Path(scratch))
        results: report.Results = {"host": describe_host(), "ceilings": comparison.measure_ceilings()}
        for kind, systems, measure in (
            ("servers", options.servers, comparison.measure_server),
            ("folders", options.folders, comparison.measure_folder),
        ):
            results[kind] = {}
            for system in systems:
                results[kind][system] = measure(system)
                (options.output / "results.json").write_text(json.dumps(results, indent=1))
    print(report.tables(results))
    report.chart(results, options.output / "chart.png")


if __name__ == "__main__":
    main()
