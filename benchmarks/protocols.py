"""gRPC beside REST, with Triton's own clients, for image files and for preprocessed tensors.

They take turns on one server. Its CPU time for an image is the fairer figure, since the clients share the CPUs.
"""

import argparse
import asyncio
import socket
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tritonclient.grpc.aio as grpc
import tritonclient.http.aio as rest
from onnx import TensorProto, helper
from served import Server, served

SAMPLE = Path(__file__).parents[1] / "samples" / "sample.jpg"
CALLERS = 16


def write_tiny_model(path: Path) -> None:
    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["n", 3, 224, 224])
    scores = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["n", 3])
    mean = helper.make_node("ReduceMean", ["input"], ["logits"], axes=[2, 3], keepdims=0)
    graph = helper.make_graph([mean], "tiny", [image], [scores])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


async def measure(
    server: Server, module: Any, port: int, payload: tuple[str, str, Any], count: int
) -> tuple[float, float]:
    """Images a second, and the server's CPU milliseconds for each."""
    name, datatype, values = payload
    given, remaining = module.InferInput(name, list(values.shape), datatype), iter(range(count))
    given.set_data_from_numpy(values)

    async def call() -> None:
        for _ in remaining:
            await client.infer("tiny", [given])

    def cpu_seconds() -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in server.processes()))

    async with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
        start, spent = time.perf_counter(), cpu_seconds()
        await asyncio.gather(*(call() for _ in range(CALLERS)))
        return count / (time.perf_counter() - start), 1000 * (cpu_seconds() - spent) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1500)
    count = parser.parse_args().requests
    with socket.create_server(("127.0.0.1", 0)) as free:
        grpc_port = free.getsockname()[1]
    payloads = {
        "JPEG": ("image", "BYTES", np.array([SAMPLE.read_bytes()], object)),
        "FP32 tensor": ("input", "FP32", np.random.default_rng(0).random((1, 3, 224, 224), np.float32)),
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_tiny_model(model := Path(scratch, "tiny.onnx"))
        with served("-m", str(model), "--recipe", "imagenet", "--grpc-port", str(grpc_port)) as server:
            print("| sent | REST, images/s | gRPC | gRPC / REST | server's CPU ms an image, REST | gRPC |")
            for title, payload in payloads.items():
                sides = ((rest, server.port), (grpc, grpc_port))
                rounds = [
                    [asyncio.run(measure(server, module, port, payload, count)) for module, port in sides]
                    for _ in range(4)
                ][1:]
                (rest_rate, rest_cpu), (grpc_rate, grpc_cpu) = np.median(rounds, axis=0)
                ratio = statistics.median(second[0] / first[0] for first, second in rounds)
                print(
                    f"| {title} | {rest_rate:.0f} | {grpc_rate:.0f} | {ratio:.2f} | {rest_cpu:.2f} | {grpc_cpu:.2f} |"
                )


if __name__ == "__main__":
    main()
