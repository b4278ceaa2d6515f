import contextlib
import errno
import json
import os

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.core.folder_names import UNSURE, label_of, safe_name
from app.errors import ConfigError
from app.jobs.sorting import Sorter
from app.sources.names import is_hidden

from ..evaluation.labelled import write_photos
from ..heads.surfaces import classify
from ..support import BLUE, GREEN, RED, as_flags, solid_image
from .collection import make_photos, running, write_archive

GREY = (100, 100, 110)


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture(params=["links", "copies"])
def links(request, monkeypatch):
    def other_disk(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if request.param == "copies":
        monkeypatch.setattr(os, "link", other_disk)
    return request.param == "links"


def test_photos_are_sorted_once_and_corrections_by_hand_stay(job, tmp_path, links):
    heap = write_photos(
        tmp_path / "heap", {"a/x.jpg": RED, "b/x.jpg": RED, "c/x.jpg": (200, 0, 0), "y.jpg": GREEN, "z.jpg": GREY}
    )
    (heap / "bad.jpg").write_bytes(b"text")
    originals, into = {name: (heap / name).read_bytes() for name in files_in(heap)}, heap / "sorted"
    for _ in range(2):
        assert job("heap", "heap/y.jpg", "--sort-into", into, "--min-score", 0.9) == 1
        assert files_in(into) == ["_unsure/z.jpg", "green/y.jpg", "red/x (2).jpg", "red/x (3).jpg", "red/x.jpg"]
    assert (into / "red/x (3).jpg").read_bytes() == originals["c/x.jpg"]
    assert (into / "green/y.jpg").samefile(heap / "y.jpg") == links

    (into / "green/y.jpg").rename(into / "red/renamed.jpg")
    job("heap", "--sort-into", into)
    assert files_in(into) == ["blue/z.jpg", "red/renamed.jpg", "red/x (2).jpg", "red/x (3).jpg", "red/x.jpg"]
    assert all((heap / name).read_bytes() == content for name, content in originals.items())
    with pytest.raises(click.UsageError, match="name the originals"):
        job(into / "red", "--sort-into", into)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_resuming_sorts_the_earlier_rows_too(job, tmp_path, links, suffix):
    make_photos(tmp_path / "heap", 3)
    (tmp_path / "heap" / os.fsdecode(b"caf\xe9.jpg")).write_bytes(solid_image(BLUE))
    job("heap", "-o", f"out.{suffix}")
    for count in (3, 7):
        photos = make_photos(tmp_path / "heap", count)
        job("heap", "-o", f"out.{suffix}", "--resume", "--sort-into", "sorted")
        expected = [f"{label}/{os.path.basename(path)}" for path, label in photos] + ["blue/caf%5Cxe9.jpg"]
        assert files_in(tmp_path / "sorted") == sorted(expected)


def test_no_label_or_member_leads_outside_and_eval_reads_the_labels_back(colour_model, tmp_path, capfd):
    (tmp_path / "labels.json").write_text(json.dumps(["../up", "_unsure", "/etc/x"]))
    members = [
        ("../../a.jpg", solid_image(RED)),
        ("/b.jpg", solid_image(GREEN)),
        ("c.jpg", solid_image(BLUE)),
        ("d.jpg", solid_image(GREY)),
    ]
    model, into = ["-m", colour_model["model"], "--labels", tmp_path / "labels.json"], tmp_path / "deep" / "sorted"
    for _ in range(2):
        assert (
            classify(write_archive(tmp_path / "a.tar", members), *model, "--sort-into", into, "--min-score", 0.9) == 0
        )
    assert files_in(into.parent) == [
        f"sorted/{name}.jpg" for name in ("%2E.%2Fup/a", "%2Fetc%2Fx/c", "%5Funsure/b", "_unsure/d")
    ]
    capfd.readouterr()
    assert classify("eval", into, *model, "--json") == 0
    assert json.loads(capfd.readouterr().out)["images"] == 3


@settings(derandomize=True, database=None, max_examples=300)
@given(
    st.lists(
        st.sampled_from([*"./\\%2F :\0é_#", "..", "CON", "_unsure", "@eaDir", "lost+found", "猫" * 40]),
        min_size=1,
        max_size=4,
    ).map("".join)
)
def test_any_label_makes_one_visible_folder(label):
    name = safe_name(label)
    assert not (is_hidden(name) or name == UNSURE or set(name) & set("/\\\0:") or len(name.encode()) > 255)
    assert label_of(name) == label or len(label.encode()) > 200


def test_an_equal_photo_that_comes_later_gets_its_own_name_and_excluded_ones_stay_out(job, tmp_path):
    write_photos(tmp_path / "heap", {"m.jpg": RED, "private/p.jpg": BLUE})
    job("heap", "-o", "out.csv")
    job("heap", "-o", "out.csv", "--resume", "--exclude", "private", "--sort-into", "sorted")
    write_photos(tmp_path / "heap", {"a.jpg": RED})
    job("heap/a.jpg", "heap/m.jpg", "heap/private/p.jpg", "--exclude", "private", "--sort-into", "sorted")
    assert files_in(tmp_path / "sorted") == ["red/a.jpg", "red/m.jpg"]


def test_one_run_at_a_time_sorts_into_a_folder(job, tmp_path):
    make_photos(tmp_path / "heap", 1)
    with contextlib.closing(Sorter("sorted", 1000)), pytest.raises(ConfigError, match="another run"):
        job("heap", "--sort-into", "sorted")


def test_sorting_goes_on_when_the_reader_of_the_results_has_left(colour_model, tmp_path):
    make_photos(tmp_path / "heap", 300)
    with running(tmp_path / "heap", *as_flags(colour_model), "--sort-into", tmp_path / "sorted") as process:
        process.stdout.close()
        assert process.wait(60) == 0
    assert len(files_in(tmp_path / "sorted")) == 300


def test_a_run_that_cannot_sort_leaves_the_earlier_output_alone(job, tmp_path):
    make_photos(tmp_path / "heap", 1)
    (tmp_path / "out.csv").write_text("earlier")
    (tmp_path / "sorted").write_text("a file in the folder's place")
    with pytest.raises(ConfigError, match="not a folder"):
        job("heap", "-o", "out.csv", "--overwrite", "--sort-into", "sorted")
    assert (tmp_path / "out.csv").read_text() == "earlier"
