"""A real browser, for the tests marked slow."""

import shutil

import pytest

# The lowest ratio, by WCAG's formula, between any visible text and what lies behind it.
LOWEST_CONTRAST = """() => {
    const light = (colour) => {
        const [r, g, b] = colour.match(/[\\d.]+/g)
            .map((v) => (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (node) => {
        const colour = getComputedStyle(node).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
    };
    const hasText = (node) => node.offsetParent && [...node.childNodes].some((c) => c.nodeType === 3 && c.data.trim());
    const ratios = [...document.body.querySelectorAll("*")].filter(hasText)
        .map((node) => light(getComputedStyle(node).color) / light(behind(node)));
    return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture
def page():
    """As wide as a phone. A script error fails the test."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        page, errors = (
            driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 740}),
            [],
        )
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def assert_readable_on_a_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
