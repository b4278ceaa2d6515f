"""Measures video against its baselines, each in the same run.

    python benchmarks/video.py files     1080p H.264 with a tiny model, against the `ffmpeg` program
    python benchmarks/video.py many      16 files, every frame, against a plain loop and against decoding alone
    python benchmarks/video.py memory    the peak for 1 minute of video, and for 60
    python benchmarks/video.py live      the delay over RTSP, with a model at half the camera's rate; needs `mediamtx`

It needs the video extra, and makes its own clips by panning over a sample photo. `many` is meant for a GPU host.
"""

import argparse
import collections
import contextlib
import itertools
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from onnx_classify import Classifier
from onnx_classify.config.settings_loader import load_settings
from onnx_classify.engine.items import Answer
from onnx_classify.footage.live import classify_live
from onnx_classify.models.model_loader import load_model
from onnx_classify.sources.video.sampling import Sampling

RATE, LOOP_SECONDS, FILES, LIVE_RATE = 30, 2, 16, 15
PLAIN_PROVIDERS, PLAIN_SECONDS = ("CUDAExecutionProvider", "CPUExecutionProvider"), 3
DIGITS = np.array([1, 16, 256])
PHOTO = Path(__file__).parents[1] / "samples" / "coffee.jpg"
CLASSIFY = [sys.executable, "-m", "onnx_classify"]
Command = Sequence[str | Path]


def write_clip(path: Path, seconds: int, size: tuple[int, int] = (1920, 1080)) -> Path:
    """Encode a few seconds with a key frame in each, and repeat their packets up to the length."""
    photo = cv2.imread(str(PHOTO))
    assert photo is not None
    picture = cv2.add(cv2.resize(photo, size), np.random.default_rng(0).integers(12, size=(*size[::-1], 3), dtype="u1"))
    with av.open(str(loop := path.with_suffix(".loop.mp4")), "w") as output:
        stream = output.add_stream(
            "libx264", RATE, {"preset": "veryfast", "g": str(RATE), "b": str(4 * size[0] * size[1])}
        )
        stream.codec_context.width, stream.codec_context.height = size
        for number in range(RATE * LOOP_SECONDS):
            moved = np.roll(np.asarray(picture, np.uint8), 3 * number, 1)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(moved, "bgr24")))
        output.mux(stream.encode())
    with av.open(str(path), "w") as output, av.open(str(loop)) as source:
        copy = output.add_stream_from_template(source.streams.video[0])
        for start in range(0, seconds, LOOP_SECONDS):
            source.seek(0)
            for packet in source.demux():
                if packet.pts is not None and packet.dts is not None and packet.time_base:
                    shift = int(start / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, copy
                    output.mux(packet)
    return path


def write_tiny_model(folder: Path) -> list[str]:
    """Return the options for a model that only averages each channel."""
    node = helper.make_node("ReduceMean", ["input"], ["logits"], axes=[2, 3], keepdims=0)
    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["n", 3, 224, 224])
    graph = helper.make_graph([node], "tiny", [image], [helper.make_tensor_value_info("logits", 1, ["n", 3])])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "tiny.onnx")
    return ["-m", str(folder / "tiny.onnx"), "--recipe", "imagenet", "--providers", "cpu"]


def run(command: Command) -> tuple[float, float, float]:
    """Return a command's wall time, its CPU time and its peak memory in MiB."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def files(folder: Path, options: argparse.Namespace) -> None:
    clip, model = write_clip(folder / "clip.mp4", options.seconds or 120), write_tiny_model(folder)
    commands: dict[str, Command] = {
        "ffmpeg -vf fps=1": ["ffmpeg", "-nostdin", "-i", clip, "-vf", "fps=1", "-f", "null", "-"],
        **{f"classify --every {every}": [*CLASSIFY, clip, "--every", every, *model] for every in ("1", "0.7", "10")},
    }
    rounds = [{name: run(command) for name, command in commands.items()} for _ in range(options.rounds)]
    times = {name: np.median([each[name] for each in rounds], axis=0) for name in commands}
    for name, (wall, cpu, _) in times.items():
        base_wall, base_cpu, _ = times["ffmpeg -vf fps=1"]
        print(f"{name:22} {wall:6.1f} s, {base_wall / wall:5.2f}x; CPU {cpu:6.1f} s, {base_cpu / cpu:5.2f}x")


def decode_only(path: Path) -> tuple[float, float]:
    with av.open(str(path)) as container:
        started = time.monotonic()
        collections.deque(container.decode(video=0), 0)
        return started, time.monotonic()


def decoding_alone(paths: Sequence[Path], frames: int) -> tuple[float, str]:
    with ProcessPoolExecutor(FILES) as pool:
        list(pool.map(time.sleep, [0.2] * FILES))  # This starts every process.
        starts, ends = zip(*pool.map(decode_only, paths), strict=True)
    return frames / (max(ends) - min(starts)), "the CPU"


def classify_all(paths: Sequence[Path], frames: int, model: str | None) -> tuple[float, str]:
    """Time a job from the row of a photo, which follows a small clip that warms it up, to its last row."""
    small, before = write_clip(paths[0].with_name("small.mp4"), LOOP_SECONDS, (320, 240)), RATE * LOOP_SECONDS
    command: Command = [*CLASSIFY, small, PHOTO, *paths, "--all-frames", "--json", *(["-m", model] if model else [])]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        times, rows = zip(*((time.monotonic(), row) for row in job.stdout or ()), strict=True)
    if job.returncode or len(rows) != before + 1 + frames:
        sys.exit(f"classify gave {len(rows):,} rows for {frames:,} frames, and status {job.returncode}")
    return frames / (times[-1] - times[before]), " and ".join({json.loads(row)["provider"] for row in rows})


def plain_loop(paths: Sequence[Path], model: str | None) -> tuple[float, str]:
    """Time a few seconds of the loop, after its first frames."""
    settings = load_settings(None, model=model)
    providers = [name for name in PLAIN_PROVIDERS if name in onnxruntime.get_available_providers()]
    if len(providers) > 1:
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(load_model(settings.models[0], settings.cache_dir).path, providers=providers)
    name, times = session.get_inputs()[0].name, list[float]()
    for path in paths:
        capture = cv2.VideoCapture(str(path))
        while (len(times) <= RATE or times[-1] - times[RATE] < PLAIN_SECONDS) and (grabbed := capture.read())[0]:
            session.run(None, {name: cv2.dnn.blobFromImage(grabbed[1], 1 / 255, (224, 224), swapRB=True)})
            times.append(time.monotonic())
    return (len(times) - RATE - 1) / (times[-1] - times[RATE]), session.get_providers()[0]


def many(folder: Path, options: argparse.Namespace) -> None:
    seconds = LOOP_SECONDS * math.ceil((options.seconds or 30) / LOOP_SECONDS)
    clip, frames = write_clip(folder / "clip.mp4", seconds), FILES * RATE * seconds
    paths = [folder / f"{number}.mp4" for number in range(FILES)]
    for path in paths:
        os.link(clip, path)
    contestants: dict[str, Callable[[], tuple[float, str]]] = {
        "classify --all-frames": lambda: classify_all(paths, frames, options.model),
        f"{FILES} PyAV processes": lambda: decoding_alone(paths, frames),
        "OpenCV and ONNX Runtime": lambda: plain_loop(paths, options.model),
    }
    ours = 0.0
    for name, contestant in contestants.items():
        rate, provider = contestant()
        ours = ours or rate
        print(f"{name:24} {rate:8,.0f} frames/s on {provider}; classify is {ours / rate:.2f}x", flush=True)


def memory(folder: Path, options: argparse.Namespace) -> None:
    model = write_tiny_model(folder)
    for suffix, minutes in itertools.product(("mp4", "mkv", "mts"), (1, 60)):
        with ProcessPoolExecutor(1) as pool:  # A child's peak counts its parent's, so the encoder must not raise ours.
            clip = pool.submit(write_clip, folder / f"{minutes}.{suffix}", 60 * minutes, (320, 240)).result()
        print(f"{clip.name:6}: {run([*CLASSIFY, clip, *model, '-o', f'{clip}.csv'])[2]:.0f} MiB", flush=True)


@contextlib.contextmanager
def rtsp_server(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "logLevel": "error", "paths": {"a": {}}}
    (folder / "rtsp.yml").write_text(json.dumps(settings | dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)))
    with subprocess.Popen(["mediamtx", "rtsp.yml"], cwd=folder) as server:
        try:
            time.sleep(2)
            yield f"rtsp://127.0.0.1:{port}/a"
        finally:
            server.kill()


def film(address: str, rate: float, sent: list[float], stop: threading.Event) -> None:
    """Publish frames whose colour spells their number, and note when each is taken."""
    with av.open(address, "w", "rtsp", {"rtsp_transport": "tcp"}) as output:
        encoding = {"preset": "ultrafast", "tune": "zerolatency", "g": str(math.ceil(rate))}
        stream = output.add_stream("libx264", Fraction(rate).limit_denominator(10), encoding)
        stream.codec_context.width, stream.codec_context.height, started = 640, 360, time.monotonic()
        while not stop.wait(started + len(sent) / rate - time.monotonic()):
            colour = 16 * (len(sent) // DIGITS % 16) + 8
            frame = av.VideoFrame.from_ndarray(np.full((360, 640, 3), colour, np.uint8), "rgb24")
            frame.pts = len(sent)
            sent.append(time.monotonic())
            output.mux(stream.encode(frame))


def live(folder: Path, options: argparse.Namespace) -> None:
    """Without `--model`, a tiny one is held to a fixed time, which other work on the machine cannot change."""
    sent, delays, stop = list[float](), list[float](), threading.Event()
    model = options.model or write_tiny_model(folder)[1]
    with Classifier(model, recipe=None if options.model else "imagenet") as classifier, rtsp_server(folder) as address:
        picture = np.zeros((360, 640, 3), np.uint8)
        measured = statistics.median(timeit.repeat(lambda: classifier.classify(picture), number=1, repeat=30))
        inference = max(measured, 2 / LIVE_RATE)
        (camera := threading.Thread(target=film, args=(address, 2 / inference, sent, stop))).start()
        threading.Timer(1 + (options.seconds or 300), stop.set).start()
        time.sleep(1)
        task = classifier.video_task(Sampling(all_frames=True), None, keep_picture=True)
        for _, outcome in classify_live(task, [address], stop):
            if not isinstance(outcome, Answer):
                stop.set()
                raise outcome
            time.sleep(max(0, inference - outcome.decode_seconds - outcome.inference_seconds))
            number = len(sent) - 1 - (len(sent) - 1 - outcome.picture[99, 99] // 16 @ DIGITS) % 16**3
            delays.append((time.monotonic() - sent[number]) / inference)
        camera.join()
    print(f"an inference takes {1000 * inference:.0f} ms; {len(delays):,} of {len(sent):,} frames were classified")
    for number, part in enumerate(np.array_split(delays, 5), 1):
        print(f"fifth {number}: the delay is {np.median(part):.1f} inferences, and at most {part.max():.1f}")


def main() -> None:
    rows = {row.__name__: row for row in (files, many, memory, live)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row", choices=rows)
    parser.add_argument("--seconds", type=int, help="the length of the video")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", help="for many, in place of the default model, and for live")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows[options.row](Path(folder), options)


if __name__ == "__main__":
    main()
