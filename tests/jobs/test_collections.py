"""Archives, frames, moved folders and failed rows, through the command."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from onnx_classify.errors import ConfigError
from onnx_classify.jobs.output import file as output_file
from onnx_classify.jobs.output.file import OutputFile

from ..support import BLUE, CLASSIFY, GREEN, RED, as_flags, run_classify, solid_image
from .collection import SUFFIXES, make_photos, read_answers, read_table, write_archive
from .test_output import write

MEMBERS = [
    (f"set/{name}/{number}.jpg", solid_image(colour))
    for number in range(2)
    for name, colour in (("red", RED), ("blue", BLUE))
]


def test_a_job_on_an_archive_that_was_cut_is_finished_once_it_is_whole(job, tmp_path):
    whole = write_archive(tmp_path / "a.tar", MEMBERS).read_bytes()
    (tmp_path / "a.tar").write_bytes(whole[:3800])
    assert job("a.tar", "-o", "out.csv") == 1
    assert read_answers(tmp_path / "out.csv") == [
        ("a.tar/set/red/0.jpg", "red"),
        ("a.tar/set/blue/0.jpg", "blue"),
        ("a.tar/", "corrupt_image"),
    ]
    (tmp_path / "a.tar").rename(tmp_path / "b.tar")
    assert job("b.tar", "-o", "out.csv", "--resume", "--moved-from", "a.tar") == 1
    assert read_answers(tmp_path / "out.csv")[2:] == [("b.tar/", "corrupt_image")]
    (tmp_path / "b.tar").write_bytes(whole)
    assert job("./b.tar", "-o", "out.csv", "--resume", "--retry-failed") == 0
    assert [label for _, label in read_answers(tmp_path / "out.csv")] == ["red", "blue"] * 2


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_eval_takes_an_archive_of_class_folders(job, tmp_path, capfd, name):
    write_archive(tmp_path / name, [*MEMBERS, ("set/red/wrong.jpg", solid_image(GREEN)), ("set/_unsure/a.jpg", b"")])
    assert job("eval", name, "--json", "--report", "report.html") == 0
    assert json.loads(capfd.readouterr().out)["top1"] == 0.8
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 1


def write_frames(path, colours=(RED, GREEN, BLUE)):
    path.parent.mkdir(exist_ok=True)
    first, *rest = (Image.new("RGB", (16, 16), colour) for colour in colours)
    if path.suffix == ".heic":
        heif = pytest.importorskip("pillow_heif").from_pillow(first)
        for image in rest:
            heif.add_from_pillow(image)
        heif.save(path)
        return
    first.save(path, save_all=True, append_images=rest)


def frames_in(path):
    frames = [int(row["frame"]) for row in read_table(path)]
    return [
        (os.path.basename(source), frame, label)
        for frame, (source, label) in zip(frames, read_answers(path), strict=True)
    ]


@pytest.mark.parametrize("kind", ["tiff", "gif", "png", "webp", "avif", "heic"])
def test_further_frames_are_counted_or_each_get_a_row(job, tmp_path, capfd, kind):
    write_frames(tmp_path / "in" / f"a.{kind}")
    write_frames(tmp_path / "in" / f"b.{kind}", [BLUE])
    assert job("in", "--json") == 0
    printed = capfd.readouterr()
    rows = [json.loads(line) for line in printed.out.splitlines()]
    assert [(row.get("frame"), row.get("frames")) for row in rows] == [(None, 3), (None, None)]
    assert "read of 1 file with several" in printed.err
    assert job("in", "--all-frames", "-o", "out.jsonl") == 0
    assert [each[1:] for each in frames_in(tmp_path / "out.jsonl")] == [
        (0, "red"),
        (1, "green"),
        (2, "blue"),
        (0, "blue"),
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_frames_have_a_limit_and_can_be_resumed_between_two(job, tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("CLASSIFY_MAX_FRAMES", "2")
    write_frames(tmp_path / "in" / "a.tiff")
    write_frames(tmp_path / "in" / "b.gif", [BLUE, RED])
    arguments, output = ["in", "--all-frames", "-o", f"out.{suffix}", "--resume"], tmp_path / f"out.{suffix}"
    expected = [
        ("a.tiff", 0, "red"),
        ("a.tiff", 1, "green"),
        ("a.tiff", 2, "too_large"),
        ("b.gif", 0, "blue"),
        ("b.gif", 1, "red"),
    ]
    assert job(*arguments) == 1
    if suffix != "parquet":
        output.write_bytes(output.read_bytes()[:-5])
    assert (job(*arguments), frames_in(output)) == (1, expected)
    with pytest.raises(ConfigError, match="--all-frames was"):
        job(*arguments[:1], *arguments[2:])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_renamed_folder_is_refused_until_its_old_name_is_given(job, tmp_path, suffix):
    make_photos(tmp_path / '=f,"a"', 3)
    arguments, output = ["-o", f"out.{suffix}", "--resume"], tmp_path / f"out.{suffix}"
    assert job('=f,"a"', *arguments) == 0
    (tmp_path / '=f,"a"').rename(tmp_path / "fam2")
    make_photos(tmp_path / "fam2", 4)
    before = output.read_bytes()
    for wrong in ([], ["--moved-from", "other"]):
        with pytest.raises(ConfigError, match=r"none of its rows.*--moved-from"):
            job("fam2", *arguments, *wrong)
    assert output.read_bytes() == before
    for moved in (["--moved-from", './=f,"a"/'],) * 2 + ([],):
        assert job("fam2", *arguments, *moved) == 0
        assert [source for source, _ in read_answers(output)] == [f"fam2/0000{number}.jpg" for number in range(4)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_failed_rows_are_redone_and_an_end_at_any_step_loses_no_good_row(job, tmp_path, monkeypatch, suffix):
    photos, output = make_photos(tmp_path / "in", 4), tmp_path / f"out.{suffix}"
    for name in ("00001.jpg", "gone.jpg", "still.jpg"):
        (tmp_path / "in" / name).write_bytes(b"text")
    arguments = [tmp_path / "in", "-o", output, "--resume", "--retry-failed"]
    assert job(*arguments) == 1
    (tmp_path / "in" / "00001.jpg").write_bytes(solid_image(GREEN))
    (tmp_path / "in" / "gone.jpg").unlink()

    def end(*_):
        raise SystemExit

    for owner, step in ((os, "replace"), (output_file.Record, "write"), (OutputFile, "write"), (OutputFile, "finish")):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(owner, step, end)
            job(*arguments)
        assert {photos[0], *photos[2:]} <= set(read_answers(output))
    monkeypatch.setenv("CLASSIFY_MAX_BYTES", "5000")
    assert job(*arguments) == 1
    failed = [(str(tmp_path / "in" / name), "unsupported_format") for name in ("gone.jpg", "still.jpg")]
    assert sorted(read_answers(output)) == photos + failed


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
@pytest.mark.parametrize(("suffix", "link"), [("csv", os.symlink), ("parquet", os.symlink), ("csv", os.link)])
def test_the_lock_holds_under_any_name_of_the_output(tmp_path, suffix, link):
    output, other = tmp_path / f"out.{suffix}", tmp_path / f"other.{suffix}"
    write(output, ["a"])
    link(output, other)
    for first, second in ((output, other), (other, output)):
        with OutputFile(str(first), overwrite=False, resume=True), pytest.raises(ConfigError, match="another run"):
            write(second, ["b"], overwrite=True)
    if link is os.symlink:
        assert write(other, ["a", "b"], resume=True) == ["b"]
        assert (other.is_symlink(), len(read_answers(output))) == (True, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs setpriv")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_read_only_output_is_not_replaced(colour_model, tmp_path, suffix):
    [(photo, _)] = make_photos(tmp_path, 1)
    (output := tmp_path / f"out.{suffix}").write_text("precious")
    output.chmod(0o444)
    not_as_root = ["setpriv", "--bounding-set", "-dac_override"] * (os.geteuid() == 0)
    command = [*not_as_root, *CLASSIFY, photo, *as_flags(colour_model), "-o", output, "--overwrite"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, "Permission denied" in run.stderr, output.read_text()) == (2, True, "precious")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_or_closed_standard_output_and_a_deep_config_give_no_traceback(colour_model, tmp_path):
    make_photos(tmp_path / "in" / "red", 1)
    for arguments in (["eval", tmp_path / "in", "--json"], ["doctor"]):
        with open("/dev/full", "w") as full:
            command = [*CLASSIFY, *arguments, *as_flags(colour_model), "--providers", "cpu"]
            run = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        assert (run.returncode, run.stderr.splitlines()[-1]) == (
            2,
            "error: cannot write to standard output: No space left on device",
        )
    run = run_classify(
        tmp_path / "in", *as_flags(colour_model), "-o", tmp_path / "out.csv", preexec_fn=lambda: os.close(1)
    )
    assert (run.returncode, len(read_answers(tmp_path / "out.csv"))) == (0, 1)
    (tmp_path / "deep.toml").write_text("top_k = " + "[" * 1000)
    run = run_classify(tmp_path / "in", "--config", tmp_path / "deep.toml")
    assert (run.returncode, "nested too deeply" in run.stderr) == (2, True)
