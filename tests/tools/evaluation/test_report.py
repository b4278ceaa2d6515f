import shutil

import numpy as np
import pytest

from onnx_classify.models.labels.imagenet import imagenet_labels

from ...support import as_flags, run_classify
from .labelled import write_colour_classes, write_linear_model, write_photos

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture
def open_report(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium")
    faults = []

    def open_report(*arguments, width):
        report = tmp_path / "report.html"
        assert run_classify("eval", *arguments, "--report", report).returncode == 0
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url == report.as_uri() or faults.append(request.url))
        page.goto(report.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield open_report
    assert not faults


@pytest.mark.parametrize("width", [360, 1280])
def test_a_few_classes_get_the_whole_matrix_and_their_mistakes(open_report, colour_model, tmp_path, width):
    page = open_report(write_colour_classes(tmp_path / "photos"), *as_flags(colour_model), width=width)
    assert page.locator("#matrix tbody td").all_inner_texts() == ["2", "1", "", "", "1", "", "", "", "2"]
    assert page.locator("#mistakes img").evaluate("image => image.naturalWidth") == 32
    assert "wrong.jpg" in page.inner_text("#mistakes")


@pytest.mark.parametrize("width", [360, 1280])
def test_a_thousand_classes_get_a_labelled_close_up(open_report, tmp_path, width):
    matrix = np.zeros((3, 1000))
    matrix[0, 7] = 5
    model = write_linear_model(tmp_path / "wide.onnx", matrix)
    (tmp_path / "labels.txt").write_text("".join(f"{MARKUP} {index}\n" for index in range(1000)))
    photos = write_photos(tmp_path / "photos", {f"{index}/a.jpg": (200, 0, 0) for index in range(1000)})
    page = open_report(photos, "-m", model, "--labels", tmp_path / "labels.txt", "--recipe", "basic", width=width)

    assert 8 <= page.locator("#matrix tbody tr").count() <= 16
    assert page.locator("img[src=x]").count() == 0
    page.select_option("#focus", "912")
    assert page.locator("#matrix tbody th").all_text_contents() == [f"{MARKUP} 912", f"{MARKUP} 7"]
    page.click("#map canvas", position={"x": 3, "y": 170})
    assert 400 < int(page.input_value("#focus")) < 600
    page.click("#classes th:last-child button")
    assert page.locator("#classes tbody td").first.inner_text() == "7"
    page.fill("#filter", "912")
    assert page.locator("#classes tbody tr:visible").count() == 1


def test_the_worst_class_is_in_the_close_up_and_can_be_found_by_any_name(open_report, tmp_path):
    model = write_linear_model(tmp_path / "wide.onnx", np.pad(np.eye(3), ((0, 0), (0, 997))))
    colours = [(200, 0, 0), (0, 200, 0), (0, 0, 200)]
    pairs = {f"{index}/{copy}.jpg": colours[0] for index in range(10, 40) for copy in range(2)}
    spread = {f"285/{number}.jpg": colour for number, colour in enumerate(colours)}
    (tmp_path / "labels.txt").write_text("\n".join(imagenet_labels().names))
    page = open_report(
        write_photos(tmp_path / "photos", pairs | spread), "-m", model, "--labels", tmp_path / "labels.txt", width=1280
    )
    assert "Egyptian cat" in page.locator("#matrix tbody th").all_text_contents()
    assert "These are 24 of the 63 mistakes" in page.inner_text("body")
    page.click("#classes tbody tr:has-text('Egyptian cat')")
    assert [text.split("/")[-2] for text in page.locator("#mistakes small").all_inner_texts()] == ["285"] * 3
    page.locator("#matrix tbody tr:has-text('Egyptian cat') td.lists-mistakes").first.click()
    assert page.locator("#mistakes img").count() == 1
    page.select_option("#labelled", "")
    page.select_option("#predicted", "")
    page.click("#show-all")
    assert page.locator("#mistakes img").count() == 63
    for typed, rows in (("n02124075", 1), ("egyptian_cat", 1), ("285", 1), ("unicorn", 0)):
        page.fill("#filter", typed)
        assert (page.locator("#classes tbody tr:visible").count(), bool(page.inner_text("#no-match"))) == (
            rows,
            not rows,
        )


def test_a_figure_stands_apart_from_its_name(open_report, colour_model, tmp_path):
    page = open_report(write_colour_classes(tmp_path / "photos"), *as_flags(colour_model), "--min-score", 0, width=360)
    assert "answered    " in page.inner_text(".remarks")
