"""How a folder job's time and memory grow with the number of files.

    python benchmarks/collection_scaling.py

The model is tiny, so that the job's own work shows. It needs the parquet extra.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_model(path: Path, classes: int = 1000) -> None:
    import numpy as np
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    weights = numpy_helper.from_array(np.random.default_rng(0).normal(size=(3, classes)).astype(np.float32), "weights")
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0),
            helper.make_node("MatMul", ["means", "weights"], ["logits"]),
        ],
        "tiny",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, 16, 16])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", classes])],
        [weights],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def write_photos(folder: Path, count: int) -> None:
    """All in one folder, which is the worst case for memory. Hard links keep it small on disk."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.new("RGB", (32, 32), "teal").save(buffer, "JPEG")
    folder.mkdir()
    for number in range(count):
        path = folder / f"IMG_{number:07}.jpg"
        if number % 10_000:
            path.hardlink_to(folder / f"IMG_{number - number % 10_000:07}.jpg")
        else:
            path.write_bytes(buffer.getvalue())


def measure(scratch: Path, count: int, suffix: str, flag: str) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of the real command."""
    output = f"{count}.{suffix}"
    command = [sys.executable, *f"-m onnx_classify {count} -m tiny.onnx --providers cpu -o {output} {flag}".split()]
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=scratch, stderr=subprocess.PIPE, text=True) as process:
        summary = process.stderr.read() if process.stderr else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status or f"{output} has {count:,} rows" not in summary:
        raise SystemExit(summary)
    return time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, nargs=2, default=(20_000, 200_000), metavar=("FEW", "MANY"))
    few, many = parser.parse_args().files
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_model(scratch / "tiny.onnx")
        for count in (few, many):
            write_photos(scratch / str(count), count)
        print(f"| run | seconds, {few:,} | {many:,} | peak MB, {few:,} | {many:,} |\n{'| --- ' * 5}|")
        for suffix in ("csv", "jsonl", "parquet"):
            for title, flag in ((suffix, "--overwrite"), (f"{suffix}, --resume when finished", "--resume")):
                small, large = (measure(scratch, count, suffix, flag) for count in (few, many))
                print(f"| {title} | {small[0]:.1f} | {large[0]:.1f} | {small[1]:.0f} | {large[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
