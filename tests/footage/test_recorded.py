"""Video files in jobs and in Python."""

import asyncio
import io
import json
import random

import pytest
from PIL import Image

from onnx_classify import Classifier, ClassifyError
from onnx_classify.footage.segments import as_segments
from onnx_classify.jobs.output.rows import Row
from onnx_classify.jobs.sorting.clip_labels import ClipLabels
from onnx_classify.sources.frames import Frame

from ..jobs.collection import SUFFIXES, answer, read_answers, read_table, write_archive
from ..support import BLUE, RED, as_flags, run_classify, solid_image
from ..video_files import painted, write_video


def write_clip(path, letters):
    path.parent.mkdir(exist_ok=True)
    return write_video(path, painted(letters, 10))


def cells(path, *names):
    def number(cell):
        return None if cell in ("", None) else float(cell)

    return [tuple(number(row.get(name)) for name in names) for row in read_table(path)]


def test_python_gives_a_result_a_second(colour_model, tmp_path):
    path = write_clip(tmp_path / "a.mp4", "rrgg")
    with Classifier(**colour_model) as classifier:
        results = list(classifier.classify_video(path, top_k=1))
        assert [(each.source, each.frame, each.time, each.predictions[0].label) for each in results] == [
            (str(path), 10 * second, second, label) for second, label in enumerate(["red", "red", "green", "green"])
        ]
        stretches = classifier.classify_video(path.read_bytes(), segments=True)
        assert [(each.source, each.time, each.end) for each in stretches] == [(None, 0, 2), (None, 2, 4)]
        assert [each.error.code for each in classifier.classify_video(tmp_path / "absent.mp4")] == ["unreadable"]
        with pytest.raises(ClassifyError, match="every must be"):
            classifier.classify_video(path, every=0)
        assert next(classifier.classify_video(path, all_frames=True, metadata=True)).width == 64
        assert "classify_video" in classifier.classify(path).error.message


def test_python_says_how_many_frames_it_left_unread(colour_model):
    first, *others = (Image.new("RGB", (8, 8), colour) for colour in (RED, BLUE, RED))
    first.save(gif := io.BytesIO(), "GIF", save_all=True, append_images=others)
    with Classifier(**colour_model) as classifier:
        results = [classifier.classify(gif.getvalue()), asyncio.run(classifier.classify_async(gif.getvalue()))]
        results += classifier.classify_many([gif.getvalue(), solid_image(RED, format="GIF")])
    assert [(each.source, each.frames) for each in results] == [(None, 3)] * 3 + [(None, None)]


def test_a_persons_label_decides_where_a_photo_or_a_clip_is_sorted(job, tmp_path):
    write_clip(tmp_path / "in/a.mp4", "rr")
    (tmp_path / "in/b.jpg").write_bytes(solid_image(RED))
    (tmp_path / "checked.csv").write_text("path,label\nin/a.mp4,fox\nin/b.jpg,owl\n")
    job("in", "--videos", "--reviewed", "checked.csv", "--sort-into", "to")
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("to/*/*")) == [
        "to/fox/a.mp4",
        "to/owl/b.jpg",
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_photos_and_videos_keep_their_order_in_every_output(job, tmp_path, suffix):
    clip = write_clip(tmp_path / "in/a.mp4", "rg")
    (tmp_path / "in/b.jpg").write_bytes(solid_image(BLUE))
    (tmp_path / "in/c.MOV").write_bytes(clip.read_bytes()[:200])
    (tmp_path / "in/d.jpg").write_bytes(clip.read_bytes())
    write_archive(tmp_path / "in/e.zip", [("x.mp4", clip.read_bytes())])
    assert job("in", "--videos", "--archives", "-o", output := tmp_path / f"out.{suffix}") == 1
    assert read_answers(output) == [
        *[("in/a.mp4", "red"), ("in/a.mp4", "green"), ("in/b.jpg", "blue"), ("in/c.MOV", "corrupt_image")],
        *[("in/d.jpg", "red"), ("in/d.jpg", "green"), ("in/e.zip/x.mp4", "red"), ("in/e.zip/x.mp4", "green")],
    ]
    assert cells(output, "frame", "time")[:4] == [(0, 0), (10, 1), (None, None), (0, None)]


def test_videos_in_a_folder_are_left_until_asked_for(job, tmp_path, capfd):
    write_clip(tmp_path / "in/a.mp4", "r")
    Image.new("RGB", (8, 8)).save(tmp_path / "in/b.tif", save_all=True, append_images=[Image.new("RGB", (8, 8))] * 2)
    assert job("in", "-o", "out.csv") == 0
    assert "videos, which --videos reads: 1" in capfd.readouterr().err
    assert cells(tmp_path / "out.csv", "frames", "time") == [(3, None)]
    for flags, cause in [(["--every", 2], "add --videos"), (["--every", 2, "--all-frames"], "choose one")]:
        with pytest.raises(ClassifyError, match=cause):
            job("in", *flags)


@pytest.mark.parametrize(("suffix", "flags"), [("csv", []), ("jsonl", ["--segments"])])
def test_a_video_is_resumed_where_it_stopped(job, tmp_path, capfd, suffix, flags):
    write_clip(tmp_path / "in/a.mp4", "rrggbbrr")
    write_clip(tmp_path / "in/b.mkv", "gg")
    command = ["in", "--videos", "-o", output := tmp_path / f"out.{suffix}", "--resume", *flags]
    job(*command)
    lines = (whole := output.read_bytes()).splitlines(keepends=True)
    for kept in (2, len(lines)):
        output.write_bytes(b"".join(lines[:kept]))
        job(*command)
        assert output.read_bytes() == whole
        assert f"({kept - (suffix == 'csv')} from earlier)" in capfd.readouterr().err
    output.write_bytes(b"".join(lines[:2]))
    write_clip(tmp_path / "in/0.mp4", "b")
    job(*command)
    assert output.read_bytes().endswith(b"".join(lines[suffix == "csv" :]))
    assert len(output.read_bytes().splitlines()) == len(lines) + 1
    with pytest.raises(ClassifyError, match="the sampling of video was"):
        job(*command, "--every", 2)


def stretches(letters, start=0):
    frames = [(Frame("a", n, time=n), answer([ord(letter)])) for n, letter in enumerate(letters, start)]
    rows = as_segments(frames, lambda: start + len(letters), None)
    return [(chr(best.values["predictions"][0][0]), *frame.fields.values()) for frame, best in rows]


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("a", [("a", 0, 1)]),
        ("aaxaa", [("a", 0, 5)]),
        ("xaax", [("a", 0, 4)]),
        ("aaxbb", [("a", 0, 2), ("b", 2, 5)]),
        ("aabbaa", [("a", 0, 2), ("b", 2, 4), ("a", 4, 6)]),
        ("abc", [("a", 0, 1), ("b", 1, 2), ("c", 2, 3)]),
    ],
)
def test_one_odd_frame_makes_no_segment(letters, expected):
    assert stretches(letters) == expected


def test_one_frame_that_is_shown_for_long_is_a_segment(colour_model, tmp_path):
    path = write_video(tmp_path / "a.mp4", painted("rrgrr"), times=[0, 1000, 2000, 9000, 10000])
    with Classifier(**colour_model) as classifier:
        assert [each.time for each in classifier.classify_video(path, segments=True)] == [0, 2, 9]


@pytest.mark.parametrize(("label", "folder"), [("animal", "animal"), ("helmet", "_unsure")])
def test_only_some_labels_with_no_mean_that_nothing_is_there(label, folder):
    clip = ClipLabels("a.mp4")
    for each in [label] * 58 + [f"no {label}"] * 2:
        clip.add(Row("a.mp4", label_1=each))
    assert clip.folder() == folder


def test_segments_cover_the_video_and_can_be_resumed_at_any_of_them():
    chance = random.Random(0)
    for _ in range(300):
        whole = stretches(letters := chance.choices("aabc", k=12))
        assert [0, *(end for *_, end in whole)] == [*(time for _, time, _ in whole), 12]
        for place, (_, time, _) in enumerate(whole):
            assert stretches(letters[time:], time) == whole[place:]


def test_a_clip_is_sorted_once_by_what_happens_in_it(colour_model, tmp_path, monkeypatch):
    from ..heads.surfaces import classify

    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.txt").write_text("fox\nEmpty\ndeer\n")
    clips = {"brief": "g" * 10 + "rr" + "g" * 10, "long": "rrrrgg", "none": "gg", "odd": "bbbrb", "both": "rrbb"}
    for name, letters in clips.items():
        write_video(tmp_path / f"{name}.mp4", painted(letters), rate=1)
    paths = [f"{name}.mp4" for name in clips]
    classify(*paths, "-m", colour_model["model"], "--labels", "names.txt", "--sort-into", "to", "--gallery", "a.html")
    placed = {path.stem: path.parent.name for path in tmp_path.glob("to/*/*.mp4")}
    assert placed == {"brief": "fox", "long": "fox", "none": "Empty", "odd": "deer", "both": "_unsure"}
    assert len(list(tmp_path.glob("a_files/**/*.jpg"))) == sum(map(len, clips.values()))


def piped(colour_model, *flags, **options):
    done = run_classify("-", "--json", *flags, *as_flags(colour_model), text=False, **options)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    return [(row.get("frame"), row["predictions"][0]["label"][0]) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_recording_on_standard_input_loses_no_frame(colour_model, tmp_path, name):
    path, expected = write_clip(tmp_path / name, "rgb"), list(enumerate("r" * 10 + "g" * 10 + "b" * 10))
    assert piped(colour_model, "--all-frames", input=path.read_bytes()) == expected
    with path.open("rb") as file:
        assert piped(colour_model, stdin=file) == expected[::10]


@pytest.mark.slow
def test_a_cut_recording_on_standard_input_gets_an_error(colour_model, tmp_path):
    cut = write_clip(tmp_path / "a.mkv", "rgb").read_bytes()[:-200]
    done = run_classify("-", "--json", *as_flags(colour_model), text=False, input=cut)
    *rows, last = map(json.loads, done.stdout.splitlines())
    assert ([row["frame"] for row in rows], last["error"]["code"]) == ([0, 10, 20], "corrupt_image")


@pytest.mark.slow
def test_each_piped_jpeg_gets_a_row_but_a_phones_second_picture_does_not(colour_model):
    assert piped(colour_model, input=(solid_image(RED) + solid_image(BLUE)) * 50) == list(enumerate("rb" * 50))
    part = b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%s\r\n" % solid_image(BLUE)
    assert piped(colour_model, input=part * 2) == [(0, "b"), (1, "b")]
    pictures = [Image.new("RGB", (32, 32), colour) for colour in (RED, BLUE)]
    pictures[0].save(photo := io.BytesIO(), "MPO", save_all=True, append_images=pictures[1:])
    assert piped(colour_model, input=photo.getvalue()) == [(None, "r")]


@pytest.mark.slow
def test_ray_continues_a_video_and_gives_the_same_rows(job, colour_model, tmp_path):
    pytest.importorskip("ray")
    for name in "abc":
        write_clip(tmp_path / f"in/{name}.mp4", "rgb")
    command = ["in", "--videos", "-o", output := tmp_path / "out.jsonl", "--resume"]
    job(*command)
    whole = read_answers(output), cells(output, "frame", "time")
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:2]))
    done = run_classify(*command, *as_flags(colour_model), "--providers", "cpu", "--ray")
    assert (read_answers(output), cells(output, "frame", "time")) == whole, done.stderr


def test_a_frame_has_a_path_of_its_own(colour_model, tmp_path):
    path = write_clip(tmp_path / "a.mp4", "rgb")
    archive = write_archive(tmp_path / "a.zip", [("a.mp4", path.read_bytes())])
    names = [f"{video}#frame={number}" for video in (path, f"{archive}/a.mp4") for number in (10, 29, 9, 30)]
    with Classifier(**colour_model) as classifier:
        found = [
            each.error.code if each.error else each.predictions[0].label for each in classifier.classify_many(names)
        ]
    assert found == ["green", "blue", "red", "unreadable"] * 2
