import io

import pytest
from PIL import Image

from spanwise import SpanwiseError
from spanwise.cli.saved_chat import load_chat, save_chat
from spanwise.engine.request import Media, Message
from spanwise.frontend.images import decode_image, read_image

VERSION_1 = """{"format": "spanwise-chat", "version": 1, "messages": [
  {"role": "user", "text": "Qu'est-ce, ça ?", "images": ["AAE="]}, {"role": "assistant", "text": "Rien.", "images": []}
]}"""
MESSAGES = [Message.of("user", "Qu'est-ce, ça ?", (b"\0\1",)), Message.of("assistant", "Rien.")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_chat_opens_and_saves(tmp_path, encoding):
    path = tmp_path / "chat.json"
    path.write_text(VERSION_1, encoding)
    assert load_chat(path) == MESSAGES
    save_chat(path, MESSAGES * 2)
    assert load_chat(path) == MESSAGES * 2


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (VERSION_1[:60], "not a saved chat"),
        ("[]", "format"),
        (VERSION_1.replace("1", "2"), "newer"),
        (VERSION_1.replace("user", "robot"), "robot"),
    ],
)
def test_a_file_that_is_not_a_chat_is_refused(tmp_path, text, named):
    (tmp_path / "chat.json").write_text(text)
    with pytest.raises(SpanwiseError, match=named):
        load_chat(tmp_path / "chat.json")


@pytest.mark.parametrize("content", [b"years of work", b"notes on the spanwise-chat format", b"[1]", b"caf\xe9"])
def test_saving_never_replaces_another_kind_of_file(tmp_path, content):
    (tmp_path / "thesis.txt").write_bytes(content)
    with pytest.raises(SpanwiseError, match="not a saved chat"):
        save_chat(tmp_path / "thesis.txt", MESSAGES)
    assert (tmp_path / "thesis.txt").read_bytes() == content


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("L", 128, "JPEG", (128, 128, 128)),
        ("I;16", 128 * 257, "PNG", (128, 128, 128)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGB", (0, 0, 255), "WEBP", (0, 0, 255)),
    ],
)
def test_pictures_become_rgb(mode, colour, kind, expected):
    picture = decode_image(encoded(Image.new(mode, (8, 8), colour), kind))
    assert picture.getpixel((0, 0)) == pytest.approx(expected, abs=2)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_image(encoded(Image.new("RGB", (8, 4)), "JPEG", exif=exif)).size == (4, 8)


def test_a_truncated_picture_is_named(tmp_path, red_circle):
    (tmp_path / "half.png").write_bytes(red_circle.read_bytes()[:300])
    with pytest.raises(SpanwiseError, match=r"half\.png"):
        read_image(tmp_path / "half.png")


def test_a_chat_keeps_the_order_of_texts_and_pictures(tmp_path):
    first, second = Media("image", b"\0"), Media("image", b"\1")
    messages = [Message("user", ("Before:", first, "After:", second)), Message("user", (first, "A", "B")), *MESSAGES]
    save_chat(tmp_path / "chat.json", messages)
    assert load_chat(tmp_path / "chat.json") == messages
