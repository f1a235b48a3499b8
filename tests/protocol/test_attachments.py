"""Files and pictures, from users and from tools."""

import base64

import pytest

from spanwise import SpanwiseError
from spanwise.protocol import files
from spanwise.protocol.anthropic import MessagesRequest
from spanwise.protocol.requests import ChatCompletionRequest
from spanwise.protocol.responses import ResponsesRequest
from support.pdfs import pdf_of
from support.translating import engine_request


def encoded(contents):
    return base64.b64encode(contents).decode()


def file(data):
    return {"type": "file", "file": {"filename": "tides", "file_data": data}}


def picture(contents):
    return {"type": "image_url", "image_url": f"data:image/png;base64,{encoded(contents)}"}


def chat(*contents):
    messages = [{"role": role, "content": [part]} for role, part in contents]
    return ChatCompletionRequest.model_validate({"messages": messages})


def test_each_api_reads_a_pdf_and_says_what_it_left_out():
    data = encoded(pdf_of("High tide is at six.", ""))
    document = {"type": "document", "title": "tides", "source": {"type": "base64", "data": data}}
    input_file = {"type": "input_file", "filename": "tides", "file_data": f"data:application/pdf;base64,{data}"}
    for body in (
        chat(("user", file(data))),
        MessagesRequest(messages=[{"role": "user", "content": [document]}]).as_chat(),
        ResponsesRequest(input=[{"role": "user", "content": [input_file]}]).as_chat(),
    ):
        request = engine_request(body)
        assert "Title: tides\n[Page 1]\nHigh tide is at six.\n[Page 2 has no text]\n" in request.prompt[0].text
        assert request.notes[0].message.endswith("doesn't see its pictures. Pages with no text: 2.")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_text(encoding):
    request = engine_request(chat(("user", file(encoded("Marée".encode(encoding))))))
    assert (request.prompt[0].text, request.notes) == ("<document>\nTitle: tides\nMarée\n</document>", ())


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (encoded(pdf_of("")), "it has no text"),
        (encoded(b"%PDF-1.4 and no more"), "Data format error"),
        (encoded(b"PK\3\4\0\0"), "neither a PDF nor text"),
        (encoded("Marée".encode("latin-1")), "neither a PDF nor text"),
        ("?", "not valid base64"),
        ("https://example.org/tides.pdf", "nothing is stored or fetched"),
        (None, "nothing is stored or fetched"),
    ],
    ids=range(7),
)
def test_an_unreadable_file_is_refused_from_a_user_and_explained_from_a_tool(data, why):
    with pytest.raises(SpanwiseError, match=f"the file tides can't be read: .*{why}"):
        engine_request(chat(("user", file(data))))
    request = engine_request(chat(("tool", file(data))))
    assert why in request.prompt[0].text and why in request.notes[0].message


def test_reading_pdfs_has_a_deadline(monkeypatch):
    monkeypatch.setattr(files, "MAX_SECONDS", 0)
    with pytest.raises(SpanwiseError, match="take over 0 seconds"):
        engine_request(chat(("user", file(encoded(pdf_of("Six."))))))


def test_the_oldest_pictures_of_tools_make_room_and_a_users_never_do():
    body = chat(("user", file(picture(b"a")["image_url"])), ("tool", picture(b"b")), ("tool", picture(b"c")))
    request = engine_request(body, max_images=2)
    assert [message.images for message in request.prompt] == [(b"a",), (), (b"c",)]
    assert "only the newest 2 pictures" in request.prompt[1].text and len(request.notes) == 1
    with pytest.raises(SpanwiseError, match="this model takes no images"):
        engine_request(body)


@pytest.mark.parametrize("fields", [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}])
def test_a_refusal_in_the_history_is_its_text(fields):
    body = ChatCompletionRequest(messages=[{"role": "assistant", **fields}])
    assert engine_request(body).prompt[0].text == "No."


def test_a_call_of_a_custom_tool_in_the_history_is_a_functions():
    call = {"id": "a", "type": "custom", "custom": {"name": "patch", "input": "+a"}}
    [message] = engine_request(ChatCompletionRequest(messages=[{"role": "assistant", "tool_calls": [call]}])).prompt
    assert message.extras["tool_calls"][0]["function"] == {"name": "patch", "arguments": {"input": "+a"}}
