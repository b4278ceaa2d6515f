"""Real Ray clusters, on loopback."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ..serving.volume import RED_PHOTO, Volume
from ..support import RED, as_flags, run_classify, solid_image
from .collection import make_photos, read_answers, running, wait_for_rows, write_archive
from .test_collections import MEMBERS, write_frames

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HEAD = """
import sys
from onnx_classify.jobs.ray.cluster import connect
with connect("local"):
    print(sys.modules["ray"].get_runtime_context().gcs_address, file=sys.__stdout__, flush=True)
    sys.stdin.read()
"""
SWAP_ON_CONNECTING = """
import os
from onnx_classify.cli.main import main
from onnx_classify.jobs.ray import cluster
def connect(address, real=cluster.connect):
    os.symlink("german", "..new")
    os.replace("..new", "..data")
    return real(address)
cluster.connect = connect
main()
"""


@pytest.fixture(autouse=True)
def _ray_stays_on_this_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path / "cache"))


def sockets_of(process):
    with contextlib.suppress(psutil.Error):
        yield from process.net_connections()


def readers_of(pipe, job):
    """Each of the job's workers that gets stuck reading `pipe`, and so is sure to be in the middle of a task."""
    writer = None
    try:
        while True:
            assert job.poll() is None, job.stderr.read()
            with contextlib.suppress(OSError):
                writer = writer or os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
            for worker in psutil.Process(job.pid).children(recursive=True):
                with contextlib.suppress(OSError):
                    if any(os.readlink(link) == str(pipe) for link in Path(f"/proc/{worker.pid}/fd").iterdir()):
                        yield worker
            time.sleep(0.1)
    finally:
        if writer:
            os.close(writer)


def test_a_killed_worker_changes_no_row(tmp_path, colour_model):
    make_photos(tmp_path / "photos", 1500)
    (tmp_path / "photos" / "00700 caf\udce9.jpg").write_bytes(b"not a photo")
    os.mkfifo(pipe := tmp_path / "pipe.jpg")
    arguments = [tmp_path / "photos", pipe, tmp_path / "photos", *as_flags(colour_model), "--logits", "-o"]
    with running("--ray", *arguments, tmp_path / "ray.jsonl") as job:
        wait_for_rows(tmp_path / "ray.jsonl", job)
        with contextlib.closing(readers_of(pipe, job)) as readers:
            worker = next(readers)
            cluster = psutil.Process(job.pid).children(recursive=True)
            listening = {socket.laddr.ip for process in cluster for socket in sockets_of(process)}
            commands = [" ".join(process.cmdline()) for process in cluster if process.is_running()]
            pipe.unlink()
            pipe.write_bytes(solid_image(RED))
            worker.kill()
            worker.wait()
        printed, message = job.communicate()
    assert (job.returncode, printed) == (1, ""), message
    assert run_classify(*arguments, tmp_path / "single.jsonl").returncode == 1
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "single.jsonl").read_bytes()
    assert len(read_answers(tmp_path / "ray.jsonl")) == 3003
    assert listening
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard.py" in command for command in commands)  # it would call the cloud metadata addresses
    psutil.wait_procs(cluster, timeout=10)
    assert [process for process in cluster if process.is_running() and process.status() != "zombie"] == []


def test_an_image_that_kills_every_worker_stops_the_job(tmp_path, colour_model):
    os.mkfifo(pipe := tmp_path / "pipe.jpg")
    with running(pipe, *as_flags(colour_model), "-o", tmp_path / "results.csv", "--ray") as job:
        with contextlib.closing(readers_of(pipe, job)) as readers:
            for _ in range(5):
                worker = next(readers)
                worker.kill()
                worker.wait()
        message = job.communicate()[1]
    assert (job.returncode, read_answers(tmp_path / "results.csv")) == (2, [])
    assert f"5 workers in a row died on the images from '{pipe}'" in message
    assert "Traceback" not in message


def test_a_running_cluster_resumes_a_local_run_over_relative_and_store_paths(tmp_path, colour_model, bucket):
    make_photos(tmp_path / "photos", 3)
    bucket.put("photos/a b.jpg", solid_image(RED))
    options = {"cwd": tmp_path, "env": bucket.env}
    arguments = [*as_flags(colour_model), "-o", "results.parquet", "--resume"]
    assert run_classify("photos/00001.jpg", *arguments, **options).returncode == 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], env={**os.environ, **bucket.env}, **pipes) as head:
        ray = ["--ray", head.stdout.readline().strip()]
        done = run_classify("photos", bucket.url, *arguments, *ray, "--save-input", "seen", **options)
        refused = run_classify("photos", *as_flags(colour_model), *ray, "--providers", "openvino", **options)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert read_answers(tmp_path / "results.parquet") == [
        ("photos/00001.jpg", "green"),
        ("photos/00000.jpg", "red"),
        ("photos/00002.jpg", "blue"),
        ("s3://bucket/photos/a b.jpg", "red"),
    ]
    assert len(os.listdir(tmp_path / "seen")) == 3
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert "error: on a Ray worker: no listed provider can run colour" in refused.stderr


def test_a_cluster_with_a_gpu_runs_the_job(tmp_path, colour_model):
    photos = make_photos(tmp_path / "photos", 9)
    # The GPU is only declared, so the worker that holds it steps down to the CPU.
    options = {"cwd": tmp_path, "env": {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}}
    arguments = [tmp_path / "photos", *as_flags(colour_model), "--providers", "cuda,cpu", "--logits", "--ray"]
    done = run_classify(*arguments, "-o", "results.parquet", **options)
    assert done.returncode == 0, done.stderr
    assert read_answers(tmp_path / "results.parquet") == photos


def test_archives_frames_and_sorting_give_what_they_give_without_ray(colour_model, tmp_path):
    write_frames(tmp_path / "a.gif")
    write_archive(tmp_path / "a.tar.gz", [("a.gif", (tmp_path / "a.gif").read_bytes()), *MEMBERS])
    for name, *options in (["alone"], ["ray", "--ray"]):
        options += ["--all-frames", "-o", f"{name}.csv", "--sort-into", name, *as_flags(colour_model)]
        assert run_classify("a.tar.gz", *options, cwd=tmp_path).returncode == 0
    assert read_answers(tmp_path / "ray.csv") == read_answers(tmp_path / "alone.csv")
    assert (len(read_answers(tmp_path / "ray.csv")), len([*(tmp_path / "ray").glob("*/*")])) == (7, 5)


def test_weights_that_are_replaced_while_ray_starts_do_not_get_the_old_labels(tmp_path):
    (tmp_path / "red.jpg").write_bytes(RED_PHOTO)
    command = [sys.executable, "-c", SWAP_ON_CONNECTING, "--ray", "red.jpg", *Volume(tmp_path).flags, "-o", "out.csv"]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (job.returncode, "has changed since it was loaded" in job.stderr) == (2, True), job.stderr
