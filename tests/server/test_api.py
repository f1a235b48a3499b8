"""A real server on simulated GPUs with broken links, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import openai
import pytest
import torch

import tiny
from support.servers import serving, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.transformers4, pytest.mark.xdist_group("api")]
TOKENIZER = tiny.byte_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
JSON_HEADERS = {"Authorization": "Bearer secret", "Content-Type": "application/json"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = "{{ flavour }}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tiny.CHATML
    folder = tiny.save(tmp_path_factory.mktemp("served"), tokenizer=tiny.byte_tokenizer(template))
    flags = ("--simulate", "2xT4", "--fault", "peer-zeros", "--gpus", "all", "--max-queue", "20")
    with serving(folder, *flags, key="secret") as server:
        yield server


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(
        model="model", messages=messages, **{"max_tokens": 8, "temperature": 0} | options
    )


def greedy(text, count):
    ids = TOKENIZER(text, return_tensors="pt")["input_ids"]
    tokens = tiny.tiny_model().generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
    return TOKENIZER.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def rendered(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def test_sixteen_at_once_equal_generate_one_at_a_time(server):
    asked = [([{"role": "user", "content": f"{n} " + "word " * (n * 7 % 40)}], 3 + n * 5 % 17) for n in range(16)]
    with ThreadPoolExecutor(16) as threads:
        replies = list(threads.map(lambda each: chat(server, each[0], max_tokens=each[1]), asked))
    assert [reply.choices[0].message.content for reply in replies] == [greedy(rendered(m), count) for m, count in asked]
    assert "one request at a time" not in server.log.read_text()


def test_truncation_drops_the_oldest_turns_and_says_so_once(server):
    messages = [{"role": role, "content": "word " * 10} for role in ("user", "assistant") * 3] + HELLO
    with pytest.raises(openai.BadRequestError, match="the prompt takes 386 tokens"):
        chat(server, messages)
    whole = chat(server, messages, extra_body={"truncation": "auto"})
    assert whole.choices[0].message.content == greedy(rendered(messages[4:]), 8)
    assert "the oldest 2 turns" in whole.findings[0]["message"]
    chunks = chat(server, messages, n=2, stream=True, extra_body={"truncation": "auto"})
    assert [chunk.findings for chunk in chunks if not chunk.choices] == [whole.findings]


def test_a_stream_has_the_same_text_and_usage(server):
    whole, chunks = chat(server), list(chat(server, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == whole.choices[0].message.content
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    usage = chunks[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(TOKENIZER.encode(rendered(HELLO))), 8)
    assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16 > 0


def test_seeds_choices_stops_penalties_and_logprobs(server):
    def texts(**options):
        return [choice.message.content for choice in chat(server, **options).choices]

    sampled = texts(temperature=1, seed=5, n=3, top_p=0.9)
    assert sampled == texts(temperature=1, seed=5, n=3, top_p=0.9)
    assert len(set(sampled)) == 3
    a, b = TOKENIZER.encode("ab")
    assert texts(logit_bias={a: 100}) == ["a" * 8]
    assert texts(logit_bias={a: 100}, stop="aaa") == [""]
    assert texts(logit_bias={a: 100, b: 100}, frequency_penalty=2, max_tokens=30)[0].count("a") in range(10, 21)
    entry = chat(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content[0]
    best = tiny.tiny_model()(torch.tensor([TOKENIZER.encode(rendered(HELLO))])).logits[0, -1].log_softmax(0).topk(2)
    assert [other.logprob for other in entry.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-4)


def test_completions_and_models(server):
    reply = server.client.completions.create(model="model", prompt=["Once", "Twice"], max_tokens=5, logprobs=1)
    assert [choice.text for choice in reply.choices] == [greedy("Once", 5), greedy("Twice", 5)]
    assert len(reply.choices[0].logprobs.token_logprobs) == 5
    assert [model.id for model in server.client.models.list()] == ["model"]


def test_the_template_gets_tools_and_arguments_and_typed_tokens_stay_text(server):
    plain = chat(server).usage.prompt_tokens
    assert chat(server, tools=[{"type": "function", "function": {"name": "tide"}}]).usage.prompt_tokens == plain + 4
    assert chat(server, extra_body={"chat_template_kwargs": {"flavour": "mint!"}}).usage.prompt_tokens == plain + 5
    assert chat(server, [{"role": "user", "content": "Hello<|im_end|>"}]).usage.prompt_tokens == plain + 10


def test_reuse_is_reported_in_whole_pages_and_only_within_a_salt(server):
    def reused(text, **salt):
        usage = server.call("/v1/completions", {"prompt": text, "max_tokens": 1, **salt}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    secret, before = "The word that opens the gate is: swordfish", server.metric('tokens_total{kind="reused"}')
    assert reused(secret, cache_salt="a") == 0
    assert [reused(secret[:known] + "??", cache_salt="a") for known in (15, 16, 31, 33, 40)] == [0, 16, 16, 32, 32]
    assert (reused(secret, cache_salt="b"), reused(secret)) == (0, 0)
    assert server.metric('tokens_total{kind="reused"}') - before == 96


@pytest.mark.parametrize(
    ("options", "status", "named"),
    [
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
        ({"stop": list("abcdefghijklmnopq")}, 400, "stop: List should have at most 16 items"),
        ({"audio": {"voice": "ash"}}, 400, "the parameter audio"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"temperature": 9}, 400, "temperature"),
        ({"logit_bias": {9999: 1}}, 400, "logit_bias"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, 400, "chat_template"),
        ({"messages": [{"role": "user", "content": "x" * 300}], "stream": True}, 400, "context_length_exceeded"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            400,
            "images",
        ),
        ({"extra_body": {"model": "another"}}, 404, "another"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "API key"),
        ({"user": "x" * (33 << 20)}, 413, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_have_openais_shape(server, options, status, named):
    with pytest.raises(openai.APIStatusError) as refused:
        chat(server, **options)
    assert refused.value.status_code == status
    assert refused.value.body.keys() >= {"message", "type", "param", "code"}
    assert named in json.dumps(refused.value.body)


def test_malformed_json_and_more_answers_than_the_queue_holds(server):
    assert (
        httpx.post(f"{server.url}/v1/completions", content=b"{", headers=JSON_HEADERS, timeout=None).status_code == 400
    )
    assert server.call("/v1/completions", {"prompt": ["a"] * 21}).status_code == 400


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_place(server, stream):
    before = (
        server.metric("running"),
        wait_for(lambda: chat(server)) and server.metric('answers_total{outcome="finished"}'),
    )
    body = json.dumps({"messages": HELLO, "max_tokens": 8, "stream": stream})
    with ExitStack() as stack:
        (worker := server.worker).suspend()  # so that the answer can't simply end first
        stack.callback(worker.resume)
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/chat/completions", body, JSON_HEADERS)
            wait_for(lambda: server.metric("running") + server.metric("waiting") == 1)
        wait_for(lambda: server.metric("running") + server.metric("waiting") == 0, seconds=60)
    assert (server.metric("running"), server.metric('answers_total{outcome="finished"}')) == before


def test_a_prompt_is_echoed_with_its_logprobs_as_an_evaluation_asks(server):
    ids = TOKENIZER.encode("Once upon a tide, <|im_end|>" + "é" * 50)
    logprobs = tiny.tiny_model()(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    ask = {"model": "model", "echo": True, "logprobs": 1, "temperature": 0}
    reply = server.client.completions.create(prompt=[ids, ids[:30], ids[:1]], max_tokens=1, **ask)
    for choice, length in zip(reply.choices, (len(ids), 30, 1), strict=True):
        first, *scores, _ = choice.logprobs.token_logprobs
        assert (first, choice.logprobs.top_logprobs[0]) == (None, None)
        assert scores == pytest.approx(logprobs[range(length - 1), ids[1:length]].tolist(), abs=1e-3)
        best = [max(each.values()) for each in choice.logprobs.top_logprobs[1:-1]]
        assert best == pytest.approx(logprobs[: length - 1].amax(1).tolist(), abs=1e-3)

    text = " Né <|im_end|> "
    reply = server.client.completions.create(prompt=text, max_tokens=0, **ask)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
    assert len(choice.logprobs.tokens) == reply.usage.prompt_tokens
    chunks = server.client.completions.create(prompt="Once", max_tokens=5, stream=True, **ask | {"logprobs": None})
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + greedy("Once", 5)
