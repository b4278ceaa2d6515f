"""Measures /predict from one connection to a flood, and a form against a raw body on four cores. It needs wrk.

    python benchmarks/traffic.py PHOTOS [--model FOLDER] [--baseline CHECKOUT]

With a baseline, both servers are started together and take each load in turn. The mean batch, and the CPU time that
the engine and the HTTP processes spend on a request, show where the time goes.
"""

import argparse
import asyncio
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from served import Server, read_jpegs, served

_SCRIPT = Path(__file__).parent / "comparison" / "load.lua"
_BOUNDARY = b"-" * 24 + b"Xk3jH9sLq2mZ8vB1nC5tYw"
_CURL_FORM = (
    b'--%s\r\nContent-Disposition: form-data; name="file"; filename="photo.jpg"\r\nContent-Type: image/jpeg\r\n\r\n'
    b"%s\r\n--%s--\r\n"
)
_CHECKED_PHOTOS = 64
_BUSY_SECONDS = 120


class Bodies(NamedTuple):
    name: str
    content_type: str
    listing: Path


def write_bodies(folder: Path, name: str, content_type: str, bodies: Sequence[bytes]) -> Bodies:
    paths = [folder / f"{name}-{number}" for number in range(len(bodies))]
    for path, body in zip(paths, bodies, strict=True):
        path.write_bytes(body)
    (folder / name).write_text("".join(f"{path}\n" for path in paths))
    return Bodies(name, content_type, folder / name)


def pinned_to(cores: Sequence[int]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


@contextmanager
def started(checkouts: dict[str, Path], cores: Sequence[int], arguments: list[str]) -> Iterator[dict[str, Server]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(name: str) -> Server:
            (root := Path(folder, name)).mkdir()
            (root / "onnx_classify").symlink_to(checkouts[name].resolve() / "app")
            path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
            launcher = ["env", "--chdir", folder, f"PYTHONPATH={path}", *pinned_to(cores)]
            return stack.enter_context(served(*arguments, launcher=launcher))

        yield dict(zip(checkouts, pool.map(start, checkouts), strict=True))


def counters(server: Server) -> list[float]:
    images, batches = (asyncio.run(server.metric(f"batch_size_{part}")) for part in ("sum", "count"))
    seconds = [sum(sum(each.cpu_times()[:2]) for each in server.processes(role)) for role in ("engine", "http")]
    return [images, batches, *seconds]


def load(server: Server, bodies: Bodies, connections: int, seconds: int, cores: Sequence[int]) -> dict[str, float]:
    command = [*pinned_to(cores), "wrk", f"-t{min(connections, 3)}", f"-c{connections}", f"-d{seconds}s"]
    command += ["--timeout", "60s", "-s", str(_SCRIPT), f"http://127.0.0.1:{server.port}/predict"]
    before = counters(server)
    output = subprocess.check_output([*command, "--", bodies.listing, "Content-Type", bodies.content_type], text=True)
    images, batches, engine, http = (new - old for new, old in zip(counters(server), before, strict=True))
    costs = {"batch": images / batches, "engine_us": engine / images * 1e6, "http_us": http / images * 1e6}
    return {**json.loads(output.splitlines()[-1]), **costs}


async def count_same_answers(server: Server, photos: Sequence[bytes]) -> int:
    """Count the photos whose top class is the same when they come alone and when they come all at once."""

    async def top_class(photo: bytes) -> int:
        for _ in range(_BUSY_SECONDS):
            if (reply := await server.ask("/predict", photo)).status != 503:  # A CPU's queue cannot hold them all.
                return reply.top_class()
            await asyncio.sleep(1)
        raise SystemExit(f"the server has refused a photo for {_BUSY_SECONDS} s: {reply.body.decode()}")

    alone = [await top_class(photo) for photo in photos]
    together = await asyncio.gather(*map(top_class, photos))
    return sum(one == other for one, other in zip(alone, together, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", type=Path, help="a model folder, in place of the default model")
    parser.add_argument("--baseline", type=Path, help="another checkout of this project")
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--connections", type=int, nargs="+", default=[1, 32, 256, 1024])
    parser.add_argument("--turns", type=int, default=3, help="of a raw body and a form")
    options = parser.parse_args()
    checkouts = ({"baseline": options.baseline} if options.baseline else {}) | {"this": Path(__file__).parents[1]}
    arguments = ["--model", str(options.model.resolve())] if options.model else []
    photos, cores = read_jpegs(options.photos), sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        raw = write_bodies(Path(folder), "raw", "image/jpeg", photos)
        forms = [_CURL_FORM % (_BOUNDARY, photo, _BOUNDARY) for photo in photos]
        form = write_bodies(Path(folder), "form", f"multipart/form-data; boundary={_BOUNDARY.decode()}", forms)
        for own_cores, client_cores, loads in (
            (cores, cores, [(raw, connections) for connections in options.connections]),
            (cores[:4], cores[4:] or cores, [(raw, 256), (form, 256)] * options.turns),
        ):
            with started(checkouts, own_cores, arguments) as servers:
                for name, server in servers.items():
                    load(server, raw, 256, 1, client_cores)
                    same = asyncio.run(count_same_answers(server, checked := photos[:_CHECKED_PHOTOS]))
                    [model] = json.loads(asyncio.run(server.ask("/models")).body)["models"]
                    print(f"{name}: runs on {model['provider']} in {model['precision']}, decoded by {model['decoder']}")
                    print(f"{name}: {same} of {len(checked)} photos get one answer alone and together", flush=True)
                for bodies, connections in loads:
                    for name, server in servers.items():
                        found = load(server, bodies, connections, options.seconds, client_cores)
                        figures = "  ".join(f"{key} {value:.{2 * (value < 100)}f}" for key, value in found.items())
                        print(f"{len(own_cores)} cores {bodies.name:4} {connections:5} {name:8} {figures}", flush=True)


if __name__ == "__main__":
    main()
