"""What the server refuses before a model sees it. The application runs in this process, with a stand-in engine."""

import base64
import json
import threading

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise import SpanwiseError
from spanwise.engine.events import Finished, ModelInfo
from spanwise.protocol import limits
from spanwise.protocol.data_urls import from_data_url
from spanwise.protocol.limits import MAX_COUNTS
from spanwise.protocol.messages import ChatMessage
from spanwise.server import bodies
from spanwise.server.app import application
from spanwise.server.app_state import AppState
from spanwise.server.origins import as_host
from spanwise.server.registry import ModelRegistry
from spanwise.server.served_model import ServedModel

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
SMALLEST = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "A"}, RESPONSES: {"input": "A"}, MESSAGES: {"messages": HELLO}}


class Engine:
    """Keeps each request, and ends it at once."""

    failure, ready, restarts, waiting = None, True, 0, 0
    model_info = ModelInfo("CPU", served_context=131_072, max_images=0, has_template=True, takes_tools=True)

    def __init__(self):
        self.requests = []

    def request_counts(self):
        return 0, self.waiting

    def submit(self, request, deliver):
        self.requests.append(request)
        deliver(Finished("stop", 1, 0))
        return lambda: None


def client_of(key=None, hosts=()):
    engine, registry = Engine(), ModelRegistry()
    registry.add(ServedModel(engine, ["model"], 256))
    state = AppState(None, registry, None, key, None, False, False, (), hosts)
    client = TestClient(application(state), base_url="http://127.0.0.1:8000")
    client.engine = engine
    return client


@pytest.fixture(scope="module")
def client():
    with client_of(hosts=[as_host("LLM.example.org:443")]) as client:
        yield client


def refusal_of(reply):
    assert reply.status_code == 400, reply.text[:500]
    return reply.json()["error"]["message"]


def too_many(what, share=1):
    return [{}] * (MAX_COUNTS[what] // share + 1)


@pytest.mark.parametrize(
    ("paths", "what", "body"),
    [
        ((CHAT, MESSAGES, "/tokenize", f"{MESSAGES}/count_tokens"), "messages", {"messages": too_many("messages")}),
        ((RESPONSES,), "messages", {"input": too_many("messages")}),
        ((CHAT, MESSAGES), "content parts", {"messages": [{"content": too_many("content parts", 2)}] * 2}),
        ((MESSAGES,), "content parts", {"messages": [{"content": [{"content": too_many("content parts")}]}]}),
        ((MESSAGES,), "content parts", {"system": too_many("content parts")}),
        ((RESPONSES,), "content parts", {"input": [{"output": too_many("content parts")}]}),
        ((CHAT,), "tool calls", {"messages": [{"tool_calls": too_many("tool calls", 2)}] * 2}),
        ((CHAT, RESPONSES, MESSAGES), "tools", {"tools": too_many("tools")}),
        ((TEXT, "/tokenize"), "prompts", {"prompt": too_many("prompts")}),
        ((CHAT, TEXT), "logit_bias entries", {"logit_bias": [0] * (MAX_COUNTS["logit_bias entries"] + 1)}),
        ((RESPONSES, "/api/doctor"), "fields in one object", {"text": dict.fromkeys(range(10_001))}),
        ((RESPONSES, "/v1/rerank"), "JSON values beside its prompt or input", {"metadata": [[0] * 1000] * 500}),
    ],
    ids=range(12),
)
def test_counts_are_checked_before_anything_is_validated(client, paths, what, body):
    for path in paths:
        assert f"{what}, and the limit is {MAX_COUNTS[what]:,}" in refusal_of(client.post(path, json=body))


@pytest.mark.parametrize(
    "path",
    [
        *(*SMALLEST, "/v1/embeddings", "/v1/rerank", "/tokenize", "/detokenize", f"{MESSAGES}/count_tokens"),
        *("/api/markdown", "/api/explain", "/api/doctor", "/api/models/a/plan", "/api/models/a/launch"),
    ],
)
def test_every_route_counts_values_before_it_parses_them(client, path):
    for item, encoding, what in (("[],", "utf-16", "JSON strings, arrays and objects"), ("0,", "utf-8", "JSON values")):
        unclosed = ('{"a": [' + item * (MAX_COUNTS[what] + 1)).encode(encoding)
        reply = client.post(path, content=unclosed, headers={"Content-Type": "application/json"})
        assert f"{what}, and the limit" in refusal_of(reply)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.text('\\"[{,a'), min_size=1, max_size=4))
def test_what_a_string_spells_is_not_counted(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "check_count", (counts := {}).__setitem__)
        limits.check_json([json.dumps(texts)])
    assert counts == {"JSON strings, arrays and objects": len(texts) + 1, "JSON values": len(texts)}


def test_what_multiplies_after_parsing_is_counted_too(client):
    call = {"function": {"name": "a", "arguments": json.dumps([[]] * 300_000)}}
    reply = client.post(CHAT, json={"messages": [{"role": "assistant", "tool_calls": [call, call]}]})
    assert "JSON strings, arrays and objects" in refusal_of(reply)
    reply = client.post(TEXT, json={"prompt": ["A"] * 16, "n": 16, "logit_bias": dict.fromkeys(range(5000), 1)})
    assert "1,280,000 logit_bias entries in all its answers" in refusal_of(reply)


def test_an_agents_history_and_an_evaluations_batch_are_within_the_limits(client, monkeypatch):
    threads, check = [], bodies.check_json
    monkeypatch.setattr(bodies, "check_json", lambda texts: threads.append(threading.current_thread()) or check(texts))
    call = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "a.py"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": '{"a": [1, 2]}\n' * 9}]}
    history = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}] * 2000
    tools = [{"name": f"tool{number}", "input_schema": {"type": "object"}} for number in range(500)]
    assert client.post(MESSAGES, json={"messages": HELLO + history, "tools": tools}).status_code == 200
    assert len(client.engine.requests[-1].prompt) == 4001
    assert len(client.post(TEXT, json={"prompt": [[1000] * 4096] * 64}).json()["choices"]) == 64
    assert client.portal.call(threading.current_thread) not in threads  # the event loop's


def test_only_a_request_that_could_fit_the_queue_is_told_to_try_again(client, monkeypatch):
    monkeypatch.setattr(client.engine, "waiting", 250)
    assert client.post(TEXT, json={"prompt": ["A"] * 16, "n": 16}).status_code == 503
    assert "--max-queue 272" in refusal_of(client.post(TEXT, json={"prompt": ["A"] * 17, "n": 16}))


@pytest.mark.parametrize(
    "content", [b"[]", b"{", b"\xff", b"[" * 100_000, b'{"n": ' + b"1" * 5000 + b"}"], ids=range(5)
)
def test_a_body_must_be_a_json_object(client, content):
    assert "JSON object" in refusal_of(client.post(TEXT, content=content, headers={"Content-Type": "application/json"}))


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "text/plain; application/json"}])
def test_a_body_that_any_site_could_send_is_refused(client, headers):
    assert "application/json" in refusal_of(client.post(TEXT, content=b'{"prompt": "A"}', headers=headers))


@pytest.mark.parametrize("host", ["other.test", "localhost.other.test:8000", "127.0.0.1.other.test", "a@localhost"])
def test_without_a_key_no_route_answers_under_a_foreign_name(client, host):
    for path in ("/", "/health", "/metrics", "/v1/models", "/v1/cluster/auth", "/api/models"):
        assert client.get(path, headers={"Host": host}).status_code == 403
    for path in (*SMALLEST, "/tokenize"):
        reply = client.post(path, json=SMALLEST.get(path), headers={"Host": host})
        assert (reply.status_code, "--allow-host" in reply.json()["error"]["message"]) == (403, True)
    assert client_of("secret").get("/v1/models", headers={"Host": host, "x-api-key": "secret"}).status_code == 200


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST.:1", "[::1]:8000", "192.168.1.5:8000", "host.docker.internal", "llm.example.org"]
)
def test_it_answers_under_names_that_no_other_site_can_have(client, host):
    assert client.get("/v1/models", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("path", SMALLEST)
def test_the_salt_reaches_the_engine(client, path):
    client.post(path, json=SMALLEST[path] | {"cache_salt": "pepper"})
    assert client.engine.requests[-1].cache_salt == "pepper"
    assert "cache_salt" in refusal_of(client.post(path, json=SMALLEST[path] | {"cache_salt": ""}))


@pytest.mark.parametrize("field", [{"video": "a.mp4"}, {"image_url": "a.png"}, {"files": ["a.pdf"]}, {"prefix": True}])
def test_a_messages_field_that_would_change_the_answer_is_not_dropped(field):
    with pytest.raises(ValueError, match=f'a message has "{min(field)}"'):
        ChatMessage.model_validate(HELLO[0] | field)


def test_a_tools_examples_reach_the_model(client):
    tool = {"name": "tide", "description": "Tides.", "input_schema": {}, "input_examples": [{"port": "Cork"}]}
    client.post(MESSAGES, json={"messages": HELLO, "tools": [tool]})
    [shown] = client.engine.requests[-1].template_arguments["tools"]
    assert shown["function"]["description"] == 'Tides.\n\nExamples of its input: [{"port": "Cork"}]'


def test_a_data_url_is_read_whole_or_refused():
    data = bytes(range(256))
    plain = base64.encodebytes(data).decode()
    for spelled in (plain, base64.urlsafe_b64encode(data).decode(), plain.replace("+", "%2B").replace("=", "%3d")):
        assert from_data_url(f"data:image/png;base64,{spelled}") == data
    with pytest.raises(SpanwiseError, match="not valid base64"):
        from_data_url(f"data:image/png;base64,{plain.replace('+', '?')}")
