"""Drives the dashboard in headless Chromium, and checks the layout of every page that a test reads."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

DESKTOP_WIDTH = 1280
PHONE_WIDTH = 360

# Lists the visible elements that cross the viewport's edge, and those that hide a part of their content.
_FIND_CLIPPED_ELEMENTS = """() => [...document.querySelectorAll("body *")].filter(element => {
    const box = element.getBoundingClientRect();
    if (!box.width || element.matches("input, select, option, svg")) return false;
    const hasHiddenContent = getComputedStyle(element).overflow !== "visible"
        && (element.scrollWidth > element.clientWidth || element.scrollHeight > element.clientHeight);
    return box.left < 0 || box.right > document.documentElement.clientWidth || hasHiddenContent;
}).map(element => element.outerHTML.slice(0, 200))"""


@contextmanager
def launch_browser():
    chromium_path = shutil.which("chromium") or pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=["--disable-background-networking"])


def resize_viewport(page, width):
    page.set_viewport_size({"width": width, "height": 800})


def read_text(page, selector):
    """Return the visible text of `selector` with single spaces.

    At both widths, this asserts that nothing overflows or is clipped, and that the page has no script.
    """
    page.wait_for_load_state()
    for width in (PHONE_WIDTH, DESKTOP_WIDTH):
        resize_viewport(page, width)
        assert page.evaluate(_FIND_CLIPPED_ELEMENTS) == [], width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not page.locator("script").count()
    return " ".join(page.inner_text(selector).split())


def assert_shows(page, selector, *expected_texts):
    """Assert that each of `expected_texts` is visible in `selector`, at both widths."""
    desktop_text = read_text(page, selector)
    resize_viewport(page, PHONE_WIDTH)
    phone_text = " ".join(page.inner_text(selector).split())
    resize_viewport(page, DESKTOP_WIDTH)
    for text in (desktop_text, phone_text):
        assert [expected for expected in expected_texts if expected not in text] == [], text
