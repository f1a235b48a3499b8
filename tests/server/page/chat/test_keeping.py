"""Conversations last: through reloads, edits, deletion, other tabs and files."""

import json

from playwright.sync_api import expect

from spanwise.cli.saved_chat import load_chat, save_chat
from spanwise.engine.request import Media, Message
from support.browser import IN_CHROMIUM, PHONE, button, look, wait_until_drawn
from support.chat_page import ChatPage, picture, sent_pictures, sent_texts
from support.servers import wait_for

pytestmark = IN_CHROMIUM
RED, BLUE = picture("red"), picture("blue")


def test_a_reload_keeps_everything(chat, script):
    chat.set("System prompt", "Be brief.")
    chat.set("Temperature", "0")
    chat.set("Length", "99")
    chat.attach(red=RED)
    chat.send("What is it?")
    script.write("Half of ")
    expect(chat.words).to_have_text(["Half of"])
    script.finish("it.")
    chat.wait()
    chat.attach(blue=BLUE)
    expect(chat.page.locator(".attachment")).to_be_visible()
    chat.box.fill("And th")
    chat.reload()
    expect(chat.words).to_have_text(["Half of it."])
    expect(chat.box).to_have_value("And th")
    chat.send("And this?")
    script.write("A sq")
    expect(chat.words.last).to_have_text("A sq")
    request = script.requests[1]
    assert sent_texts(request) == ["Be brief.", "What is it?", "Half of it.", "And this?"]
    assert (sent_pictures(request), request["temperature"], request["max_tokens"]) == ([RED, BLUE], 0, 99)
    wait_for(lambda: "A sq" in chat.stored(), seconds=30)
    chat.reload()
    expect(chat.words.last).to_have_text("A sq")
    expect(chat.answers.last.locator(".ending")).not_to_be_empty()


def test_the_list_opens_deletes_and_restores(chat, script):
    page = chat.page
    chat.send("First")
    script.write("One")
    button(page, "New chat").click()
    expect(chat.answers).to_have_count(0)
    chat.box.fill("Never sent")
    script.finish(", written unseen.")
    wait_for(lambda: "written unseen" in chat.stored())
    expect(chat.titles).to_have_text(["First", "Never sent"])  # so the list won't be reordered under a click
    button(page, "First").click()
    expect(chat.words).to_have_text(["One, written unseen."])
    button(page, "Delete First").dblclick()
    expect(chat.titles).to_have_text(["Never sent"])
    expect(button(page, "Undo")).to_be_focused()
    button(page, "New chat").click()
    chat.box.fill("Erased")
    chat.box.fill("")
    button(page, "Undo").click()
    expect(chat.words).to_have_text(["One, written unseen."])
    button(page, "Delete Never sent").click()
    expect(chat.notices).to_contain_text("Never sent")
    chat.reload()
    expect(chat.titles).to_have_text(["First"])
    button(page, "New chat").click()
    chat.set("System prompt", "Worth keeping by itself.")
    page.set_viewport_size(PHONE)
    button(page, "Chats").click()
    look(page, "chat-list")
    button(page, "First").click()
    expect(chat.box).to_be_focused()
    expect(chat.titles).to_have_count(2)


def test_editing_and_regenerating_keep_the_earlier_versions(chat, script):
    page = chat.page
    for question, answer in (("A?", "a"), ("B?", "b")):
        script.finish(answer)
        chat.ask(question)
    expect(chat.words).to_have_text(["a", "b"])
    script.finish("b again")
    button(chat.answers.last, "Regenerate").dblclick()
    expect(chat.words).to_have_text(["a", "b again"])
    button(page, "Edit").first.click()
    page.get_by_label("Edited text").fill("C?")
    chat.reload()
    expect(button(page, "Send")).to_be_enabled()
    expect(chat.box).to_be_focused()
    look(page, "chat-edit")
    script.finish("c")
    page.get_by_label("Edited text").press("Enter")
    expect(chat.words).to_have_text(["c"])
    assert [*map(sent_texts, script.requests[2:])] == [["A?", "a", "B?"], ["C?"]]
    button(page, "Previous version").click()
    expect(chat.words).to_have_text(["a", "b again"])
    button(chat.answers.last, "Previous version").click()
    expect(chat.words).to_have_text(["a", "b"])


def test_files_go_both_ways_between_the_terminal_and_the_page(chat, script, tmp_path):
    messages = [
        Message.of("system", "Be brief."),
        Message("user", ("Before", Media("image", RED), "après 🙂", Media("image", picture("blue", kind="TIFF")))),
        Message.of("assistant", "Two squares."),
    ]
    save_chat(str(path := tmp_path / "chat.json"), messages)
    chat.drop("chat.json", b"\xef\xbb\xbf" + path.read_bytes())
    expect(chat.words).to_have_text(["Two squares."])
    script.finish("Cut", "length")
    chat.ask("More")
    with chat.page.expect_download() as download:
        button(chat.page, "Export").click()
    exported = download.value.path()
    assert load_chat(str(exported)) == [*messages, Message.of("user", "More"), Message.of("assistant", "Cut")]
    assert sent_pictures(script.requests[0]) == [*messages[1].images]
    chat.bring("again.json", exported.read_bytes())
    expect(chat.titles).to_have_count(2)
    expect(chat.answers.last).to_contain_text("Cut off")

    saved = json.loads(path.read_text())
    question = saved["messages"][1]
    for change, why in (
        ({"version": 2}, "newer Spanwise"),
        ({"format": "other"}, '"format"'),
        ({"messages": [question | {"images": ['"><b>!!!', ""]}]}, "isn't base64"),
        ({"messages": [question | {"parts": [5]}]}, "parts"),
        ({"messages": [None]}, "roles"),
    ):
        chat.bring("bad.json", json.dumps(saved | change).encode())
        expect(chat.notices.locator(".notice", has_text=why)).to_contain_text("bad.json")
    expect(chat.titles).to_have_count(2)


def second_tab(chat):
    page = chat.page.context.new_page()
    page.goto(chat.page.url)
    wait_until_drawn(page)
    return ChatPage(page)


def test_two_tabs_share_a_draft_and_an_answer_and_lose_nothing(chat, script):
    chat.send("First")
    script.write("One")
    wait_for(lambda: "One" in chat.stored(), seconds=30)
    other = second_tab(chat)
    expect(other.answers).to_have_attribute("aria-busy", "true")
    other.box.fill("A draft")
    expect(chat.box).to_have_value("A draft")
    other.set("System prompt", "Changed while the first tab is writing.")
    other.reload()
    expect(other.box).to_have_value("A draft")
    button(other.page, "Stop").click()
    expect(chat.answers).to_contain_text("You stopped")
    script.hang_up()
    expect(chat.notices).to_contain_text("Both are in the list")
    expect(other.titles).to_have_count(2)
    expect(other.page.locator("#system-prompt")).to_contain_text("Changed")

    chat.send("Second")
    expect(other.titles).to_have_count(2)
    other.page.locator("#chats li:has([aria-current=false]) button").last.click()
    expect(chat.answers).to_have_count(0)
    wait_for(lambda: "Second" not in chat.stored(), seconds=30)
    expect(other.titles).to_have_count(1)


def test_what_version_1_stored_opens(chat):
    question = {"id": 0, "parent": -1, "role": "user", "parts": ["Old?"]}
    answer = {"id": 1, "parent": 0, "role": "assistant", "parts": ["Old."], "model": "Gone", "ending": "stopped"}
    settings = {"system": "", "temperature": None, "length": None}
    stored = {"id": "1-2", "model": {"uid": "gone", "name": "Gone"}, "settings": settings, "attached": []}
    stored |= {"messages": [question, answer], "leaf": 1, "title": "Old?", "updated": 1, "revision": "3-4/1"}
    put = """(chat) => new Promise((resolve) => {
      indexedDB.open("spanwise", 1).onsuccess = ({ target }) => {
        target.result.transaction("chats", "readwrite").objectStore("chats").put(chat).onsuccess = resolve;
      };
    })"""
    chat.page.evaluate(put, stored)
    chat.reload()
    expect(chat.answers).to_contain_text("You stopped this answer.")
    expect(chat.status).to_contain_text("no model Gone")


def test_a_browser_that_cant_store_says_so_and_still_chats(chat, script):
    chat.page.add_init_script("IDBObjectStore.prototype.put = () => { throw new Error('the disk is full') }")
    chat.reload()
    script.finish("One")
    chat.ask("First")
    expect(chat.notices).to_contain_text("the disk is full")
    button(chat.page, "New chat").click()
    button(chat.page, "First").click()
    expect(chat.words).to_have_text(["One"])
