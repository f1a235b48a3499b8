import io

import openai
import pytest
from PIL import Image

import tiny
from support.servers import serving

pytestmark = pytest.mark.slow
SIMULATED = ("--simulate", "4xA40", "--fault", "peer-zeros", "--gpus", "all")


def ask(server, messages):
    return server.client.chat.completions.create(model="model", messages=messages, max_tokens=10, temperature=0)


def test_smollm():
    with serving(tiny.SMOLLM, "--dtype", "float32", "--device-map", "cpu") as server:
        choice = ask(server, [{"role": "user", "content": "What is the capital of France?"}]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")


def about(data):
    return [{"role": "user", "content": [tiny.picture_part(data), {"type": "text", "text": "What colour is this?"}]}]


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
        assert reused >= first.usage.prompt_tokens
        with pytest.raises(openai.BadRequestError, match="not a picture"):
            ask(server, about(b"words"))
        assert "one request at a time" not in server.log.read_text()
