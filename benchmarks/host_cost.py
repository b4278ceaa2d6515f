"""Measures the CPU time that the main process spends on each photo of a GPU's folder job, on a host with no GPU.

    python benchmarks/host_cost.py PHOTOS [--output rows.parquet --embedding]

The job is the real one, on hard links of PHOTOS, but kernels and copies do nothing and the model gives made-up outputs.
Start-up and listing the folder are left out.
"""

import argparse
import contextlib
import gc
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import onnx.parser

from onnx_classify.backends.cpu.cpu_backend import Cpu
from onnx_classify.backends.device_runner import DeviceOutput, DeviceRunner
from onnx_classify.backends.plan import Plan
from onnx_classify.config.settings_loader import load_settings
from onnx_classify.images.formats.jpeg import plain_header
from onnx_classify.jobs.job_options import JobOptions
from onnx_classify.jobs.pipeline import Job

BATCH, CLASSES, WIDTH = 128, 1000, 1280
MODEL = f"""
<ir_version: 8, opset_import: ["" : 17]>
model (float[images, 3, 224, 224] input) => (float[images, {CLASSES}] logits) {{
    pooled = GlobalAveragePool(input)  flat = Flatten(pooled)
    wide = MatMul(flat, first)  features = Relu(wide)  logits = Gemm(features, last)
}}
"""
OUTPUTS = np.random.default_rng(0).normal(size=WIDTH).astype(np.float32)


def nothing(*_: object, **__: object) -> int:
    return 0


def idle_gpu() -> tuple[Any, Any]:
    """Return stand-ins for CuPy and the driver. Waiting gives up the GIL, as it does on a GPU."""

    def memory(_: int) -> Any:
        return SimpleNamespace(ptr=1 << 46)

    def handle(**_: object) -> Any:
        return SimpleNamespace(ptr=0, synchronize=lambda: time.sleep(0.001))

    kernel = SimpleNamespace(kernel=SimpleNamespace(ptr=0), compile=nothing)
    cuda = SimpleNamespace(Stream=handle, Event=handle, alloc=memory, Memory=memory, alloc_pinned_memory=bytearray)
    cuda.Device, cuda.MemoryPool = lambda _: SimpleNamespace(use=nothing), lambda: SimpleNamespace(malloc=memory)
    cuda.runtime = SimpleNamespace(hostRegister=nothing, hostUnregister=nothing, CUDARuntimeError=RuntimeError)
    cuda.runtime.getDevice = cuda.runtime.deviceGetAttribute = nothing
    cupy = SimpleNamespace(cuda=cuda, RawKernel=lambda *_, **__: kernel, get_default_memory_pool=mock.Mock())
    cupy.RawModule = lambda **_: SimpleNamespace(get_function=lambda _: kernel)
    calls = ("cuCtxGetCurrent", "cuCtxSetCurrent", "cuEventRecord", "cuMemcpyAsync", "cuLaunchKernel")
    graphs = ("Create", "AddKernelNode", "InstantiateWithFlags", "Launch", "Destroy", "ExecDestroy")
    return cupy, SimpleNamespace(**dict.fromkeys([*calls, *(f"cuGraph{call}" for call in graphs)], nothing))


class IdleRunner(DeviceRunner):
    def __init__(self, plan: Plan) -> None:
        widths = dict.fromkeys(plan.spec.extra_outputs.values(), WIDTH) | {plan.spec.output.name: CLASSES}
        made = {name: DeviceOutput(SimpleNamespace(ptr=0), OUTPUTS.dtype, width) for name, width in widths.items()}
        model: Any = SimpleNamespace(layout="nhwc", input_type=np.dtype(np.float16), notes=[], can_change_threads=False)
        model.prepare, model.enqueue, model.close, model.why_no_cuda_graphs = lambda *_: made, nothing, nothing, None
        super().__init__(plan.but(tuned=True, on_gpu=True), lambda _: model)
        for slot, (name, width) in itertools.product(self._slots, widths.items()):
            slot.outputs[name] = np.tile(OUTPUTS[:width], (BATCH, 1))
        for slot in self._slots:
            for ranker in self._rankers(slot, made).values():
                ranker.ranked[:, 0], ranker.ranked.view(np.float64)[:, 1] = range(32), np.linspace(0.7, 0.001, 32)


def measure(photos: Path, model: Path, output: Path, embedding: bool) -> float:
    """Return the CPU seconds of one job."""
    spent, start = [], Job._start

    @contextlib.contextmanager
    def start_uncounted(job: Job, images: int) -> Iterator[Any]:
        with start(job, images) as executor:
            before = time.process_time()
            yield executor
            spent.append(time.process_time() - before)

    cupy, driver = idle_gpu()
    settings = load_settings(model=str(model), recipe="imagenet", providers=["cpu"], embedding=embedding)
    with (
        mock.patch.object(Job, "_start", start_uncounted),
        mock.patch.object(Cpu, "open", lambda _, plan: IdleRunner(plan)),
        mock.patch("onnx_classify.backends.device_runner.import_cupy", lambda _: cupy),
        mock.patch("onnx_classify.gpu.launching.load_driver", lambda: driver),
        mock.patch("onnx_classify.gpu.jpeg.cuda_decoder.check_against_cpu"),
        mock.patch("onnx_classify.engine.queues.Queues._cpu_has_work", lambda queues: bool(queues._cpu_only)),
        mock.patch("onnx_classify.classifier._CPUS_FOR_READERS", 1),
    ):
        if Job(settings, JobOptions(overwrite=True)).write([str(photos)], str(output)).any_failed:
            raise SystemExit("some photos failed")
        return sum(spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=30_000)
    parser.add_argument("--output", default="rows.csv")
    parser.add_argument("--embedding", action="store_true")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # The command does the same.
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        plain = [path for path in sorted(options.photos.iterdir()) if plain_header(path.read_bytes(), 1 << 30)]
        copies = [shutil.copy(path, scratch) for path in plain]
        (photos := scratch / "photos").mkdir()
        for number, copy in zip(range(options.count), itertools.cycle(copies)):
            os.link(copy, photos / f"IMG_{number:07}.jpg")
        model = onnx.parser.parse_model(MODEL)
        for name, shape in {"first": (3, WIDTH), "last": (WIDTH, CLASSES)}.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
        onnx.save(model, scratch / "model.onnx")
        runs = [measure(photos, scratch / "model.onnx", scratch / options.output, options.embedding) for _ in range(3)]
    print("microseconds a photo:", *(f"{seconds / options.count * 1e6:.1f}" for seconds in sorted(runs)))


if __name__ == "__main__":
    main()
