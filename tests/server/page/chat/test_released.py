"""What the page of release 0411e12 kept in a browser opens whole."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import IN_CHROMIUM, button, choose
from support.chat_page import picture, sent_pictures, sent_texts

pytestmark = IN_CHROMIUM
STORED = Path(__file__).parents[3] / "release" / "0411e12" / "browser.json"


@pytest.fixture
def storage_state(offline_server):
    [kept] = json.loads(STORED.read_text())["origins"]
    return {"cookies": [], "origins": [kept | {"origin": offline_server.url}]}


def test_conversations_with_their_versions_pictures_settings_and_drafts(chat, script):
    expect(chat.titles).to_have_text(["What is it?", "First"])
    expect(chat.words).to_have_text(["A red square."])
    expect(chat.box).to_have_value("And th")
    chat.send("And this?")
    script.finish("A blue one.")
    chat.wait()
    [request] = script.requests
    assert sent_texts(request) == ["Be brief.", "What is it?", "A **red** square.", "And this?"]
    assert sent_pictures(request) == [picture("red", (4, 3)), picture("blue", (4, 3))]
    assert (request["model"], request["temperature"], request["max_tokens"]) == ("seer", 0, 99)
    button(chat.page, "First").click()
    expect(chat.words).to_have_text(["Another one."])
    button(chat.page, "Previous version").click()
    expect(chat.words).to_have_text(["One."])


def test_what_was_typed_for_a_model(page):
    choose(page, "tiny-llama")
    expect(page.get_by_label("Context", exact=True)).to_have_value("123")
