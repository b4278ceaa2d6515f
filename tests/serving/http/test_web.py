import base64
import csv
import io

import numpy as np
import pytest
from PIL import Image

from ...browser import assert_readable_on_a_phone, expect
from ...heads.test_extras import sideways_photo, write_red_finder
from ...support import BLUE, GREEN, RED, as_flags, solid_image
from ..servers import serving
from ..volume import RED_PHOTO, Volume, reload

pytestmark = pytest.mark.slow

GIVE_FILE = """([kind, name, bytes]) => {
    const files = new DataTransfer();
    files.items.add(new File([new Uint8Array(bytes)], name));
    const options = {bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files};
    document.body.dispatchEvent(kind === "drop" ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
}"""


def drop(page, content, name="photo.jpg", kind="drop"):
    page.evaluate(GIVE_FILE, [kind, name, list(content)])
    return page.locator(".card").first


def test_the_page_classifies_by_keyboard_drop_and_paste_and_saves_every_models_answers(page, models, tmp_path):
    odd_name, requested = f'="<img src=x onerror=alert(1)>{"long" * 30}.jpg', []
    page.on("request", lambda request: requested.append(request.url))
    with serving(tmp_path, "--config", models / "config.toml", env={"CLASSIFY_API_KEY": "sesame"}) as server:
        page.goto(server.url)
        newest, status = page.locator(".card").first, page.locator("#status")
        with page.expect_file_chooser() as chooser:
            for key in ("Tab", "Tab", "Tab", "Enter"):
                page.keyboard.press(key)
        chooser.value.set_files({"name": odd_name, "mimeType": "image/jpeg", "buffer": solid_image(RED)})
        expect(status).to_contain_text("Enter this server's API key.")
        for key, message in (("barley", "That API key is wrong."), ("sesame", "")):
            page.get_by_label("API key").fill(key)
            expect(status).to_have_text(message)
        expect(newest.locator(".label").first).to_have_text("red")
        expect(newest.locator("h2")).to_have_text(odd_name)

        for kind, colour, label in (("drop", GREEN, "green"), ("paste", BLUE, "blue")):
            expect(drop(page, solid_image(colour), kind=kind).locator(".label").first).to_have_text(label)
        expect(drop(page, b"notes", "notes.txt").locator(".note")).to_contain_text("Try a JPEG or PNG")
        expect(page.locator("#finished")).to_have_text("3 of 4 classified, 1 failed")
        assert page.locator("[aria-live], [role=status] .card").count() == 0

        page.get_by_label("Model").select_option("twins")
        expect(page.locator(".card").last.locator(".label")).to_have_text(["<b>crane</b>"] * 2 + ["blå", "red"])
        expect(page.locator("#finished")).to_have_text("3 of 4 classified, 1 failed")
        assert_readable_on_a_phone(page)
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
        assert [(row["source"], row["model"], row["label_1"]) for row in rows[:2]] == [
            (f"'{odd_name}", "colour", "red"),
            (f"'{odd_name}", "twins", "<b>crane</b>"),
        ]
        assert [bool(row["error"]) for row in rows] == [False] * 6 + [True]

        page.get_by_role("link", name="API reference").click()
        expect(page.locator(".opblock-summary-path").first).to_contain_text("/predict")
        page.go_back()
        expect(status).to_contain_text("Enter this server's API key.")
        expect(page.get_by_label("API key")).to_have_value("")
        assert all(url.removeprefix("blob:").startswith(server.url) for url in requested)


def test_a_photo_waits_for_a_server_that_comes_back_with_another_model(page, colour_model, tmp_path):
    with serving(tmp_path, *as_flags(colour_model)) as server:
        page.goto(server.url)
        expect(page.get_by_label("Model")).to_have_value("colour")
    card = drop(page, solid_image(GREEN))
    expect(page.locator("#status")).to_contain_text("cannot be reached")
    with serving(tmp_path, *as_flags(colour_model), env={"CLASSIFY_NAME": "other"}, port=server.port):
        expect(card).to_contain_text("other on ")
        expect(page.get_by_label("Model")).to_have_value("other")


def test_a_proxys_502_is_retried_and_a_hanging_request_can_be_cancelled_or_times_out(page, server):
    page.clock.install()
    page.add_init_script("delete AbortSignal.any")  # Safari has had it only since 17.4.
    page.goto(server.url)
    page.route("**/predict?*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    card = drop(page, solid_image(RED))
    expect(card.locator(".label").first).to_have_text("red")

    page.route("**/predict?*", lambda route: None, times=2)
    with page.expect_request("**/predict?*"):
        drop(page, solid_image(BLUE))
    expect(page.locator("progress")).to_have_attribute("value", "1")
    card.get_by_role("button", name="Cancel").click()
    with page.expect_request("**/predict?*"):
        card.get_by_role("button", name="Try again").click()
    page.clock.fast_forward(61_000)
    expect(card).to_contain_text("took too long")
    page.get_by_role("button", name="Retry the failed").click()
    expect(card.locator(".label").first).to_have_text("blue")


def test_the_picture_is_the_models_own_and_a_click_shows_where_it_looked(page, tmp_path):
    def shown(selector, source):
        uri = card.locator(selector).evaluate(f"node => node.{source}")
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))), int)

    (tmp_path / "pad.toml").write_text('resize = "pad"')
    with serving(tmp_path, "-m", write_red_finder(tmp_path / "m.onnx", True), "--recipe", "pad.toml") as server:
        page.goto(server.url)
        card = drop(page, sideways_photo())
        expect(card.get_by_text("The model's crop")).to_be_visible()
        card.get_by_role("button", name="Show where it looked").click()
        expect(card.locator("canvas")).to_be_visible()
        picture, heat = shown("img", "src"), shown("canvas", "toDataURL()")
        assert picture.shape[:2] == heat.shape[:2] == (16, 32)
        for redness in (picture[..., 0] - picture[..., 1], heat[..., 0]):
            assert np.unravel_index(redness.argmax(), (16, 32)) == pytest.approx((4, 21), abs=3)

        for format in ("TIFF", "PNG"):
            Image.new("RGBA", (8, 8)).save(clear := io.BytesIO(), format)
            expect(drop(page, clear.getvalue()).locator("img")).to_be_visible()
            assert shown("img", "src").min() == 255


def test_the_answers_of_a_model_that_has_been_replaced_stay_until_they_are_renewed(page, tmp_path):
    volume = Volume(tmp_path)
    with serving(tmp_path, *volume.flags) as server:
        page.goto(server.url)
        expect((card := drop(page, RED_PHOTO)).locator(".label").first).to_have_text("red")
        volume.swap("german")
        reload(server)
        page.route("**/predict?*", lambda route: route.fulfill(status=500, body="no"), times=1)
        page.evaluate("window.dispatchEvent(new Event('focus'))")
        expect(card.locator(".note")).to_contain_text("could not do this")
        expect(card.locator("h3")).to_contain_text("an earlier version")
        expect(card.locator(".label").first).to_have_text("red")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        row = next(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
        assert (row["label_1"], row["outdated"]) == ("red", "true")
        card.get_by_role("button", name="Try again").click()
        expect(card.locator(".label").first).to_have_text("rot")

        # The weights, and so the model's hash, stay the same.
        (tmp_path / "labels.txt").write_text("bleu\nrouge\nvert\n")
        reload(server)
        drop(page, RED_PHOTO)
        expect(page.locator(".card li:first-child .label")).to_have_text(["rouge", "rouge"])


def test_a_new_recipes_heat_map_comes_with_that_recipes_picture(page, tmp_path):
    (recipe := tmp_path / "own.toml").write_text('resize = "pad"')
    with serving(tmp_path, "-m", write_red_finder(tmp_path / "m.onnx", True), "--recipe", recipe) as server:
        page.goto(server.url)
        expect((card := drop(page, sideways_photo())).locator("img")).to_have_js_property("naturalHeight", 16)
        # The page must not depend on hearing of the reload in time.
        listed = server.client.get("/models").json()
        page.route("**/models", lambda route: route.fulfill(json=listed))
        recipe.write_text('resize = "stretch"')
        reload(server)
        card.get_by_role("button", name="Show where it looked").click()
        expect(card.locator("canvas")).to_have_js_property("height", 32)
        expect(card.locator("img")).to_have_js_property("naturalHeight", 32)


def test_a_cancelled_photo_has_not_failed_and_only_its_own_button_sends_it_again(page, server):
    page.goto(server.url)
    page.route("**/predict?*", lambda route: None, times=1)
    with page.expect_request("**/predict?*"):
        drop(page, solid_image(BLUE))
    page.get_by_role("button", name="Cancel the rest").click()
    drop(page, b"notes", "notes.txt")
    drop(page, solid_image(RED))
    expect(page.locator("#finished")).to_have_text("1 of 3 classified, 1 failed, 1 cancelled")
    page.get_by_role("button", name="Retry the failed").click()
    page.get_by_label("Model").select_option("twins")
    expect(page.locator(".card").first).to_contain_text("twins on")
    expect(page.locator("#finished")).to_have_text("1 of 3 classified, 1 failed, 1 cancelled")
    page.locator(".card").last.get_by_role("button", name="Try again").click()
    expect(page.locator("#finished")).to_have_text("2 of 3 classified, 1 failed")


def test_an_upload_that_is_always_reset_is_given_up(page, server):
    attempts = []
    page.goto(server.url)
    page.route("**/predict?*", lambda route: attempts.append(route.abort("connectionreset")))
    expect(drop(page, solid_image(RED)).locator(".note")).to_contain_text("cut off")
    expect(page.locator("#finished")).to_have_text("0 of 1 classified, 1 failed")
    assert len(attempts) == 3
