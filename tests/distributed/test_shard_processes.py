"""Tensor-parallel ranks as their users start them, each in a worker process."""

import openai
import pytest

import spanwise
import tiny
from support.servers import is_healthy, serving, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), tiny.tiny_model(num_hidden_layers=2))


def test_an_engine_in_a_script(folder):
    rows, options = ["Hi", "The tide came in."], {"device_map": "cpu", "context": 64, "enforce_eager": True}
    answers = []
    for ranks in (1, 2):
        with spanwise.Engine(folder, tensor_parallel=ranks, **options) as engine:
            answers.append([row["answer"] for row in engine.generate(rows, max_tokens=6, temperature=0)])
    assert answers[0] == answers[1]


def test_a_rank_that_is_killed_is_named_and_comes_back(folder):
    def ask(count, **options):
        bias = {tiny.byte_tokenizer().encode("a")[0]: 100}
        return server.client.completions.create(
            model="model", max_tokens=count, logit_bias=bias, **{"prompt": "Hi"} | options
        )

    with serving(folder, "--tensor-parallel", "2", "--device-map", "cpu", "--enforce-eager") as server:
        assert "in 2 tensor-parallel ranks" in server.log.read_text()
        second, stream = server.workers[1], ask(250, prompt=["Hi"] * 16, n=16, stream=True)  # to outlast any delay
        next(chunk for chunk in stream if chunk.choices[0].text)
        second.kill()
        with pytest.raises(openai.APIError, match="rank 1"):
            list(stream)
        wait_for(lambda: is_healthy(server.url))
        assert ask(3).choices[0].text == "aaa"
