"""From the doctor to an answer about a picture, in the page, with real weights."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import IN_CHROMIUM, button, choose, look, reload
from support.servers import wait_for

pytestmark = IN_CHROMIUM


@pytest.fixture(autouse=True)
def nothing_running(offline_server):
    for entry in offline_server.call("/api/models").json()["models"]:
        offline_server.call(f"/api/models/{entry['uid']}/stop", {})


def test_the_whole_job(page, offline_server, red_circle):
    expect(page.locator("#simulated")).to_contain_text("simulated: 4xRTX4090")
    page.get_by_role("link", name="Machine").click()
    expect(page.locator(".gpu")).to_have_count(4)
    button(page, "Run the doctor").click()
    wait_for(lambda: (machine := offline_server.call("/api/machine").json())["doctor_running"] or machine["doctor"])
    reload(page)
    expect(page.locator("#links .corrupt")).to_have_count(12)
    expect(page.locator("#doctor-findings")).to_contain_text("peer-copy")

    choose(page, "SmolVLM")
    page.get_by_label("GPU 0").check()
    expect(page.locator(".verdict")).to_contain_text("Doesn't fit")
    expect(page.locator("#plan .finding.error")).to_contain_text("out-of-memory")
    expect(button(page, "Launch")).to_be_disabled()
    look(page, "too-large")
    for index in (1, 2, 3):
        page.get_by_label(f"GPU {index}").check()
    page.get_by_label("Context", exact=True).fill("2048")
    expect(page.locator(".verdict")).to_have_text(re.compile("Fits.*2,048 tokens"))
    expect(page.locator("#plan .bar")).to_have_count(4)
    look(page, "fits")
    button(page, "Launch").click()
    expect(page.locator("#model-status progress")).to_be_visible()
    expect(page.locator("#model-status")).to_contain_text("Running in float32 on GPU 0, 1, 2, 3")
    look(page, "running")

    page.locator("#to-chat").click()
    page.locator("#picture").set_input_files(red_circle)
    expect(page.locator(".attachment")).to_contain_text("circle.png")
    page.get_by_label("Message").fill("What colour is this?")
    button(page, "Send").click()
    expect(page.locator(".turn > .markdown")).to_contain_text("red", ignore_case=True)
    expect(button(page, "Send")).to_be_enabled()
    look(page, "chat")

    endless = {"ignore_eos": True}  # so that Stop can't come too late
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    page.get_by_label("Message").fill("Describe it in great detail, then tell a long story about it.")
    page.keyboard.press("Enter")
    expect(page.locator(".turn > .markdown").nth(1)).not_to_be_empty()
    button(page, "Stop").click()
    cancelled = 'answers_total{model="SmolVLM-256M-Instruct",outcome="cancelled"}'
    wait_for(lambda: "cancelled" in offline_server.call("/metrics").text and offline_server.metric(cancelled) == 1)

    page.get_by_role("link", name="Machine").click()
    expect(page.locator(".gpu", has_text="SmolVLM")).to_have_count(4)
    look(page, "machine")
    choose(page, "SmolVLM")
    button(page, "Stop").click()
    expect(button(page, "Launch")).to_be_enabled()
