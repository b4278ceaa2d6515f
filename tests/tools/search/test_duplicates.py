"""`classify search --duplicates`."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from onnx_classify.tools.training import copies

from ...heads.surfaces import classify
from ...support import COFFEE, SAMPLE


def test_copies_are_grouped_with_the_best_first_and_other_shots_are_not(search, library, capfd):
    cat = Image.open(SAMPLE).convert("RGB").resize((320, 240))
    cat.save(library / "original.jpg", quality=92)
    cat = Image.open(library / "original.jpg")
    cat.save(library / "as.png")
    cat.save(library / "b poor.jpg", quality=40)
    cat.resize((160, 120)).save(library / "a half.webp")
    turned = Image.Exif()
    turned[0x0112] = 6
    cat.resize((240, 180)).transpose(Image.ROTATE_90).save(library / "turned.jpg", exif=turned)
    cat.crop((12, 0, 320, 231)).save(library / "moved a little.jpg")
    ImageOps.mirror(cat).save(library / "mirrored.png")
    for name in ("coffee.jpg", "coffee (2).jpg"):
        shutil.copy(COFFEE, library / name)
    before = {path: path.read_bytes() for path in library.iterdir()}
    cats = [f"photos/{name}" for name in ("original.jpg", "as.png", "b poor.jpg", "turned.jpg", "a half.webp")]
    coffees = ["photos/coffee.jpg", "photos/coffee (2).jpg"]
    assert search("photos", "--duplicates") == [{"sources": cats}, {"sources": coffees}]
    assert classify("search", "photos", "--duplicates", "--gallery", "copies.html") == 0
    assert capfd.readouterr().out.splitlines() == [*cats, "", *coffees]
    assert {path: path.read_bytes() for path in library.iterdir()} == before


@pytest.mark.parametrize(("name", "quality"), [("original.jpg", 70), ("original.webp", 70), ("original.png", 0)])
def test_no_copy_comes_before_its_original_however_large(search, library, name, quality):
    Image.open(COFFEE).convert("RGB").resize((333, 250)).save(library / name, quality=quality, optimize=True)
    cup = Image.open(library / name)
    for quality in (60, 70, 80, 100):
        cup.save(library / f"{quality}.jpg", quality=quality)
    cup.save(library / "as.bmp")
    cup.resize((500, 375)).save(library / "enlarged.jpg", quality=90)
    cup.resize((666, 500)).save(library / "doubled.png")
    cup.resize((250, 188)).filter(ImageFilter.SHARPEN).save(library / "small.png")
    [group] = search("photos", "--duplicates")
    assert group["sources"][0] == f"photos/{name}"
    assert {"photos/100.jpg", "photos/as.bmp", "photos/enlarged.jpg", "photos/doubled.png"} <= set(group["sources"])


def test_frames_of_a_fixed_camera_are_not_copies(search, library):
    scene, chance = np.asarray(Image.open(COFFEE).convert("RGB").resize((320, 240))), np.random.default_rng(0)
    for number in range(6):
        frame = chance.normal(scene, 2).clip(0, 255).astype(np.uint8)
        Image.fromarray(frame).save(library / f"{number}.jpg", optimize=True)
    assert search("photos", "--duplicates") == []


def test_a_jpeg_saved_again_alike_is_a_copy_but_not_with_a_digit_changed(search, library, reads):
    form = Image.open(COFFEE).convert("RGB").resize((640, 480))
    for digit in "38":
        (draw := ImageDraw.Draw(form)).rectangle((300, 200, 320, 220), "white")
        draw.text((305, 205), digit, "black")
        form.save(library / f"{digit}.jpg")
    Image.open(library / "3.jpg").save(library / "again.jpg")
    assert Image.open(library / "3.jpg").tobytes() != Image.open(library / "again.jpg").tobytes()
    [group] = search("photos", "--duplicates")
    assert sorted(group["sources"]) == ["photos/3.jpg", "photos/again.jpg"]
    reads.clear()
    assert (search("photos", "--duplicates"), reads) == ([group], [])


def test_a_small_detail_or_a_later_page_tells_two_files_apart(search, library):
    scene = Image.open(COFFEE).convert("RGB").resize((640, 480))
    for name, size in (("left.png", (640, 480)), ("right.jpg", (600, 450))):
        marked = scene.copy()
        ImageDraw.Draw(marked).rectangle((290, 220, 310, 232), "white")
        ImageDraw.Draw(marked).rectangle((left := 290 + 12 * name.startswith("r"), 220, left + 8, 232), "black")
        marked.resize(size).save(library / name)
    for colour in ("red", "blue"):
        Image.open(library / "green.bmp").save(
            library / f"{colour}.tif", save_all=True, append_images=[Image.new("RGB", (8, 8), colour)]
        )
    shutil.copy(library / "red.tif", library / "red 2.tif")
    assert search("photos", "--duplicates") == [{"sources": ["photos/red.tif", "photos/red 2.tif"]}]


def test_a_file_is_not_a_copy_of_itself(search, library, tmp_path):
    (library / "a link.bmp").symlink_to("red.bmp")
    (tmp_path / "album").symlink_to(library)
    assert search("photos", "album", library, "photos/../photos", "--duplicates") == []
    shutil.copy(library / "red.bmp", library / "red 2.bmp")
    assert search("photos", "--duplicates") == [{"sources": ["photos/red.bmp", "photos/red 2.bmp"]}]


def test_the_quick_search_for_pairs_misses_none_that_comparing_all_finds(monkeypatch):
    monkeypatch.setattr(copies, "_ROWS_AT_ONCE", 7)
    chance = np.random.default_rng(0)
    scenes = chance.integers(60, 160, (40, 16, 16, 3)) + chance.integers(-40, 80, (40, 1, 1, 1))
    pictures = (np.repeat(scenes, 3, axis=0) + chance.integers(-2, 3, (120, 1, 1, 1))).astype(np.uint8)
    quick = {frozenset(pair) for pair in copies._alike_pairs(pictures)}
    monkeypatch.setattr(copies, "_near_pairs", lambda *_: [np.triu_indices(120, 1)])
    assert quick == {frozenset(pair) for pair in copies._alike_pairs(pictures)}
    assert 40 < len(quick) < 120
