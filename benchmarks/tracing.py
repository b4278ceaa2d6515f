"""What traces cost an HTTP process for each request, with a tiny model and a receiver on loopback.

Each turn starts a new server, since two of the same kind can differ by more than a small cost. Needs the otel extra.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

from collection_scaling import write_model, write_photos
from served import served

CONNECTIONS = 16


class Receiver(BaseHTTPRequestHandler):
    received_bytes = 0

    def do_POST(self) -> None:
        Receiver.received_bytes += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Quiet."""


def microseconds(model: Path, photo: bytes, variables: dict[str, str], count: int) -> float:
    """The HTTP process's CPU time for a request."""
    before = Receiver.received_bytes
    with mock.patch.dict(os.environ, variables), served("-m", str(model), "--workers", "1") as server:
        [process] = server.processes("http")
        asyncio.run(server.post_all([photo] * (count // 10), CONNECTIONS))
        start = sum(process.cpu_times()[:2])
        statuses = asyncio.run(server.post_all([photo] * count, CONNECTIONS))
        spent = float(sum(process.cpu_times()[:2]) - start)
    if statuses != {200: count} or (Receiver.received_bytes > before) != bool(variables):
        raise SystemExit(f"the replies were {dict(statuses)}, with {Receiver.received_bytes - before} bytes of traces")
    return spent / count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        write_model(model := Path(scratch, "tiny.onnx"))
        write_photos(photos := Path(scratch, "photos"), 1)
        photo = next(photos.iterdir()).read_bytes()
        every = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}"}
        sampled = every | {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
        kinds = {"off": {}, "1 in 100": sampled, "every request": every}
        rounds = [
            [microseconds(model, photo, variables, arguments.requests) for variables in kinds.values()]
            for _ in range(arguments.rounds)
        ]
    for place, kind in enumerate(kinds):
        cost = statistics.median(costs[place] for costs in rounds)
        ratio = statistics.median(costs[place] / costs[0] for costs in rounds)
        print(f"{kind}: {cost:.0f} microseconds a request, {ratio:.2f}x")


if __name__ == "__main__":
    main()
