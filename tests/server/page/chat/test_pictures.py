"""Pictures as people have them: many, large, turned and broken."""

import io
import random

from PIL import Image
from playwright.sync_api import expect

from support.browser import IN_CHROMIUM, PHONE, look
from support.chat_page import picture, sent_pictures

pytestmark = IN_CHROMIUM


def test_old_pictures_are_dropped_with_a_note(chat, script):
    red, green, blue = map(picture, ("red", "green", "blue"))
    chat.attach(red=red, green=green, blue=blue)
    expect(chat.notices).to_contain_text("blue.png wasn't attached: Seer was launched for 2 at a time")
    script.finish("Two")
    chat.ask("These?")
    chat.drop("blue.png", blue)
    script.finish("One")
    chat.ask("And this?")
    assert [*map(sent_pictures, script.requests)] == [[red, green], [green, blue]]
    expect(chat.answers.last).to_contain_text("no longer sees the oldest picture")
    chat.model.select_option("talker")
    script.finish("Hello")
    chat.ask("hi")
    assert sent_pictures(script.requests[-1]) == []
    expect(chat.answers.last).to_contain_text("Talker takes no pictures")
    look(chat.page, "chat-pictures")


def test_a_photo_is_scaled_down_and_turned_upright(chat, script):
    noise = Image.frombytes("L", (4000, 3000), random.Random(0).randbytes(12_000_000))
    (exif := Image.Exif())[0x0112] = 6
    noise.save(photo := io.BytesIO(), "JPEG", quality=95, exif=exif)
    chat.attach(photo=photo.getvalue())
    script.finish("Noise")
    chat.ask("What is it?")
    [sent] = sent_pictures(script.requests[0])
    assert Image.open(io.BytesIO(sent)).size == (1536, 2048)
    assert len(sent) < photo.tell() / 4


def test_an_unreadable_file_is_refused_by_name_and_in_sight_on_a_phone(chat, script):
    chat.page.set_viewport_size(PHONE)
    script.finish("line\n\n" * 60)
    chat.ask("Fill the screen")
    whole = picture("red", (600, 600), "JPEG")
    for name, data in {"notes.txt": b"words", "empty.png": b"", "half.jpg": whole[: len(whole) // 2]}.items():
        chat.drop(name, data)
        expect(chat.notices.get_by_text(f"{name} wasn't attached")).to_be_in_viewport(ratio=1)
    expect(chat.page.locator(".attachment")).to_have_count(0)
    look(chat.page, "chat-refused")
