import base64
import io

import anthropic
import openai
import pytest
from PIL import Image

import tiny
from support.schemas import count_whole_answers
from support.servers import serving

pytestmark = pytest.mark.slow
SIMULATED = ("--simulate", "4xA40", "--fault", "peer-zeros", "--gpus", "all", "--enforce-eager")


def ask(server, messages):
    return server.client.chat.completions.create(model="model", messages=messages, max_tokens=10, temperature=0)


def test_smollm():
    with serving(tiny.SMOLLM, "--dtype", "float32", "--device-map", "cpu") as server:
        choice = ask(server, [{"role": "user", "content": "What is the capital of France?"}]).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
        assert count_whole_answers(server.client, each=2, max_tokens=32) >= 10  # the benchmark draws a hundred


def about(data):
    return [{"role": "user", "content": [tiny.picture_part(data), {"type": "text", "text": "What colour is this?"}]}]


def other_apis_about(server, data):
    picture, question = about(data)[0]["content"]
    content = [{"type": "input_image", "image_url": picture["image_url"]["url"]}, question | {"type": "input_text"}]
    response = server.client.responses.create(
        model="model", input=[{"role": "user", "content": content}], max_output_tokens=10, temperature=0
    )
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, question]}]
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    message = claude.messages.create(model="model", messages=messages, max_tokens=10, extra_body={"temperature": 0})
    return [response.output_text, message.content[0].text]


def test_smolvlm(smolvlm_with_one_tile, red_circle):
    blue = io.BytesIO()
    Image.new("RGB", (320, 240), "blue").save(blue, "PNG")
    with serving(smolvlm_with_one_tile, "--dtype", "float32", "--images", "1", *SIMULATED) as server:
        first = ask(server, about(red_circle.read_bytes()))
        answer = first.choices[0].message.content
        assert "red" in answer.lower()
        assert "blue" in ask(server, about(blue.getvalue())).choices[0].message.content.lower()
        turns = [{"role": "assistant", "content": answer.strip()}, {"role": "user", "content": "Sure?"}]
        reused = ask(server, about(red_circle.read_bytes()) + turns).usage.prompt_tokens_details.cached_tokens
        assert reused >= first.usage.prompt_tokens // 16 * 16
        assert other_apis_about(server, red_circle.read_bytes()) == [answer.strip()] * 2
        with pytest.raises(openai.BadRequestError, match="not a picture"):
            ask(server, about(b"words"))
        assert "at a time" not in server.log.read_text()
