"""Tests the columns that need no model, and the best guess."""

import json
import os
import time

import pytest

from onnx_classify.errors import ConfigError
from onnx_classify.jobs.annotating.corrections import read_corrections
from onnx_classify.jobs.output import file as output_file
from onnx_classify.jobs.photo_keys import PhotoKeys

from ..images.formats.test_capture import SYDNEY, photo
from ..support import BLUE, GREEN, RED, solid_image
from ..video_files import painted, write_video
from .collection import SUFFIXES, read_table, write_archive
from .test_keywords import keywords

GREY = (100, 100, 110)


def shoot(folder, **photos):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (second, colour) in photos.items():
        taken = None if second is None else f"2024:05:06 07:08:{second:02}"
        (folder / f"{name}.jpg").write_bytes(photo(taken, colour, place=SYDNEY))


def tag_video(stream):
    stream.container.metadata.update(creation_time="2024-05-06T07:08:03Z", location="-12.5000-070.2500/")


def column(path, name):
    return [None if (cell := row.get(name)) in (None, "") else str(cell) for row in read_table(path)]


def test_json_has_metadata_only_on_request_and_null_where_the_file_is_silent(job, tmp_path, capfd):
    write_archive(tmp_path / "a.zip", [("a.jpg", photo("2024:05:06 07:08:09"))])
    job("a.zip", "--json")
    job("a.zip", "--json", "--metadata")
    plain, full = map(json.loads, capfd.readouterr().out.splitlines())
    facts = {"taken": "2024-05-06T07:08:09", "latitude": None, "longitude": None, "camera": None}
    assert full == plain | facts | {"width": 64, "height": 48} and "taken" not in plain


def test_each_row_of_a_video_has_its_metadata_and_its_burst(job, tmp_path):
    shoot(tmp_path / "in", a=(0, RED))
    video = write_video(tmp_path / "in/b.mp4", painted("rg", 10), prepare=tag_video)
    assert job("in", "--videos", "--metadata", "--burst", 5, "--xmp", "-o", output := tmp_path / "out.csv") == 0
    assert column(output, "taken")[1:] == ["2024-05-06T07:08:03+00:00"] * 2
    assert column(output, "longitude") == ["151.2", "-70.25", "-70.25"]
    assert column(output, "burst") == ["1"] * 3
    assert keywords(video.with_name("b.mp4.xmp").read_bytes()) == ["red", "green"]


def test_bursts_go_by_time_within_a_folder_and_tell_no_place(job, tmp_path):
    shoot(tmp_path / "in/a", a=(30, RED), b=(0, RED), c=(10, RED), d=(5, RED), e=(None, RED))
    shoot(tmp_path / "in/b", a=(1, RED))
    assert job("in", "--burst", 5, "-o", output := tmp_path / "out.csv") == 0
    assert column(output, "burst") == ["2", "1", "1", "1", None, "3"]
    assert "latitude" not in read_table(output)[0]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_finished_output_gains_columns_and_keeps_them(job, tmp_path, capfd, suffix):
    shoot(folder := tmp_path / "in", a=(0, RED), c=(8, GREEN))
    (folder / "bad.jpg").write_bytes(b"")
    output, fixes = tmp_path / f"out.{suffix}", tmp_path / "fixes.csv"
    command = ("in", "--logits", "-o", output, "--resume")
    job(*command)
    before = read_table(output)
    fixes.write_text('path,label\nin/c.jpg,"\'=fox, ""red"""\n')
    job(*command, "--reviewed", fixes, "--metadata", "--burst", 5)
    assert "Classified 0 images" in capfd.readouterr().err
    assert [{name: row[name] for name in old} for old, row in zip(before, read_table(output), strict=True)] == before
    assert column(output, "latitude") == ["-33.86", None, "-33.86"]
    assert column(output, "burst") == ["1", None, "2"]

    # The new shot joins the two bursts, though one of their photos is gone.
    shoot(folder, d=(4, BLUE))
    (folder / "a.jpg").unlink()
    job(*command, "--metadata", "--burst", 5)
    assert column(output, "burst") == ["1", None, "1", "1"]
    assert column(output, "width") == ["64", None, "64", "64"]
    assert column(output, "reviewed_label") == [None, None, "'" * (suffix == "csv") + '=fox, "red"', None]
    with pytest.raises(ConfigError, match="metadata was true"):
        job(*command)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_run_that_stops_while_adding_columns_can_be_resumed(job, tmp_path, monkeypatch, suffix):
    def stop(*arguments):
        raise ConfigError("stopped")

    shoot(tmp_path / "in", a=(0, RED))
    job(*(command := ("in", "-o", output := tmp_path / f"out.{suffix}", "--resume")))
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="stopped"):
        patch.setattr(output_file, "merged", stop)
        job(*command, "--metadata")
    assert job(*command, "--metadata") == 0
    assert column(output, "taken") == ["2024-05-06T07:08:00"]


def test_a_sorted_folder_as_a_person_left_it_fills_the_table_which_keeps_the_best_guess(job, tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path / "cache"))
    shoot(tmp_path / "in/siteA", a=(0, RED), z=(1, GREY))
    shoot(tmp_path / "in/siteB", a=(2, RED))
    command = ("in", "--min-score", 0.9, "-o", output := tmp_path / "out.csv", "--resume")
    job(*command, "--sort-into", "sorted")
    assert column(output, "label_1") == ["red", None, "red"]
    assert column(output, "best_label") == ["red", "blue", "red"]
    assert 0.3 < float(column(output, "best_score")[1]) < 0.9
    original = (tmp_path / "in/siteB/a.jpg").read_bytes()
    [copy] = (path for path in (tmp_path / "sorted/red").rglob("*.jpg") if path.read_bytes() == original)
    os.renames(copy, tmp_path / "sorted/fox/renamed.jpg")
    assert job(*command, "--reviewed", "sorted") == 0
    assert column(output, "reviewed_label") == ["red", None, "fox"]

    os.renames(tmp_path / "sorted/fox/renamed.jpg", tmp_path / "sorted/_unsure/renamed.jpg")
    job(*command, "--reviewed", "sorted")
    assert column(output, "reviewed_label") == ["red", None, None]
    (tmp_path / "fixes.csv").write_text("path,label\nin/siteA/a.jpg,\nin/siteA/z.jpg,fog\n")
    job(*command, "--reviewed", "fixes.csv")
    assert column(output, "reviewed_label") == [None, "fog", None]
    for _ in range(2):
        job(*command, "--reviewed", "sorted")
        assert column(output, "reviewed_label") == ["red", "fog", None]


def test_tidying_a_sorted_folder_and_a_second_reviewer_keep_earlier_labels(job, tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path / "cache"))
    shoot(tmp_path / "in", a=(0, RED), b=(1, GREEN))
    job(*(command := ("in", "-o", output := tmp_path / "out.csv", "--resume")), "--sort-into", "sorted")
    job(*command, "--reviewed", "sorted")
    os.rename(tmp_path / "sorted/red", tmp_path / "done")
    job(*command, "--reviewed", "sorted")
    assert column(output, "reviewed_label") == ["red", "green"]
    (tmp_path / "copy.csv").write_text("source,label_1,reviewed_label\nin/a.jpg,red,\nin/b.jpg,green,owl\n")
    job(*command, "--reviewed", "copy.csv")
    assert column(output, "reviewed_label") == ["red", "owl"]
    job(*command, "--reviewed", "sorted")
    assert column(output, "reviewed_label") == ["red", "owl"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_row_that_is_made_again_never_loses_its_reviewed_label(job, tmp_path, suffix):
    shoot(tmp_path / "in", a=(0, RED), b=(1, GREEN))
    (tmp_path / "fixes.csv").write_text("path,label\nin/a.jpg,=fox\nin/b.jpg,owl\n")
    command = ("in", "--all-frames", "-o", output := tmp_path / f"out.{suffix}", "--resume")
    job(*command, "--reviewed", "fixes.csv")
    before = column(output, "reviewed_label")
    job(*command, "--xmp")  # The last file may have had more frames, so it is classified again.
    assert column(output, "reviewed_label") == before and not list(tmp_path.glob("*.reviewed-*"))
    assert keywords((tmp_path / "in/b.jpg.xmp").read_bytes()) == ["owl"]

    shoot(tmp_path / "in", a=(0, BLUE))
    job(*command)
    assert column(output, "reviewed_label")[0] is None
    job(*command, "--reviewed", f"{output}.reviewed-1.csv")
    assert column(output, "reviewed_label") == before


@pytest.mark.parametrize("reviewed_at_once", [False, True])
def test_new_permissions_keep_a_reviewed_label_and_hide_no_other_photo(job, tmp_path, caplog, reviewed_at_once):
    (folder := tmp_path / "in").mkdir()
    for shade, name in enumerate("abc"):  # Bitmaps of one size have the same length.
        (folder / f"{name}.bmp").write_bytes(solid_image((250 - shade, 0, 0), format="BMP"))
    (tmp_path / "fixes.csv").write_text("path,label\nin/a.bmp,fox\nin/b.bmp,owl\nin/c.bmp,hare\n")
    command = ("in", "-o", output := tmp_path / "out.csv", "--resume")
    reviewed_at_once or job(*command)
    job(*command, "--reviewed", "fixes.csv")
    time.sleep(0.02)  # Linux dates files by a clock that moves in steps.
    before = (replaced := folder / "b.bmp").stat()
    replaced.write_bytes(solid_image(BLUE, format="BMP"))
    os.utime(replaced, ns=(before.st_atime_ns, before.st_mtime_ns))
    for path in folder.iterdir():
        path.chmod(0o640)
    job(*command)
    assert column(output, "label_1") == ["red", "blue", "red"]
    assert column(output, "reviewed_label") == ["fox", None, "hare"]
    assert [row["label"] for row in read_table(tmp_path / "out.csv.reviewed-1.csv")] == ["owl"]
    assert "1 reviewed label moved" in caplog.text


@pytest.mark.parametrize("second_thought", ["owl", ""])
def test_a_label_that_a_photo_once_had_does_not_return_when_it_takes_anothers_name(job, tmp_path, second_thought):
    shoot(tmp_path / "in", a=(0, RED), b=(1, GREEN))
    command = ("in", "-o", output := tmp_path / "out.csv", "--resume")
    for fixes in ("in/a.jpg,fox\nin/b.jpg,fox", f"in/b.jpg,{second_thought}"):
        (tmp_path / "fixes.csv").write_text(f"path,label\n{fixes}\n")
        job(*command, "--reviewed", "fixes.csv")
    os.replace(tmp_path / "in/b.jpg", tmp_path / "in/a.jpg")
    job(*command)
    assert (read_table(output)[-1]["label_1"], column(output, "reviewed_label")[-1]) == ("green", None)


def test_a_frames_label_does_not_pass_to_another_clip_that_has_it_elsewhere(job, tmp_path):
    for name, letters in (("a.mp4", "rg"), ("b.mp4", "bbr")):
        write_video(tmp_path / name, painted(letters, 10))
    (tmp_path / "fixes.csv").write_text("path,label,frame\na.mp4,fox,0\nb.mp4,fox,20\n")
    job(*(command := ("a.mp4", "b.mp4", "-o", output := tmp_path / "out.csv", "--resume")), "--reviewed", "fixes.csv")
    (tmp_path / "a.mp4").write_bytes((tmp_path / "b.mp4").read_bytes())
    job(*command)
    assert [row["label_1"] for row in read_table(output) if row["reviewed_label"]] == ["red"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_correction_outranks_a_sorted_folder_when_its_row_is_made_again(job, tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path / "cache"))
    shoot(tmp_path / "in", a=(0, RED), b=(1, GREEN))
    (tmp_path / "fixes.csv").write_text("path,label\nin/b.jpg,owl\n")
    job(*(command := ("in", "-o", output := tmp_path / f"out.{suffix}", "--resume")), "--sort-into", "sorted")
    job(*command, "--reviewed", "fixes.csv")
    for seconds in (1, 2):
        os.utime(tmp_path / "in/b.jpg", (seconds, seconds))
        job(*command, "--reviewed", "sorted")
        assert column(output, "reviewed_label") == ["red", "owl"]


def test_a_table_that_was_begun_without_the_best_guess_goes_on_without(job, tmp_path):
    shoot(tmp_path / "in", a=(0, RED))
    job(*(command := ("in", "-o", output := tmp_path / "out.csv", "--resume")))
    record = tmp_path / "out.csv.resume.json"
    stored = json.loads(record.read_text())
    del stored["settings"]["best_guess"]
    stored["settings"]["min_score"] = 0.9
    record.write_text(json.dumps(stored))
    shoot(tmp_path / "in", b=(0, GREY))
    assert job(*command, "--min-score", 0.9) == 0
    assert column(output, "label_1") == ["red", None] and "best_label" not in read_table(output)[0]


@pytest.fixture
def corrections(tmp_path, monkeypatch):
    """Return a function that reads a text as the corrections of a job whose one photo is in/é.jpg."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lists").mkdir()

    def read(text, encoding="utf-8"):
        (path := tmp_path / "lists/fixes.csv").write_bytes(text.encode(encoding))
        keys = PhotoKeys()
        labels = read_corrections(str(path), keys, {(key := keys.of("in/é.jpg")): "in/é.jpg"}, print)
        return {frame: label for (photo, frame), label in labels.items() if photo == key}

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label\n../in/é.jpg,fox\n",
        "Checked in May\r\n\r\n File ; Label ;;\r\nin\\e\u0301.jpg ; fox;;\r\nin/b.jpg;;;\r\n",
        "source,label_1,reviewed_label\n./in/é.jpg,dog,fox\nin/other.jpg,dog,cat\n",
        "path,label,fingerprint\nin/é.jpg,fox,left thumb\n",
        "path,label,source\n/moved/away/in/é.jpg,fox,in/é.jpg\n",
    ],
)
def test_corrections_are_read_as_people_save_them(corrections, text):
    assert corrections(text) == corrections(text, "utf-16") == {None: "fox"}


def test_a_correction_may_be_for_one_frame(corrections):
    assert corrections("path,label,frame\nin/é.jpg,fox,\nin/é.jpg,owl,2.0\n") == {None: "fox", 2: "owl"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("in/é.jpg,fox\n", "no headings"),
        ("path,label\nin/é.jpg,fox\n./in/é.jpg,owl\n", "'fox' on line 2 and as 'owl' on line 3"),
        ("path,label\nin/é.jpg,fox, red\n", "more cells"),
        ('path,label\nin/é.jpg,"fox\nin/b.jpg,owl\n', "never closed"),
        ("path,label\nout/é.jpg,fox\n", "none of the photos"),
        ("path,label,source\n{card},fox,in/é.jpg\n", "none of the photos"),
    ],
)
def test_corrections_that_are_unclear_or_for_other_photos_are_refused(corrections, tmp_path, text, cause):
    (card := tmp_path / "another card.jpg").touch()
    with pytest.raises(ConfigError, match=cause):
        corrections(text.format(card=card))
