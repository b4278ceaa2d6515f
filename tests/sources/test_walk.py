import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_classify.sources.names import HIDDEN, NOT_PICTURES, Filter, has_picture_suffix
from onnx_classify.sources.own_pictures import own_name
from onnx_classify.sources.video.video_kinds import VIDEOS
from onnx_classify.sources.walk import REPEATED, Walker, walk

from ..support import RED, solid_image


def make(root, *names, content=b""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def found(root, **options):
    walker = Walker(**options)
    return [os.path.relpath(path, root) for path in walker.walk(str(root))], walker.passed_over


def test_folders_are_walked_depth_first_by_name(tmp_path):
    make(tmp_path, "b.jpg", "a/z.png", "a/b/c.JPEG", "a.jpg", "C.webp")
    assert found(tmp_path) == (["C.webp", "a/b/c.JPEG", "a/z.png", "a.jpg", "b.jpg"], {})


def test_paths_keep_their_spelling_and_order(tmp_path, monkeypatch):
    make(tmp_path, "photos/a.jpg", ".hidden/b.jpg")
    monkeypatch.chdir(tmp_path)
    given = ["missing.txt", "./photos/", "-", ".hidden", "missing.txt"]
    assert list(walk(given)) == ["missing.txt", "./photos/a.jpg", "-", ".hidden/b.jpg", "missing.txt"]


def test_clutter_is_passed_over_and_counted(tmp_path):
    make(tmp_path, "a.jpg", "._a.jpg", ".git/b.jpg", "__MACOSX/a.jpg", "Thumbs.db", "jpg")
    make(tmp_path, "BMW.txt", content=b"BMW and other makers")
    make(tmp_path, "clip.mp4", content=b"\0\0\0\x18ftypmp42")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert found(tmp_path) == (["a.jpg"], {HIDDEN: 3, NOT_PICTURES: 4, VIDEOS: 1})


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
def test_a_picture_is_found_whatever_its_name(tmp_path, format):
    make(tmp_path, "download", "scan.dat", content=solid_image(RED, format=format))
    assert found(tmp_path) == (["download", "scan.dat"], {})


def test_a_broken_link_to_a_picture_is_kept_for_its_error(tmp_path):
    (tmp_path / "gone.jpg").symlink_to("nowhere")
    (tmp_path / "self.jpg").symlink_to("self.jpg")
    (tmp_path / "other").symlink_to("other")
    assert found(tmp_path) == (["gone.jpg", "self.jpg"], {NOT_PICTURES: 1})


def test_links_give_no_photo_twice_and_never_lead_upwards(tmp_path):
    make(tmp_path, "root/z/a.jpg", "outside/b.jpg", "beside.jpg")
    links = {"root/alias": "z", "root/z/loop": "..", "root/up": "..", "root/m": "../outside", "root/n": "../outside"}
    for link, target in {**links, "outside/back": "../root", "outside/again": "."}.items():
        (tmp_path / link).symlink_to(target)
    assert found(tmp_path / "root") == (["m/b.jpg", "z/a.jpg"], {REPEATED: 6})


def test_a_link_into_a_hidden_folder_is_followed(tmp_path):
    make(tmp_path, ".store/cats/a.jpg")
    (tmp_path / "cats").symlink_to(".store/cats")
    assert found(tmp_path) == (["cats/a.jpg"], {HIDDEN: 1})


def test_a_folder_that_cannot_be_listed_is_kept_for_its_error(tmp_path, monkeypatch):
    make(tmp_path, "locked/a.jpg", "open/b.jpg")
    scandir = os.scandir

    def refusing(path):  # permissions do not stop root, who runs the tests in a container
        if path.endswith("locked"):
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert found(tmp_path)[0] == ["locked", "open/b.jpg"]


def test_a_subfolder_can_be_left_out_but_not_the_root(tmp_path):
    make(tmp_path, "a.jpg", "seen/b.png")
    assert found(tmp_path, leave_out=[str(tmp_path / "seen")])[0] == ["a.jpg"]
    assert found(tmp_path, leave_out=[str(tmp_path)])[0] == ["a.jpg", "seen/b.png"]


PIECES = ["", ".", "a", "-", "\n", ".jpg", ".PNG", ".nef", ".txt", ".p\u017fd", "@eaDir", own_name("a", b"", "jpg")]


@given(st.lists(st.sampled_from(PIECES), max_size=3).map("".join))
def test_a_name_that_is_taken_at_a_glance_passes_every_check(name):
    assert Filter().is_sure_to_take("IMG_0001.JPG") and not Filter(["*.jpg"]).is_sure_to_take(name)
    if Filter().is_sure_to_take(name):
        assert has_picture_suffix(name) and not Filter().passes_over(f"photos/{name}", name)
