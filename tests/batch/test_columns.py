"""A column is used as what it is, refused, or named as unused."""

from dataclasses import replace

import pytest

from spanwise import SpanwiseError
from spanwise.batch.media import load_image
from spanwise.batch.requests import note_on_columns, request_of
from spanwise.config import SamplingParams
from spanwise.engine.events import ModelInfo

MODEL = ModelInfo("CPU", served_context=100, max_images=4, has_template=True, takes_tools=True)
INLINE = "data:image/*;base64,AAAA"
ASKED = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}


def pictures(columns):
    row = columns if "messages" in columns else {"prompt": "What is this?"} | columns
    return request_of(row, MODEL).messages[0].image_urls


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        *(({name: "a.png"}, ["a.png"]) for name in ("image_url", "imageUrl", "Image", "img_path", "photo", "picture")),
        ({"image_file": "my scan.tif"}, ["my scan.tif"]),
        ({"image_url": {"url": INLINE, "detail": "low"}}, [INLINE]),
        ({"image": {"bytes": INLINE, "path": "a.png"}}, [INLINE]),
        ({"image_base64": "AAAA"}, [INLINE]),
        ({"image_paths": '["a.png", "b.png"]'}, ["a.png", "b.png"]),
        ({"image_10": "c.png", "image_2": "b.png", "image_1": "a.png", "image_3": None}, ["a.png", "b.png", "c.png"]),
        ({"image": "a.png", "image2": "b.png"}, ["a.png", "b.png"]),
        ({"image": "train/a.png", "image_url": "https://example.org/a.png", "file_name": "a.png"}, ["train/a.png"]),
        (ASKED | {"image_path": "a.png"}, ["a.png"]),
    ],
    ids=str,
)
def test_pictures_under_their_usual_names_are_used(columns, expected):
    assert pictures(columns) == expected


@pytest.mark.parametrize(
    "columns",
    [
        *({name: "media/7"} for name in ("video", "Videos", "video_url", "audio_path", "audioFile", "attachment")),
        {"video": "v_QOlSCBRmfWY"},
        {"video": "7012345"},
        {"video": "my holiday.3gp"},
        {"video": ["1.jpg", "2.jpg"]},
        {"video": "<VideoDecoder object at 0x7f>"},
        {"audio": {"array": [0.1, 0.2], "sampling_rate": 16000}},
        {"input_audio": {"data": "AAAA", "format": "wav"}},
        {"recording": "first call.mp3"},
        {"pdf": "report.pdf"},
        {"multi_modal_data": {"image": "a.png"}},
        {"pixel_values": [[0.1, 0.2]]},
        {"url": "https://example.org/a.mp4?t=3"},
        {"file_name": "a.png"},
        {"front_photo": "a.png"},
        {"x": INLINE},
        {"image": [[[0, 0, 0]]]},
        {"image": "a.png", "photo": "b.png"},
        {"image": "a.png", "video": "b.mp4"},
    ],
    ids=str,
)
def test_other_media_are_refused_by_name(columns):
    with pytest.raises(SpanwiseError, match=list(columns)[-1]):
        pictures(columns)


@pytest.mark.parametrize("name", ["image", "video"])
def test_media_beside_a_body_are_refused(name):
    with pytest.raises(SpanwiseError, match=r"error\[image\]"):
        request_of({"custom_id": "1", "body": ASKED, name: "a.png"}, MODEL)


def test_a_text_model_refuses_a_picture_under_any_name():
    text_model = replace(MODEL, max_images=0)
    with pytest.raises(SpanwiseError, match="image"):
        request_of({"prompt": "Hi", "image_url": INLINE}, text_model).engine_requests(text_model, SamplingParams(), str)


@pytest.mark.parametrize(
    "columns",
    [
        {"video": None, "audio": "", "image_url": [], "photo": False, "videos": 3, "img": "n/a"},
        {"video_id": "v_QOlSCBRmfWY", "image_size": {"width": 4}, "audio_codec": "audio/mp4", "image_id": "7"},
        {"video": "A talk about tides", "voice": "formal", "movie": "Jaws", "speech": "Friends, Romans"},
        {"url": "https://example.org/news", "file": "report.pdf", "path": "src/main.py", "data": "data: 1"},
    ],
    ids=["empty", "about media", "words", "sources"],
)
def test_what_only_sounds_like_media_is_the_user_s_own(columns):
    assert pictures(columns) == []


def test_a_file_url_is_read_and_a_web_address_refused(red_circle, tmp_path):
    assert load_image(tmp_path, red_circle.as_uri()) == red_circle.read_bytes()
    with pytest.raises(SpanwiseError, match="aren't downloaded"):
        load_image(tmp_path, "https://example.org/a.png")


@pytest.mark.parametrize("has_template", [True, False])
@pytest.mark.parametrize(("name", "value"), [("temperature", 25), ("temperature", 2.1), ("top_p", 90), ("n", 120)])
def test_a_setting_has_the_api_s_range(name, value, has_template):
    with pytest.raises(SpanwiseError, match=f"(?s){name}.*rename"):
        request_of({"prompt": "Hi", name: value}, replace(MODEL, has_template=has_template))


def test_the_note_names_every_column_but_the_prompt_and_the_id():
    rows = [
        {"id": 1, "prompt": "A", "temperature": 1.5, "thinking": "Let me see.", "Seed": 3},
        {"prompt": "B", "photo": "a.png", "stop": "Main Street", "model": "sedan", "n": None},
        {"custom_id": "c", "method": "POST", "url": "/v1/completions", "body": {}, "top_p": 1},
    ]
    assert note_on_columns(rows).message.splitlines() == [
        "columns used as settings: temperature, stop",
        "columns used as pictures: photo",
        "columns not used: thinking, Seed, model, top_p",
    ]
    assert note_on_columns(["A", {"id": 1, "prompt": "B"}, None]) is None
