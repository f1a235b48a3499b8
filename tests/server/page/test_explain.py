"""The Explain view, and answers that aren't the server's."""

import re

from playwright.sync_api import expect

from support.browser import IN_CHROMIUM, MARKUP, button, look, visit

pytestmark = IN_CHROMIUM
LOG = f"""RuntimeError: FlashAttention only supports Ampere GPUs or newer. {MARKUP}
torch.OutOfMemoryError: CUDA out of memory."""


def explain(page, log):
    visit(page, "Explain")
    page.get_by_label("Log").fill(log)
    button(page, "Explain").click()


def test_a_result_has_code_and_goes_with_its_log(page):
    explanation = page.locator("#explanation")
    explain(page, LOG)
    expect(explanation).to_contain_text(re.compile("attention-unsupported.*onerror", re.DOTALL))
    expect(explanation.locator("p code", has_text="spanwise plan").first).to_be_visible()
    expect(explanation).not_to_contain_text("`")
    assert explanation.locator("img").count() == 0
    look(page, "explain")
    page.get_by_label("Log").fill("another log")
    expect(explanation).to_be_empty()

    page.route("**/api/explain", lambda route: None)  # an answer that is slow to come
    with page.expect_request("**/api/explain"):
        button(page, "Explain").click()
    with page.expect_event("requestfailed"):
        page.get_by_label("Log").fill("a third")
    expect(explanation).to_be_empty()


def test_what_a_proxy_answers_is_named_by_its_status(page):
    html = {"content_type": "text/html", "body": MARKUP}
    answers = [(413, html), (401, html), (200, html), (503, {"json": {"error": "no upstream"}})]
    for status, content in answers:
        page.route("**/api/explain", lambda route, _, said=content | {"status": status}: route.fulfill(**said))
        explain(page, "a log")
        expect(page.locator("#explanation .finding")).to_contain_text(f"HTTP {status}")
