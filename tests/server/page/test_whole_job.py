"""From the doctor to an answer about a picture, in the page, with real weights."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

import tiny
from support.browser import IN_CHROMIUM, MARKUP, button, choose, look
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
    expect(page.locator(".turn.assistant")).to_contain_text("red", ignore_case=True)
    expect(button(page, "Send")).to_be_visible()
    look(page, "chat")

    page.get_by_label("Message").fill("Describe it in great detail, then tell a long story about it.")
    page.keyboard.press("Enter")
    expect(page.locator(".turn.assistant").nth(1)).not_to_be_empty()
    button(page, "Stop").click()
    cancelled = 'answers_total{model="SmolVLM-256M-Instruct",outcome="cancelled"}'
    wait_for(lambda: "cancelled" in offline_server.call("/metrics").text and offline_server.metric(cancelled) == 1)

    page.get_by_role("link", name="Machine").click()
    expect(page.locator(".gpu", has_text="SmolVLM")).to_have_count(4)
    look(page, "machine")
    choose(page, "SmolVLM")
    button(page, "Stop").click()
    expect(button(page, "Launch")).to_be_enabled()


def test_a_failed_launch_shows_its_finding_and_words_stay_words(page, offline_server):
    offline_server.launch("tiny-llama")
    shutil.copytree(offline_server.models / "tiny-llama", offline_server.models / MARKUP)
    choose(page, MARKUP)
    expect(button(page, "Launch")).to_be_enabled()
    weights = offline_server.models / MARKUP / "model.safetensors"

    def damage_first(route):  # after the page has seen a sound plan
        weights.write_bytes(bytes(weights.stat().st_size))
        route.continue_()

    page.route("**/launch", damage_first)
    button(page, "Launch").click()
    expect(page.locator("#model-status")).to_contain_text(re.compile("launch failed.*checkpoint-damaged"))
    look(page, "failed")

    def say_markup(route):  # this model's words are noise, so it is made to write <, b and > alone
        bias = dict.fromkeys(tiny.byte_tokenizer().encode("<b>"), 100)
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"logit_bias": bias, "temperature": 2}))

    page.route("**/v1/chat/completions", say_markup)
    page.get_by_role("navigation").get_by_role("link", name="Chat").click()
    page.get_by_label("Message").fill(MARKUP)
    button(page, "Send").click()
    expect(page.locator(".turn.assistant")).to_contain_text("<b")
    expect(page.locator(".turn.user")).to_have_text(MARKUP)

    page.get_by_role("link", name="Explain").click()
    page.get_by_label("Log").fill(f"RuntimeError: FlashAttention only supports Ampere GPUs or newer. {MARKUP}")
    button(page, "Explain").click()
    expect(page.locator("#explanation")).to_contain_text(re.compile("attention-unsupported.*onerror", re.DOTALL))
    look(page, "explain")
    assert page.locator("main img, .turn *").count() == 0

    def reason(route):
        assert route.request.post_data_json["separate_reasoning"]
        deltas = [{"reasoning_content": MARKUP}, {"content": "At six."}]
        route.fulfill(body="".join(f"data: {json.dumps({'choices': [{'delta': each}]})}\n\n" for each in deltas))

    page.route("**/v1/chat/completions", reason)
    page.get_by_role("navigation").get_by_role("link", name="Chat").click()
    page.get_by_label("Message").fill("When?")
    button(page, "Send").click()
    expect(page.locator(".turn.assistant").last).to_contain_text("At six.")
    expect(page.locator(".reasoning div")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning div")).to_have_text(MARKUP, use_inner_text=True)
