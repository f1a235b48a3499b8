import pytest
from playwright.sync_api import expect, sync_playwright

from support.browser import CHROMIUM, DESKTOP, wait_until_drawn

PATIENCE_MS = 240_000  # enough for the doctor, or to load real weights, on a busy machine
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def storage_state():
    """What the browser has kept before the test: nothing."""


@pytest.fixture
def locked_page(browser, offline_server, storage_state):
    """A new tab. An uncaught error, a dialog or a request to another host fails the test."""
    clipboard = ["clipboard-read", "clipboard-write"]
    context = browser.new_context(viewport=DESKTOP, permissions=clipboard, storage_state=storage_state)
    context.set_default_timeout(PATIENCE_MS)
    context.add_init_script("if (location.host) sessionStorage['spanwise-chosen'] ??= 'tiny-llama'")  # quick to plan
    surprises, own = [], (offline_server.url, "data:", "blob:")
    context.on("weberror", lambda each: surprises.append(each.error))
    context.on("dialog", lambda each: (surprises.append(each.message), each.dismiss()))
    context.on("request", lambda each: each.url.startswith(own) or surprises.append(each.url))
    yield context.new_page()
    context.close()
    assert surprises == []


@pytest.fixture
def page(locked_page, offline_server):
    locked_page.context.add_init_script(f"if (location.host) sessionStorage['spanwise-key'] = {offline_server.key!r}")
    locked_page.goto(offline_server.url)
    wait_until_drawn(locked_page)
    return locked_page
