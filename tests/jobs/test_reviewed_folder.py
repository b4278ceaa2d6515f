import shutil

import pytest

from onnx_classify.errors import ConfigError
from onnx_classify.jobs.sorting.reviewed_folder import labels_in_folder

from ..support import BLUE, GREEN, RED, solid_image
from ..tools.evaluation.labelled import write_photos
from .collection import write_archive


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def move(old, new):
    new.parent.mkdir(parents=True, exist_ok=True)
    old.rename(new)


@pytest.mark.parametrize("how", ["copies", "links", "handed on"])
def test_photos_are_found_wherever_a_person_left_them(job, tmp_path, cache, how):
    photos = {"moved.jpg": RED, "renamed.jpg": GREEN, "deleted.jpg": BLUE, "left.jpg": (200, 0, 0)}
    write_photos(tmp_path / "heap", photos | {"grey.jpg": (99, 99, 99), "loose.jpg": (0, 200, 0)})
    write_archive(tmp_path / "heap/a.zip", [("member.jpg", solid_image((0, 0, 200)))])
    job("heap", "--archives", "--sort-into", "sorted", "--min-score", 0.5, *["--link"] * (how == "links"))
    into = tmp_path / "sorted"
    move(into / "red/moved.jpg", into / "a%2Fb/2024/moved.jpg")
    move(into / "green/renamed.jpg", into / "red/mine.jpg")
    move(into / "green/loose.jpg", into / "loose.jpg")
    (into / "blue/deleted.jpg").unlink()
    if how == "handed on":
        into = shutil.copytree(into, tmp_path / "theirs")
    sources = [f"heap/{name}" for name in (*photos, "grey.jpg", "loose.jpg", "a.zip/member.jpg", "gone.jpg")]
    assert labels_in_folder(f"{into}/", [*sources, "./heap/left.jpg"], 1 << 20, cache) == {
        "heap/moved.jpg": "a/b",
        "heap/renamed.jpg": "red",
        "heap/left.jpg": "red",
        "./heap/left.jpg": "red",
        "heap/a.zip/member.jpg": "blue",
        "heap/grey.jpg": None,
        "heap/loose.jpg": None,
    }


def test_an_edited_copy_counts_and_a_copy_under_two_labels_is_refused(job, tmp_path, cache):
    write_photos(tmp_path / "heap", {"a.jpg": RED, "b.jpg": GREEN, "grey.jpg": (99, 99, 99)})
    job("heap", "--sort-into", "sorted", "--min-score", 0.5)
    sources = ["heap/a.jpg", "heap/b.jpg", "heap/grey.jpg"]
    move(tmp_path / "sorted/red/a.jpg", tmp_path / "sorted/green/a.jpg")
    (tmp_path / "sorted/green/a.jpg").write_bytes(b"edited")
    shutil.copy("sorted/_unsure/grey.jpg", "sorted/green")
    assert labels_in_folder("sorted", sources, 1 << 20, cache) == dict.fromkeys(sources, "green")
    shutil.copy("sorted/green/b.jpg", "sorted/red")
    with pytest.raises(ConfigError, match="one photo under two labels"):
        labels_in_folder("sorted", sources, 1 << 20, cache)
