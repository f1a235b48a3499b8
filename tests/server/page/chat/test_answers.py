"""How an answer is shown, while it is written and after it has ended."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import IN_CHROMIUM, MARKUP, button, look, visit
from support.chat_page import sent_texts
from support.servers import wait_for

pytestmark = IN_CHROMIUM
CODE = 'def greet(name):\n    print(f"<b>Hello</b>, {name}, on a line that is far too long for the width of a phone")'
RICH = f"""## Greeting

Call **`greet`**, as [the manual](https://example.org/greet) says:

```python
{CODE}
```

| Name | Calls |
| --- | ---: |
| greet | 12 |

1. First
2. Second"""


def clipboard(page):
    return page.evaluate("() => navigator.clipboard.readText()")


def test_markdown_reasoning_speed_and_copying(chat, script):
    page = chat.page
    chat.send("How do I greet?")
    script.write(f"Let me think. {MARKUP}", "reasoning_content")
    expect(chat.answers).to_contain_text("Reasoning…")
    page.route("**/api/markdown", lambda route: route.abort(), times=1)  # it is asked for again
    script.finish(RICH)
    expect(chat.answers.locator(".facts")).to_have_text(re.compile(r"Seer · 7 tokens · [\d.]+ tokens/s"))
    expect(chat.words.locator("pre")).to_have_css("font-family", re.compile("monospace"))
    expect(chat.words.get_by_role("cell", name="12")).to_have_css("text-align", "right")
    expect(chat.answers).not_to_contain_text("Let me think")
    look(page, "chat-markdown")
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text(f"Let me think. {MARKUP}")).to_be_visible()
    button(page, "Copy code").click()
    wait_for(lambda: clipboard(page) == CODE)
    page.evaluate("() => { window.real = navigator.clipboard; delete Navigator.prototype.clipboard }")  # as on http
    button(chat.answers, "Copy").click()
    wait_for(lambda: page.evaluate("() => real.readText()") == RICH)


def test_a_selection_outlasts_the_stream(chat, script):
    select = """(element, [start, end]) => {
      const text = element.firstChild;
      getSelection().setBaseAndExtent(text, start, text, end);
    }"""
    chat.send("Go")
    script.write("Keep these words")
    chat.words.locator("p").evaluate(select, [5, 10])
    script.write(" and **some")
    expect(chat.words).to_contain_text("**some")
    script.write(" more**.\n\nA `second")
    expect(chat.words.locator("strong")).to_have_text("some more")
    assert chat.page.evaluate("() => String(getSelection())") == "these"

    chat.words.locator("p").last.evaluate(select, [3, 9])  # which the next words turn into code
    script.finish("` one.")
    chat.wait()
    with chat.page.expect_response("**/api/models"):
        pass
    assert chat.page.evaluate("() => String(getSelection())") == "second"
    chat.box.click()
    expect(chat.words.locator("code")).to_have_text("second")


def test_every_ending_stays_on_its_answer(chat, script):
    page = chat.page
    chat.send("Stopped")
    script.write("So")
    expect(chat.words).to_have_text(["So"])
    button(page, "Stop").click()
    script.hang_up()
    script.write("Half")
    script.hang_up()
    chat.ask("Broken")
    script.write("Part")
    script.events.put({"error": {"findings": [{"cause": "non-finite", "severity": "error", "message": "NaN."}]}})
    script.hang_up()
    chat.ask("Failed")
    page.route("**/v1/chat/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    chat.ask("Behind a proxy")
    script.finish("")
    chat.ask("Empty")
    script.finish("Whole")
    chat.ask("Fine")
    assert sent_texts(script.requests[-1]) == ["Stopped", "So", "Broken", "Half", "Failed", "Part", "Fine"]
    chat.reload()
    endings = ["You stopped", "broke off", r"failed.*non-finite", r"failed.*502", "without writing", "^$"]
    expect(page.locator(".ending")).to_have_text([re.compile(each) for each in endings])
    expect(page.locator("#turns")).not_to_contain_text("JSON")
    look(page, "chat-endings")


def test_the_newest_text_is_followed_until_the_user_scrolls_up(chat, script):
    page, lines = chat.page, "line\n\n" * 40
    chat.send("Go")
    script.write(f"{lines}first\n\n")
    expect(page.get_by_text("first", exact=True)).to_be_in_viewport()
    visit(page, "Machine")
    script.write(f"{lines}second\n\n")
    expect(chat.words).to_contain_text("second")
    visit(page, "Chat")
    script.write(f"{lines}third\n\n")
    expect(page.get_by_text("third")).to_be_in_viewport()
    page.locator("#transcript").hover()
    page.mouse.wheel(0, -9000)
    expect(chat.questions).to_be_in_viewport()
    script.finish(f"{lines}fourth")
    expect(chat.words).to_contain_text("fourth")
    expect(chat.questions).to_be_in_viewport()


def test_a_conversation_keeps_its_model(chat, script, models):
    page = chat.page
    script.finish("One")
    chat.ask("First")
    visit(page, "Models")
    page.locator("button.model", has_text="Talker").click()
    visit(page, "Chat")
    for status, said in (("restarting", "restarting"), ("stopped", "stopped"), ("loading", "loading (40%)")):
        models["seer"] |= {"status": status, "progress": {"step": "loading", "loaded": 0.4}}
        expect(chat.status).to_contain_text(f"Seer is {said}")
        expect(chat.model).to_have_value("seer")
    chat.box.fill("Too early")
    chat.box.press("Enter")
    look(page, "chat-loading")
    expect(chat.box).to_have_value("Too early")
    chat.model.select_option("talker")
    script.finish("Two")
    chat.ask("Second")
    assert [request["model"] for request in script.requests] == ["seer", "talker"]
    expect(page.locator(".facts")).to_contain_text(["Seer", "Talker"])


@pytest.mark.parametrize("delay", [0, 60])
def test_double_clicks_do_one_thing_and_the_focus_returns(chat, script, delay):
    chat.box.fill("Go")
    button(chat.page, "Send").dblclick(delay=delay)
    script.write("Going")
    expect(chat.words).to_have_text(["Going"])
    expect(chat.answers).to_have_attribute("aria-busy", "true")
    chat.page.keyboard.type("half a dra")
    button(chat.page, "Stop").dblclick(delay=delay)
    expect(chat.answers).to_contain_text("You stopped")
    chat.page.keyboard.type("ft")
    expect(chat.box).to_have_value("half a draft")
    assert len(script.requests) == 1
