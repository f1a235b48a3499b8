"""Real ranks, in processes of their own, on gloo."""

import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from PIL import Image

import spanwise
import tiny
from support.servers import is_healthy, serving, wait_for

pytestmark = pytest.mark.slow
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node")
ON_THE_CPU = ("--dtype", "float32", "--device-map", "cpu")
QUESTIONS = ["What is the capital of France?", "Count to ten.", "The tide came in. " * 60 + "What came in?"]


@torch.no_grad()
def greedy(model, processor, content, **images):
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    inputs = processor(text=[text], **images, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True).strip()


def answers(server, contents):
    def ask(content):
        messages = [{"role": "user", "content": content}]
        reply = server.client.chat.completions.create(model="model", messages=messages, max_tokens=8, temperature=0)
        return reply.choices[0].message.content.strip()

    with ThreadPoolExecutor() as threads:
        return list(threads.map(ask, contents))


@pytest.mark.cold
def test_smollm():
    model, tokenizer = spanwise.load(tiny.SMOLLM, dtype="float32", device_map="cpu")
    with serving(tiny.SMOLLM, *ON_THE_CPU, launcher=(*TORCHRUN, "2")) as server:
        assert answers(server, QUESTIONS) == [greedy(model, tokenizer, question) for question in QUESTIONS]
        assert "in 2 stages" in server.log.read_text()
        assert "one request at a time" not in server.log.read_text()


def test_smolvlm(smolvlm_with_one_tile, red_circle):
    model, processor = spanwise.load(smolvlm_with_one_tile, dtype="float32", device_map="cpu")
    question = {"type": "text", "text": "Describe this."}
    expected = greedy(model, processor, [{"type": "image"}, question], images=[[Image.open(red_circle)]])
    with serving(smolvlm_with_one_tile, *ON_THE_CPU, "--images", "1", "--stages", "3") as server:
        assert answers(server, [[tiny.picture_part(red_circle.read_bytes()), question]]) == [expected]


def test_a_rank_that_is_killed_is_named_and_comes_back(llama_folder):
    def ask(count, **options):
        bias = {tiny.byte_tokenizer().encode("a")[0]: 100}
        return server.client.completions.create(
            model="model", max_tokens=count, logit_bias=bias, **{"prompt": "Hi"} | options
        )

    with serving(
        llama_folder, "--stages", "2", "--simulate", "3xT4", "--fault", "peer-zeros", "--enforce-eager"
    ) as server:
        assert "2: rank 1, GPU 2" in server.log.read_text()
        second, stream = server.workers[1], ask(250, prompt=["Hi"] * 4, n=16, stream=True)  # to outlast any delay
        next(chunk for chunk in stream if chunk.choices[0].text)
        second.kill()
        with pytest.raises(openai.APIError, match="rank 1"):
            list(stream)
        refused = server.call("/v1/completions", {"prompt": "Hi", "max_tokens": 3})
        if "the pipeline is whole again" not in server.log.read_text():
            assert (refused.status_code, "the pipeline is down" in refused.text) == (503, True)
        wait_for(lambda: is_healthy(server.url))
        assert ask(3).choices[0].text == "aaa"


def test_a_refusal_ends_every_rank(llama_folder):
    run = tiny.spanwise_command("serve", llama_folder, "--port", "0", "--stages", "2", "--simulate", "2xT4:256KiB")
    assert (run.returncode, run.stderr.count("error[out-of-memory]"), "--offload" in run.stderr) == (1, 1, False)
