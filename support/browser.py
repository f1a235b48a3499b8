"""The page in headless Chromium. Set SCREENSHOTS to a folder to keep pictures of it."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
IN_CHROMIUM = [
    pytest.mark.slow,
    pytest.mark.xdist_group("offline"),
    pytest.mark.skipif(CHROMIUM is None, reason="Chromium isn't installed"),
]
DESKTOP, PHONE = {"width": 1180, "height": 820}, {"width": 360, "height": 740}
MARKUP = "<img src=x onerror=alert(1)>"


def look(page, name):
    """Nothing may stick out sideways, on a phone or on a desktop."""
    before = page.viewport_size
    for label, size in (("phone", PHONE), ("desktop", DESKTOP)):
        page.set_viewport_size(size)
        expect(page.locator("html")).to_have_js_property("clientWidth", size["width"])
        assert page.evaluate("() => document.documentElement.scrollWidth") <= size["width"]
        for scheme in ("dark", "light") if (folder := os.environ.get("SCREENSHOTS")) else ():
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder, f"{name}-{label}-{scheme}.png"))
    page.set_viewport_size(before)


def wait_until_drawn(page):
    """For the server's first answers. Until then the page knows no model, and a banner may yet move every button."""
    expect(page.locator("#simulated")).to_be_visible()
    expect(page.locator("button.model").first).to_be_attached()


def reload(page):
    page.reload()
    wait_until_drawn(page)


def visit(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()


def choose(page, name):
    visit(page, "Models")
    page.locator("button.model", has_text=name).click()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)
