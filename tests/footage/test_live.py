"""Live streams, from a real RTSP server and from a pipe."""

import itertools
import json
import os
import shutil
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import click
import cv2
import pytest

from onnx_classify import Classifier, ClassifyError
from onnx_classify.footage.live import classify_live
from onnx_classify.sources.video import cameras
from onnx_classify.sources.video.piped import Pipe
from onnx_classify.sources.video.sampling import Sampling

from ..jobs.collection import read_table, running, wait_for_rows
from ..rtsp_camera import PASSWORD, Camera
from ..support import RED, as_flags, run_classify, solid_image
from ..video_files import painted


@pytest.fixture
def camera(tmp_path):
    if not shutil.which("mediamtx"):
        pytest.skip("needs mediamtx, an RTSP server")
    with Camera(tmp_path) as camera:
        camera.start()
        yield camera


@pytest.fixture
def classifier(colour_model):
    with Classifier(**colour_model) as classifier:
        yield classifier


def until(label, rows):
    taken = []
    for row in rows:
        taken.append(row)
        if row["predictions"][0]["label"] == label:
            return taken
    raise AssertionError(f"the stream ended before it showed {label}")


@pytest.mark.slow
def test_a_camera_is_joined_again_after_its_server_was_killed(camera, colour_model):
    with running(camera.address, "--json", "--every", 0.1, *as_flags(colour_model)) as process:
        printed = map(json.loads, process.stdout)
        rows = until("red", printed)
        camera.close()
        camera.letter = "b"
        camera.start()
        rows += until("blue", printed)
        process.send_signal(signal.SIGINT)
        rows += printed
        log = process.stderr.read()
        assert process.wait() == 0
    assert {row["source"] for row in rows} == {camera.shown_address}
    assert all(one["frame"] < two["frame"] and one["time"] <= two["time"] for one, two in itertools.pairwise(rows))
    assert (log.count(f"lost {camera.shown_address}"), log.count("is back"), PASSWORD in log) == (1, 1, False)


@pytest.mark.slow
def test_a_stalled_camera_is_joined_again(camera, classifier, monkeypatch):
    monkeypatch.setattr(cameras, "_STALL_SECONDS", 1)
    results = (each.to_dict() for each in classifier.classify_video(camera.address, all_frames=True))
    until("red", results)
    warnings = []

    def wake(message):
        warnings.append(message)
        camera.letter = "g"
        camera.server.send_signal(signal.SIGCONT)

    monkeypatch.setattr(cameras.logger, "warning", wake)
    camera.server.send_signal(signal.SIGSTOP)
    until("green", results)
    assert warnings[0].startswith(f"lost {camera.shown_address}")


@pytest.mark.slow
def test_two_streams_fill_one_table_which_ctrl_c_finishes(camera, colour_model, tmp_path):
    output, addresses = tmp_path / "out.parquet", [camera.address, f"{camera.address}?second"]
    with running(*addresses, "--all-frames", "-o", output, *as_flags(colour_model)) as process:
        wait_for_rows(output, process)
        while (
            len(
                {
                    line[:80].split('"')[3]
                    for line in (tmp_path / "out.parquet.partial.jsonl").read_text().splitlines()[:-1]
                }
            )
            < 2
        ):
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert len(Counter(row["source"] for row in read_table(output))) == 2
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.glob("out.*"))


@pytest.mark.slow
def test_a_wrong_password_is_an_error_that_does_not_show_it(camera, colour_model):
    done = run_classify(camera.address.replace(PASSWORD, "mistyped"), "--json", *as_flags(colour_model))
    assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (1, "unreadable")
    assert "mistyped" not in done.stdout + done.stderr


def test_a_slow_taker_gets_the_newest_frame_and_the_count_of_those_skipped(classifier, monkeypatch):
    allowed, asked, released = threading.Semaphore(1), threading.Semaphore(0), threading.Event()
    finished = threading.Event()

    class Webcam:  # No camera is attached where the tests run.
        def read(self):
            asked.release()
            if not finished.is_set():
                allowed.acquire()
            return True, painted("r")[0][..., ::-1]

        release = released.set

    monkeypatch.setattr(cv2, "VideoCapture", lambda number: Webcam())
    results = classifier.classify_video("camera:0", all_frames=True)
    first = next(results)
    allowed.release(9)
    for _ in range(11):
        asked.acquire()
    second = next(results)
    assert [(each.frame, each.skipped, each.predictions[0].label) for each in (first, second)] == [
        (0, 0, "red"),
        (9, 8, "red"),
    ]
    finished.set()
    allowed.release()
    results.close()
    assert released.wait(60)


@pytest.mark.slow
def test_a_pipe_that_keeps_us_waiting_is_live(classifier):
    reading, writing = os.pipe()
    (pipe := Pipe(reading)).keep_reading()
    stop = threading.Event()

    def film():
        with open(writing, "wb", buffering=0) as camera:
            while not stop.wait(0.03):
                camera.write(solid_image(RED))

    (thread := threading.Thread(target=film)).start()
    try:
        for frame, _ in classify_live(classifier.video_task(Sampling(), None), [pipe], stop):
            if frame.fields["skipped"]:
                break
            stop.wait(0.06)
    finally:
        stop.set()
        thread.join()
    assert frame.fields["time"] >= 1


@pytest.mark.slow
def test_a_pipe_that_pauses_once_loses_no_frame(classifier):
    reading, writing = os.pipe()
    (pipe := Pipe(reading)).keep_reading()
    with open(writing, "wb", buffering=0) as program:
        program.write(solid_image(RED) * 2)
        time.sleep(1.2)
        program.write(solid_image(RED) * 40)
    outcomes = classify_live(classifier.video_task(Sampling(), None), [pipe], threading.Event())
    assert [frame.number for frame, _ in outcomes] == list(range(42))


@pytest.mark.parametrize("command", ["eval", "search", "bench"])
def test_a_command_that_takes_no_stream_does_not_show_its_password(job, command):
    with pytest.raises(click.UsageError, match=f"^classify {command} takes no live stream"):
        job(command, f"rtsp://me:{PASSWORD}@127.0.0.1:1/door")


def test_an_address_that_is_mistaken_for_a_path_does_not_show_its_password(job, classifier, capfd):
    path = Path(address := f"rtsp://me:{PASSWORD}@127.0.0.1:1/door")
    assert job(path) == 1
    [result] = classifier.classify_video(path)
    with pytest.raises(ClassifyError) as refusal:
        job("--files-from", address)
    for shown in (capfd.readouterr().err, repr(result), str(refusal.value)):
        assert "127.0.0.1:1/door" in shown and PASSWORD not in shown


@pytest.mark.parametrize("more", [["photo.jpg"], ["--sort-into", "to"], ["-o", "a.csv", "--resume"], ["--ray"]])
def test_what_needs_files_is_refused_with_a_live_stream(job, more):
    with pytest.raises(ClassifyError, match="live stream"):
        job("camera:0", *more)
