import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from onnx_classify.config.settings import Limits
from onnx_classify.errors import ConfigError
from onnx_classify.jobs.gallery.page import Gallery
from onnx_classify.jobs.job_options import JobObserver
from onnx_classify.jobs.output.rows import Row
from onnx_classify.jobs.own_files import thumbnail_folder
from onnx_classify.sources.objects import Loader

from ..browser import assert_readable_on_a_phone, expect
from ..heads.surfaces import classify
from ..heads.test_extras import sideways_photo
from ..serving.servers import wait_for
from ..support import BLUE, GREEN, RED, as_flags, solid_image
from ..tools.evaluation.labelled import write_photos
from .collection import make_photos, read_table, write_archive

MARKUP = "<img src=x onerror=alert(1)> #1?.jpg"


def test_thumbnails_are_upright_kept_and_never_taken_for_photos(job, tmp_path, capfd):
    make_photos(tmp_path / "in", 2)
    write_archive(tmp_path / "in" / "a.zip", [("a.jpg", sideways_photo())])
    thumbnails = tmp_path / "in" / thumbnail_folder(Path("page.html"))
    assert job("in", "--archives", "-o", "out.csv", "--gallery", "in/page.html") == 0
    before = {path: path.stat().st_mtime_ns for path in thumbnails.iterdir()}
    assert sorted(Image.open(io.BytesIO(path.read_bytes())).size for path in before) == [(48, 40), (48, 40), (256, 128)]
    (tmp_path / "in" / "new.jpg").write_bytes(solid_image(RED))
    assert job("in", "--archives", "-o", "out.csv", "--resume", "--gallery", "in/page.html") == 0
    assert "shows 4 photos" in capfd.readouterr().err
    assert all(path.stat().st_mtime_ns == written for path, written in before.items())
    assert job("in", "-o", "plain.csv") == 0
    assert len(read_table(tmp_path / "plain.csv")) == 3
    assert job("in/new.jpg", "--gallery", "in/page.html") == 0
    assert len([*thumbnails.iterdir()]) == 1


def test_another_page_is_not_replaced(job, tmp_path):
    make_photos(tmp_path / "in", 1)
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(ConfigError, match="is not a gallery"):
        job("in", "--gallery", "index.html")
    assert job("in", "--gallery", "index.html", "--overwrite") == 0


def open_rows(page, path, rows, title="Photos labelled by m", **options):
    gallery = Gallery(str(path), title, Loader(Limits(), None), JobObserver(), **options)
    for row in rows:
        gallery.add(*(row if isinstance(row, tuple) else [row]))
    gallery.finish()
    page.goto(path.as_uri())


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def save_corrections(page, path):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save CSV").click()
    download.value.save_as(path)
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))


@pytest.mark.slow
def test_the_page_groups_searches_filters_and_shows_failures(job, tmp_path, page):
    write_photos(
        tmp_path / "in", {"sure.jpg": RED, "pale_one.jpg": (150, 100, 100), MARKUP: BLUE, "grey.jpg": (99, 99, 99)}
    )
    (tmp_path / "in" / "bad.jpg").write_bytes(b"text")
    job("in", "--min-score", 0.5, "--gallery", "my #1.html", "-o", "out.jsonl")
    assert [len(row.get("predictions", ())) for row in read_table(tmp_path / "out.jsonl")] == [1, 0, 0, 1, 1]
    page.goto((tmp_path / "my #1.html").as_uri())
    names = page.locator("figure small")
    expect(page.locator("img").first).to_have_js_property("naturalWidth", 48)
    expect(page.locator("figure").first).to_contain_text("33.3% perhaps red")
    assert_readable_on_a_phone(page)
    page.set_viewport_size({"width": 1000, "height": 1500})
    expect(page.locator("h2")).to_have_text(["Low score (1)", "red (2)", "blue (1)", "Failed (1)"])
    expect(page.locator(".failed")).to_contain_text("unsupported_format")
    page.get_by_label("Show").select_option(label="red (3)")
    expect(names).to_have_text(["in/grey.jpg", "in/pale_one.jpg", "in/sure.jpg"])
    page.get_by_label("Show").select_option(label="everything")
    page.get_by_label("Order").select_option("rising")
    page.get_by_label("to", exact=True).fill("90")
    expect(names).to_have_text(["in/grey.jpg", "in/pale_one.jpg"])
    page.get_by_label("Search").fill("RED pale one")
    expect(names).to_have_count(1)
    page.get_by_label("Search").fill("onerror")
    expect(page.locator("#count")).to_contain_text("None of 5")
    page.get_by_label("to", exact=True).fill("")
    page.get_by_role("button", name=f"Enlarge in/{MARKUP}").click()
    expect(page.get_by_role("link", name="Open the original")).to_be_visible()
    assert page.locator("dialog img").evaluate("image => decodeURIComponent(image.src)").endswith(MARKUP)
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    expect(names).to_have_text([f"in/{MARKUP}"])


@pytest.mark.slow
def test_labels_by_mouse_and_keyboard_are_undone_kept_and_read_by_eval(job, colour_model, tmp_path, page, capfd):
    write_photos(tmp_path / "in", {'a, "b".jpg': RED, "c.jpg": RED, "d.jpg": RED, "e.jpg": GREEN, "f.jpg": BLUE})
    job("in", "--gallery", "page.html")
    page.set_viewport_size({"width": 1000, "height": 1500})
    page.goto((tmp_path / "page.html").as_uri())
    figures, yours = page.locator("figure"), page.locator("main .yours")
    figures.nth(0).click()
    figures.nth(2).click(modifiers=["Shift"])
    page.get_by_role("button", name="2 blue").click()
    expect(yours).to_have_text(["✓ blue"] * 3)
    press(page, "ArrowDown", "y", "l")
    page.keyboard.type("GREEN\n")
    press(page, "ArrowUp", "ArrowUp", "Enter", "1", "Delete", "Escape")
    expect(yours).to_have_text(["✓ red", "✓ blue", "✓ blue", "✓ green"])
    # Closing the photo goes back in the history, which would cancel a reload that came first.
    wait_for(lambda: page.evaluate("history.state") is None)
    page.reload()
    expect(yours).to_have_count(4)
    press(page, "Control+z")
    expect(yours).to_have_text(["✓ red", "✓ blue", "✓ blue", "✓ blue", "✓ green"])
    job("in", "--gallery", "page.html")
    page.reload()
    rows = save_corrections(page, saved := tmp_path / "Downloads" / "corrections.csv")
    assert [*rows[0].values()][:4] == [str(tmp_path / 'in/a, "b".jpg'), "red", 'in/a, "b".jpg', ""]
    capfd.readouterr()
    assert classify("eval", saved, *as_flags(colour_model), "--json") == 0
    assert json.loads(capfd.readouterr().out)["top1"] == pytest.approx(3 / 5)

    write_photos(tmp_path / "in", {"c.jpg": GREEN})
    with pytest.raises(ConfigError, match=r"replaced or edited, such as in/c\.jpg"):
        job("in", "--reviewed", saved)
    job("in", "--gallery", "page.html")
    page.reload()
    expect(yours).to_have_count(4)


@pytest.mark.slow
def test_clearing_a_label_takes_it_out_of_the_table(job, tmp_path, page):
    write_photos(tmp_path / "in", {"a.jpg": RED})
    (fixes := tmp_path / "fixes.csv").write_text("path,label\nin/a.jpg,fox\n")
    job(*(command := ("in", "-o", "out.jsonl", "--resume", "--reviewed", fixes)), "--gallery", "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    press(page, "ArrowRight", "Delete")
    assert [row["label"] for row in save_corrections(page, fixes)] == [""]
    job(*command)
    assert read_table(tmp_path / "out.jsonl")[0]["reviewed_label"] is None


@pytest.mark.slow
def test_doubts_are_told_apart_scores_filter_as_shown_and_text_stays_text(tmp_path, page):
    rows = [
        Row("=a.jpg", None, MARKUP, 0.89996, unknown=True),
        Row("b.tif", 2, "__proto__", 0.2, low_score=True),
        Row("c.jpg", None, "cat", 0.90004, reviewed_label="</script>"),
    ]
    page.set_viewport_size({"width": 1000, "height": 1500})
    open_rows(page, tmp_path / "page.html", rows)
    expect(page.locator("h2")).to_have_text(["Unknown (1)", "Low score (1)", "cat (1)"])
    page.locator("figure").first.click()
    press(page, "Shift+ArrowRight", "l")
    page.keyboard.type('=SUM(1,"é")\n')
    saved = [(row["source"], row["label"], row["frame"]) for row in save_corrections(page, tmp_path / "saved.csv")]
    assert saved == [("'=a.jpg", '\'=SUM(1,"é")', ""), ("b.tif", '\'=SUM(1,"é")', "2"), ("c.jpg", "</script>", "")]
    page.get_by_label("from").fill("90")
    page.get_by_label("to", exact=True).fill("90")
    expect(page.locator("figure span")).to_have_text([f"Unknown: 90.0% {MARKUP}", "90.0% cat"])

    hits = [(Row("z.jpg", score_1=0.9), "Copies 1"), (Row("y.jpg", score_1=0.1), "Copies 1")]
    open_rows(page, tmp_path / "hits.html", [(Row("x.jpg"), "Copies 2"), *hits], title="<b>Copies")
    expect(page.locator("h1, h2")).to_have_text(["<b>Copies", "Copies 2 (1)", "Copies 1 (2)"])
    expect(page.locator("figcaption")).to_have_text(["x.jpg", "90.0%z.jpg", "10.0%y.jpg"])


@pytest.mark.slow
def test_a_moved_page_finds_its_pictures_or_says_that_it_cannot(job, tmp_path, page):
    write_photos(tmp_path / "trip/in", {"a.jpg": RED})
    job("trip/in", "--gallery", "trip/page.html")

    def enlarge(path):
        page.goto(path.as_uri())
        expect(page.locator("figure img")).to_have_js_property("naturalWidth", 48)
        page.locator("figure").dblclick()
        expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 48)

    link = page.get_by_role("link", name="Open the original")
    enlarge(shutil.copy(tmp_path / "trip/page.html", tmp_path / "alone.html"))
    expect(link).to_have_attribute("href", (tmp_path / "trip/in/a.jpg").as_uri())
    moved = (tmp_path / "trip").rename(tmp_path / "moved")
    enlarge(moved / "page.html")
    expect(link).to_have_attribute("href", (moved / "in/a.jpg").as_uri())
    shutil.rmtree(moved / "in")
    enlarge((moved / "page.html").rename(moved / "sent.html"))
    expect(page.locator("dialog")).to_contain_text("This is the thumbnail")
    expect(link).to_have_count(0)


@pytest.mark.slow
def test_of_twenty_thousand_photos_only_those_scrolled_to_are_drawn(tmp_path, page):
    open_rows(page, tmp_path / "page.html", [Row(f"gone/{n}.jpg", None, f"c{n % 900}", n / 2e4) for n in range(20_000)])
    page.get_by_label("Order").select_option("rising")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.get_by_text("gone/19999.jpg")).to_be_in_viewport()
    page.reload()
    expect(page.get_by_text("gone/19999.jpg")).to_be_in_viewport()
    assert page.locator("figure").count() < 100
    press(page, "Control+a", "y")
    page.reload()
    assert len(save_corrections(page, tmp_path / "saved.csv")) == 20_000
    page.get_by_label("Search").fill("19999")
    expect(page.locator("figure")).to_have_count(1)


@pytest.mark.slow
def test_a_typed_label_takes_the_last_key_that_is_not_in_use(tmp_path, page):
    open_rows(page, tmp_path / "page.html", [Row(f"{name}.jpg", None, name, 0.5) for name in "abcdefghij"])
    press(page, "ArrowRight", "9", "l", "x", "Enter")
    page.reload()
    expect(page.locator("#shortcuts button")).to_have_text([f"{n} {name}" for n, name in enumerate("abcdefgxi", 1)])


@pytest.mark.slow
def test_a_browser_that_keeps_nothing_says_so_and_still_saves(tmp_path, page):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    open_rows(page, tmp_path / "page.html", [Row("a.jpg", None, "cat", 0.5)])
    press(page, "ArrowRight", "y")
    expect(page.get_by_role("alert")).to_be_visible()
    assert [row["label"] for row in save_corrections(page, tmp_path / "saved.csv")] == ["cat"]
