import shutil

import pytest

from ...support import BLUE, GREEN, RED, solid_image
from ..servers import serving, wait_for

pytestmark = pytest.mark.slow

GIVE_FILE = """([kind, name, bytes]) => {
    const files = new DataTransfer();
    files.items.add(new File([new Uint8Array(bytes)], name));
    const options = {bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files};
    document.body.dispatchEvent(kind === "drop" ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
}"""


def test_the_page_classifies_by_keyboard_drop_and_paste_on_a_phone(models, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect, hostile_name = playwright.expect, f"<img src=x onerror=alert(1)>{'long' * 30}.jpg"
    with (
        serving(tmp_path, "--config", models / "config.toml", env={"CLASSIFY_API_KEY": "sesame"}) as server,
        playwright.sync_playwright() as driver,
    ):
        page = driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 740})
        expect.set_options(timeout=30_000)
        requested, errors = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        newest = page.locator(".card").first

        with page.expect_file_chooser() as chooser:
            for key in ("Tab", "Tab", "Tab", "Enter"):
                page.keyboard.press(key)
        chooser.value.set_files({"name": hostile_name, "mimeType": "image/jpeg", "buffer": solid_image(RED)})
        expect(newest).to_contain_text("Enter this server's API key")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(newest.locator(".label").first).to_have_text("red")
        expect(newest.locator("h2")).to_have_text(hostile_name)
        expect(newest).to_contain_text("colour on ")

        for kind, colour, label in (("drop", GREEN, "green"), ("paste", BLUE, "blue")):
            page.evaluate(GIVE_FILE, [kind, "photo.jpg", list(solid_image(colour))])
            expect(newest.locator(".label").first).to_have_text(label)
        page.evaluate(GIVE_FILE, ["drop", "notes.txt", list(b"notes")])
        expect(newest).to_contain_text("not an image")

        server.engine.kill()
        wait_for(lambda: not server.is_ready())
        page.evaluate(GIVE_FILE, ["drop", "photo.jpg", list(solid_image(GREEN))])
        expect(newest).to_contain_text("the server is restarting")
        expect(newest.locator(".label").first).to_have_text("green")

        page.get_by_label("Model").select_option("twins")
        expect(page.locator(".card").last.locator(".label").first).to_have_text("<b>crane</b>")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not errors
        assert all(url.removeprefix("blob:").startswith(server.url) for url in requested)
