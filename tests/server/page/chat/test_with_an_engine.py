"""The chat with a real engine behind it, and a tiny model whose context is 256 tokens."""

import json
import re

import pytest
from playwright.sync_api import expect

import tiny
from support.browser import IN_CHROMIUM, MARKUP, visit
from support.chat_page import ChatPage

pytestmark = IN_CHROMIUM
ATTACK = f"<script>alert(1)</script> {MARKUP} [a](javascript:alert(1)) ![b](https://example.org/b.png) **c**"
ONLY_X = {"logit_bias": dict.fromkeys(tiny.byte_tokenizer().encode("x"), 100)}


@pytest.fixture(scope="module", autouse=True)
def launched(offline_server):
    assert offline_server.launch("tiny-llama")["status"] == "ready"
    yield
    offline_server.call("/api/models/tiny-llama/stop", {})


def steered(page, fields):
    """The model's own words are noise, so each request is given these fields too."""
    page.route("**/v1/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))
    return ChatPage(page)


def test_a_model_that_writes_html_and_script(page):
    schema = {"type": "json_schema", "json_schema": {"name": "attack", "schema": {"const": ATTACK}}}
    chat = steered(page, {"response_format": schema})
    chat.ask(MARKUP)
    expect(chat.words).to_contain_text(f"<script>alert(1)</script> {MARKUP} [a](javascript:alert(1)) Picture: b c")
    expect(chat.questions).to_have_text(MARKUP)
    expect(chat.titles).to_have_text(MARKUP)
    tags = chat.words.locator("*").evaluate_all("(all) => all.map((each) => each.href ?? each.localName)")
    assert tags == ["p", "https://example.org/b.png", "strong"]
    expect(page.locator("main img")).to_have_count(0)


def test_a_full_context_cuts_an_answer_and_then_drops_old_turns(page):
    chat = steered(page, ONLY_X)
    chat.ask("word " * 44)
    expect(chat.answers).to_contain_text("the end of the context")
    chat.set("Length", "3")
    chat.ask("word " * 60)
    expect(chat.answers.last).to_contain_text(re.compile("failed.*context-overflow"))
    chat.ask("hi")
    expect(chat.words.last).to_have_text("xxx")
    expect(chat.answers.last).to_contain_text(re.compile("no longer sees the oldest 1 turn.*reached the length", re.S))

    messages = [{"role": role, "text": "word " * 20} for role in ("user", "assistant")] * 150
    chat.bring("long.json", json.dumps({"format": "spanwise-chat", "version": 1, "messages": messages}).encode())
    expect(chat.questions).to_have_count(150)
    chat.set("Length", "3")
    chat.ask("hi")
    expect(chat.words.last).to_have_text("xxx")
    expect(chat.answers.last).to_contain_text("no longer sees the oldest turns")


def test_a_model_that_is_stopped_while_another_view_is_open(page, offline_server):
    chat = steered(page, ONLY_X | {"n": 16})  # far from its end when the model is stopped
    chat.send("hi")
    expect(chat.words).to_contain_text("x")
    page.evaluate("() => { location.hash = 'machine' }")
    offline_server.call("/api/models/tiny-llama/stop", {})
    visit(page, "Chat")
    expect(page.get_by_text("The model was stopped before")).to_be_in_viewport()
    expect(chat.status).to_contain_text("tiny-llama is stopped")
    expect(chat.answers).not_to_contain_text("overloaded")
