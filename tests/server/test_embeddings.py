"""Two real models through a real server, each split over two simulated GPUs, with the requests of real clients."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from huggingface_hub import snapshot_download
from xinference_client import RESTfulClient
from xinference_client.client.restful.restful_client import RESTfulEmbeddingModelHandle, RESTfulRerankModelHandle

from spanwise.protocol.pooling import MAX_INPUTS, MAX_TEXT
from support.servers import running

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("embeddings")]
EMBEDDER, RERANKER = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    QUERY,
    "",
    "  Größe, 東京 🙂 and [SEP] </s> too \n",
    "Bridges carry roads. " * 200,
    "ping",
    "Berlin has 3.5 million inhabitants. " * 6,
]
# From sentence-transformers 6.3.0: `encode(TEXTS)[:, ::64]`, and `predict` of the query with each text.
EMBEDDINGS = [
    [0.116696, 0.01921, -0.047731, 0.130643, -0.034743, -0.007736],
    [-0.118838, -0.075838, 0.007335, -0.086478, -0.050633, -0.046725],
    [0.058964, -0.012728, 0.03794, 0.022455, -0.037049, 0.030787],
    [-0.039615, -0.01759, -0.103662, 0.105077, 0.064773, -0.075878],
    [0.037002, 0.064048, 0.046326, 0.037015, 0.034334, -0.033773],
    [0.16812, 0.082728, -0.055858, 0.185012, 0.0316, -0.012651],
]
SCORES = [5.12316, -9.2624, -10.69628, -10.35164, -10.72836, 8.11513]
RANKING = [5, 0, 1, 3, 2, 4]
PING = TEXTS.index("ping")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models, files = tmp_path_factory.mktemp("models"), ["*.json", "vocab.txt", "model.safetensors"]
    for owner, name in (("sentence-transformers", EMBEDDER), ("cross-encoder", RERANKER)):
        shutil.copytree(snapshot_download(f"{owner}/{name}", allow_patterns=files), models / name)
    flags = ("--simulate", "2xRTX4090", "--fault", "peer-zeros", "--speculate", "ngram")  # which these do without
    with running("--models-dir", models, *flags, key="secret", env={"HF_HUB_OFFLINE": "1"}) as server:
        for uid in (EMBEDDER, RERANKER):
            assert server.call(f"/api/models/{uid}/launch", {"gpus": "all"}).status_code == 202
        for uid in (EMBEDDER, RERANKER):
            assert server.settled(uid)["status"] == "ready", server.log.read_text()
        yield server


def assert_embeddings(data, expected=EMBEDDINGS):
    assert [(each["index"], len(each["embedding"])) for each in data] == [(i, 384) for i in range(len(expected))]
    assert [each["embedding"][::64] for each in data] == [pytest.approx(row, abs=1e-5) for row in expected]


def assert_ranking(results, count=None, documents=True):
    expected = [
        {"index": index, "relevance_score": pytest.approx(SCORES[index], abs=1e-4)}
        | ({"document": {"text": TEXTS[index]}} if documents else {})
        for index in RANKING[:count]
    ]
    assert results == expected


def test_they_are_listed_as_what_they_are(server):
    entries = [server.entry(uid) for uid in (EMBEDDER, RERANKER)]
    assert [(each["task"], each["placement"], each["findings"]) for each in entries] == [
        (task, "float32 on GPU 0, 1", []) for task in ("embed", "rerank")
    ]
    cards = server.call("/v1/models").json()["data"]
    assert [(card["model_type"], card["max_tokens"]) for card in cards] == [("embedding", 256), ("rerank", 512)]


def test_the_openai_client(server):
    def create(**fields):
        return server.client.embeddings.create(model=EMBEDDER, **fields).model_dump()

    assert_embeddings(create(input=TEXTS)["data"])  # which it asks for in base64
    for ping in ("ping", [101, 17852, 102], [[101, 17852, 102]]):
        answer = create(input=ping, encoding_format="float")
        assert_embeddings(answer["data"], [EMBEDDINGS[PING]])
        assert answer["usage"] == {"prompt_tokens": 3, "total_tokens": 3}
    whole, short = answer["data"][0]["embedding"][:32], create(input="ping", dimensions=32)["data"][0]["embedding"]
    assert short == pytest.approx([value / sum(each**2 for each in whole) ** 0.5 for value in whole], abs=1e-5)


def test_requests_at_once_get_their_own_answers(server):
    def ask(text):
        return server.call("/v1/embeddings", {"model": EMBEDDER, "input": text}).json()["data"]

    with ThreadPoolExecutor(len(TEXTS)) as threads:
        for data, expected in zip(threads.map(ask, TEXTS), EMBEDDINGS, strict=True):
            assert_embeddings(data, [expected])


def test_rerank_as_cohere_and_jina_take_it(server):
    body = {"model": RERANKER, "query": QUERY, "documents": [{"text": text} for text in TEXTS]}
    answer = server.call("/v1/rerank", body | {"top_n": 2, "return_documents": False}).json()
    assert_ranking(answer["results"], 2, documents=False)
    assert answer["usage"]["total_tokens"] > 512


def test_a_long_query_with_a_long_document(server):
    """Cut by the tokenizer itself, this pair takes gigabytes."""
    answer = server.call("/v1/rerank", {"model": RERANKER, "query": "a " * 30_000, "documents": ["b " * 30_000]})
    assert answer.json()["usage"]["total_tokens"] == 512


def test_difys_xinference_provider(server):
    """It reads the card, checks the class of the client's handle, and makes a handle of its own for each call."""
    client, headers = RESTfulClient(server.url, api_key=server.key), {"Authorization": f"Bearer {server.key}"}
    card = server.call(f"/v1/models/{EMBEDDER}").json()
    assert (card["model_type"], card["max_tokens"]) == ("embedding", 256)
    assert isinstance(client.get_model(model_uid=EMBEDDER), RESTfulEmbeddingModelHandle)
    answer = RESTfulEmbeddingModelHandle(EMBEDDER, server.url, headers).create_embedding(input=["ping"])
    assert_embeddings(answer["data"], [EMBEDDINGS[PING]])
    assert answer["usage"]["total_tokens"] == 3

    assert isinstance(client.get_model(model_uid=RERANKER), RESTfulRerankModelHandle)
    for top_n in (None, 3):
        handle = RESTfulRerankModelHandle(RERANKER, server.url, headers)
        answer = handle.rerank(documents=TEXTS, query=QUERY, top_n=top_n, return_documents=True)
        assert_ranking(answer["results"], top_n)


def test_difys_openai_compatible_provider(server):
    """As its plugin sends them, and as the plugin SDK's base classes do."""
    for fields in ({}, {"encoding_format": "float", "user": "0b5e1c1e"}):
        answer = server.call("/v1/embeddings", {"model": EMBEDDER, "input": ["ping"], **fields}).json()
        assert_embeddings(answer["data"], [EMBEDDINGS[PING]])
        assert (answer["model"], answer["usage"]["total_tokens"]) == (EMBEDDER, 3)
    for fields in ({"top_n": 3}, {"top_n": 0}, {"top_n": None, "return_documents": True}):
        answer = server.call("/v1/rerank", {"model": RERANKER, "query": QUERY, "documents": TEXTS, **fields}).json()
        assert_ranking(answer["results"], fields["top_n"] or None)


EMBED, RERANK = {"model": EMBEDDER, "input": "a"}, {"model": RERANKER, "query": "a", "documents": ["b"]}
REFUSED = [
    ("embeddings", EMBED | {"model": RERANKER}, "use /v1/rerank"),
    ("rerank", RERANK | {"model": EMBEDDER}, "use /v1/embeddings"),
    ("completions", {"model": EMBEDDER, "prompt": "a"}, "use /v1/embeddings"),
    ("chat/completions", {"model": RERANKER, "messages": [{"role": "user", "content": "a"}]}, "use /v1/rerank"),
    ("embeddings", EMBED | {"input": {"text": "a"}}, "input: it must be a text"),
    ("embeddings", EMBED | {"input": []}, "input: a request takes from 1 to 2,048, and this one has 0"),
    ("embeddings", EMBED | {"input": ["a"] * (MAX_INPUTS + 1)}, "this one has 2,049"),
    ("embeddings", EMBED | {"input": ["a", "b" * (MAX_TEXT + 1)]}, "input.1: String should have at most 500000"),
    ("embeddings", EMBED | {"input": ["b" * MAX_TEXT] * 5}, "the limit is 2,000,000"),
    ("embeddings", EMBED | {"input": ["a", None]}, "input.1: Input should be a valid string"),
    ("embeddings", EMBED | {"input": "half \ud83d"}, "input.0: Input should be a valid string"),
    ("embeddings", EMBED | {"input": [[101], []]}, "input 1 has no tokens"),
    ("embeddings", EMBED | {"input": [101, -1]}, "greater than or equal to 0"),
    ("embeddings", EMBED | {"input": [101, 30522]}, "the model's ids are 0 to 30521"),
    ("embeddings", EMBED | {"input": [101] * 257}, "257 tokens, and the context holds 256"),
    ("embeddings", EMBED | {"dimensions": 385}, "this model's embeddings have 384"),
    ("embeddings", EMBED | {"encoding_format": "int8"}, "encoding_format"),
    ("embeddings", EMBED | {"normalize": False}, "normalize"),
    ("rerank", RERANK | {"query": "a" * MAX_TEXT, "documents": ["b"] * 4}, "with the query for each document"),
    ("rerank", RERANK | {"documents": [{"image": "b"}]}, 'an object with only "text"'),
    ("rerank", RERANK | {"top_n": -1}, "top_n"),
    ("rerank", RERANK | {"max_chunks_per_doc": 2}, "max_chunks_per_doc"),
    ("rerank", RERANK | {"prompt_name": "query"}, "this model has no prompts"),
]


@pytest.mark.parametrize(("route", "body", "said"), REFUSED, ids=[said for *_, said in REFUSED])
def test_a_bad_request_is_told_why(server, route, body, said):
    headers = {"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"}
    reply = httpx.post(f"{server.url}/v1/{route}", content=json.dumps(body), headers=headers, timeout=None)
    assert reply.status_code == 400
    assert said in reply.json()["error"]["message"]
