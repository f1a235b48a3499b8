"""The requests that Dify's two providers make, and the real client of Xinference."""

import io
import json

import httpx
import pytest
from PIL import Image
from xinference_client import RESTfulClient

import tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("offline")]
UID = "SmolVLM-256M-Instruct"


@pytest.fixture
def server(offline_server):
    if offline_server.entry(UID)["status"] != "ready":
        assert offline_server.launch(UID, gpus="all", context=1024)["status"] == "ready"
    return offline_server


def picture(colour, detail):
    data = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(data, "PNG")
    return tiny.picture_part(data.getvalue(), detail=detail)


def test_the_xinference_client_chats(server):
    client = RESTfulClient(server.url, api_key=server.key)
    assert UID in client.list_models()
    model, messages = client.get_model(UID), [{"role": "user", "content": "What is the capital of France?"}]
    settings = {"max_tokens": 8, "temperature": 0}
    answer = model.chat(messages, generate_config=settings)["choices"][0]["message"]["content"]
    assert "Paris" in answer
    chunks = model.chat(messages, enable_thinking=False, generate_config=settings | {"stream": True})
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == answer
    with pytest.raises(RuntimeError, match="API key is missing or wrong"):
        RESTfulClient(server.url, api_key="wrong").get_model(UID)


def test_difys_requests(server):
    assert httpx.get(f"{server.url}/v1/cluster/auth", timeout=None).json() == {"auth": True}
    card = server.call(f"/v1/models/{UID}").json()
    wanted = {"model_type": "LLM", "model_name": UID, "model_ability": ["chat", "generate", "vision"]}
    assert card.items() >= (wanted | {"context_length": 1024}).items()

    ping = {"model": UID, "max_tokens": 5, "messages": [{"role": "user", "content": "ping"}]}
    assert server.call("/v1/chat/completions", ping).json()["object"] == "chat.completion"

    question = {"type": "text", "text": "What colours are the two images?"}
    messages = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": [picture("red", "high"), picture("blue", "low"), question]},
    ]
    shared = {
        "model": UID,
        "messages": messages,
        "stream": True,
        "user": "0b5e1c1e",
        "temperature": 0,
        "max_tokens": 24,
    }
    as_xinference = {"top_p": 0.7, "presence_penalty": 0.0, "frequency_penalty": 0.0, "thinking": False}
    as_openai = {"stop": ["Human:"], "enable_thinking": False, "thinking": {"type": "disabled"}}
    for own in (as_xinference | {"chat_template_kwargs": {"enable_thinking": False}}, as_openai):
        *events, last = server.call("/v1/chat/completions", shared | own).text.strip().split("\n\n")
        chunks = [json.loads(event.removeprefix("data: ")) for event in events if event.startswith("data: ")]
        answer = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks).lower()
        assert ("red" in answer, "blue" in answer, last) == (True, True, "data: [DONE]"), answer
