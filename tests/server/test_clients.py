"""Reasoning, tools and structured output through OpenAI's and Anthropic's own clients, on a model with a script."""

import json
import re
from typing import Literal

import anthropic
import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support import scripted
from support.scripted import PREAMBLE, REASONING, REPLY
from support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.transformers4, pytest.mark.xdist_group("clients")]
SITE = "https://chat.example.org"
QUESTION = [{"role": "user", "content": "When is high tide?"}]
PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
FUNCTION = {"name": "tide", "parameters": PORT}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "tide", "input_schema": PORT}]


class Tide(pydantic.BaseModel):
    port: Literal["Brest", "Cork"]
    is_high: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--device-map", "cpu", "--enforce-eager", "--allow-origin", f"{SITE.upper()}:443/")
    with serving(scripted.save(tmp_path_factory.mktemp("scripted")), *flags, key="secret") as server:
        yield server


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0).messages


def prompt_of(server, **body):
    return server.call("/detokenize", {"tokens": server.call("/tokenize", body).json()["tokens"]}).json()["prompt"]


def test_a_streamed_tool_loop(server):
    ask = {"model": "model", "tools": TOOLS, "parallel_tool_calls": False}
    chunks = list(server.client.chat.completions.create(messages=QUESTION, stream=True, **ask))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [each.reasoning_content for each in deltas if "reasoning_content" in each.model_extra] == [
        "The moon",
        " knows.",
    ]
    assert [each.content for each in deltas if each.content] == ["Let me", " look."]
    [[call]] = [each.tool_calls for each in deltas if each.tool_calls]
    assert (call.index, call.function.name, json.loads(call.function.arguments)) == (0, "tide", {"port": "Brest"})
    assert chunks[-1].choices[0].finish_reason == "tool_calls"

    said = server.client.chat.completions.create(messages=QUESTION, **ask).choices[0].message
    history = [*QUESTION, said.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "6:00"}]
    assert server.client.chat.completions.create(messages=history, **ask).choices[0].message.content == REPLY
    assert f"<think>\n{REASONING}\n</think>\n\n{PREAMBLE}<tool_call>" in prompt_of(server, messages=history)


def test_the_reasoning_is_apart_unless_a_client_wants_it_in_the_content(server):
    def answer(**fields):
        message = server.call("/v1/chat/completions", {"messages": QUESTION, "tools": TOOLS, **fields}).json()
        return [message["choices"][0]["message"].get(name) for name in ("reasoning_content", "content")]

    assert answer() == [REASONING, PREAMBLE]
    assert answer(separate_reasoning=False) == [None, f"<think>\n{REASONING}\n</think>\n\n{PREAMBLE}"]


def test_structured_output_starts_after_the_reasoning(server):
    chat = server.client.chat.completions
    sampling = {"temperature": 1, "seed": 0}
    message = chat.parse(model="model", messages=QUESTION, response_format=Tide, **sampling).choices[0].message
    assert (message.reasoning_content, type(message.parsed)) == (REASONING, Tide)
    tools = [openai.pydantic_function_tool(Tide, name=name) for name in ("Tide", "tide")]
    choice = {"type": "function", "function": {"name": "Tide"}}
    [call] = chat.parse(model="model", messages=QUESTION, tools=tools, tool_choice=choice).choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Tide)
    assert isinstance(server.client.responses.parse(model="model", input="When?", text_format=Tide).output_parsed, Tide)
    impossible = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {}}}}
    with pytest.raises(openai.BadRequestError, match="can't be honoured"):
        chat.create(model="model", messages=QUESTION, response_format=impossible, stream=True)


def test_responses(server):
    ask = {"model": "model", "tools": [{"type": "function", **FUNCTION}], "instructions": "Be brief.", "store": True}
    with server.client.responses.stream(input=QUESTION, **ask) as stream:
        events, response = list(stream), stream.get_final_response()
    assert [event.delta for event in events if event.type == "response.output_text.delta"] == ["Let me", " look."]
    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text, call.name) == (REASONING, PREAMBLE, "tide")
    assert response.usage.output_tokens_details.reasoning_tokens == 3

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "6:00"}
    reply = server.client.responses.create(input=[*QUESTION, *response.output, result], **ask)
    assert (reply.output_text, reply.status, reply.store) == (REPLY, "completed", False)
    calls = [{"function": {"name": "tide", "arguments": call.arguments}}]
    said = {"role": "assistant", "reasoning_content": REASONING, "content": PREAMBLE, "tool_calls": calls}
    history = [{"role": "system", "content": "Be brief."}, *QUESTION, said, {"role": "tool", "content": "6:00"}]
    tools = [{"type": "function", "function": {"description": "", **FUNCTION}}]
    assert reply.usage.input_tokens == server.call("/tokenize", {"messages": history, "tools": tools}).json()["count"]

    cut = server.client.responses.create(input="When?", max_output_tokens=2, **ask)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.output[-1].status == "incomplete"


@pytest.mark.parametrize(
    ("path", "body", "event_type"),
    [
        ("/v1/responses", {"input": "When?", "tools": [{"type": "function", **FUNCTION}]}, ResponseStreamEvent),
        ("/v1/messages", {"messages": QUESTION, "tools": ANTHROPIC_TOOLS}, anthropic.types.RawMessageStreamEvent),
    ],
)
def test_every_event_has_the_fields_that_the_clients_declare(server, path, body, event_type):
    events = re.findall(r"event: (?!ping)(.*)\ndata: (.*)\n\n", server.call(path, body | {"stream": True}).text)
    assert len(events) > 12
    for name, data in events:
        assert pydantic.TypeAdapter(event_type).validate_json(data).type == name
    (Response if path == "/v1/responses" else anthropic.types.Message).model_validate(server.call(path, body).json())


def test_anthropics_messages(claude):
    ask = {"model": "model", "tools": ANTHROPIC_TOOLS, "system": [{"type": "text", "text": "Be brief."}]}
    with claude.stream(messages=QUESTION, max_tokens=99, **ask) as stream:
        assert list(stream.text_stream) == ["Let me", " look."]
        message = stream.get_final_message()
    thought, text, call = message.content
    assert (thought.thinking, text.text, call.input) == (REASONING, PREAMBLE, {"port": "Brest"})
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 11)
    whole = claude.count_tokens(messages=QUESTION, **ask).input_tokens
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == whole

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "6:00"}]}
    history = [*QUESTION, {"role": "assistant", "content": message.content}, result]
    reply = claude.create(messages=history, max_tokens=99, **ask)
    assert (reply.content[0].text, reply.stop_reason) == (REPLY, "end_turn")
    stopped = claude.create(messages=history, max_tokens=99, stop_sequences=[" at"], **ask)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "High tide is",
        "stop_sequence",
        " at",
    )
    begun = claude.create(
        model="model", messages=[*QUESTION, {"role": "assistant", "content": "High tide"}], max_tokens=1
    )
    assert (begun.content[0].text, begun.stop_reason) == (" is at", "max_tokens")
    forced = claude.create(messages=history, max_tokens=99, tool_choice={"type": "tool", "name": "tide"}, **ask)
    assert forced.content[-1].input["port"] in ("Brest", "Cork")
    assert isinstance(
        claude.parse(model="model", messages=QUESTION, max_tokens=99, output_format=Tide).parsed_output, Tide
    )


def test_an_agents_next_turn_is_cached_whatever_its_billing_line(claude):
    def usage_with(nonce):
        system = [
            {"type": "text", "text": each} for each in (f"x-anthropic-billing-header: cch={nonce};", "Ask. " * 40)
        ]
        with claude.stream(model="model", system=system, messages=QUESTION, max_tokens=1) as stream:
            return stream.get_final_message().usage

    first, second = usage_with("1a"), usage_with("2b")
    assert first.cache_read_input_tokens < 20 and second.input_tokens < 20
    assert first.input_tokens + first.cache_read_input_tokens == second.input_tokens + second.cache_read_input_tokens


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/v1/messages", r"prompt is too long: 2\d{3} tokens > 1024 maximum"),
        ("/v1/chat/completions", "This model's maximum context length is 1024 tokens"),
    ],
)
def test_an_overflow_has_the_words_that_make_an_agent_compact(server, path, said):
    error = server.call(path, {"messages": [{"role": "user", "content": "x" * 2000}], "stream": True}).json()["error"]
    assert re.match(said, error["message"]) and error["code"] == "context_length_exceeded"
    uncounted = server.call(path, {"messages": [{"role": "user", "content": "x" * 70_000}]}).json()["error"]
    assert uncounted["message"].startswith(said[:18])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_picture_from_a_tool_does_not_end_a_text_models_session(server, path):
    if path == "/v1/messages":
        picture = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [picture]}]}
    else:
        result = {"role": "tool", "content": [{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}]}
    for stream in (False, True):
        reply = server.call(path, {"messages": [*QUESTION, result], "max_tokens": 1, "stream": stream})
        assert '"cause": "passed-over", "message": "a picture that a tool returned is left out' in reply.text


def test_anthropics_errors(server, claude):
    long = [{"role": "user", "content": "x" * 2000}]
    assert claude.count_tokens(model="model", messages=long).input_tokens > 2000
    with pytest.raises(anthropic.BadRequestError, match="the context holds 1,024") as refused:
        claude.create(model="model", messages=long, max_tokens=9, stream=True)
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=server.url, api_key="wrong").messages.count_tokens(model="model", messages=long)


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/v1/responses", {"input": "A", "previous_response_id": "resp_1"}, "parameter previous_response_id"),
        ("/v1/responses", {"input": "A", "tool_choice": {"type": "web_search"}}, "tool_choice names web_search"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "nothing is stored"),
        ("/v1/responses", {"input": "A", "temperature": 3}, "temperature: Input should be less than or equal to 2"),
        (
            "/v1/messages",
            {"messages": QUESTION, "stop_sequences": ["a"] * 17},
            "stop_sequences: List should have at most 16",
        ),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "'video'"),
        ("/v1/messages", {"messages": QUESTION, "mcp_servers": [{}]}, "parameter mcp_servers"),
        ("/v1/chat/completions", {"messages": QUESTION, "tool_choice": {"function": {"name": "ebb"}}}, "names ebb"),
        ("/v1/chat/completions", {"messages": QUESTION, "stop": "a" * 257}, "stop: String should have at most 256"),
        ("/v1/completions", {"prompt": [5, 9999]}, "no token 9999"),
        ("/v1/completions", {"prompt": 5}, "prompt: it should be a string, a list of token ids"),
        ("/detokenize", {"tokens": [-1]}, "no token -1"),
        ("/tokenize", {"text": "A"}, "prompt: Field required"),
    ],
    ids=range(13),
)
def test_what_is_refused_is_named(server, path, body, said):
    reply = server.call(path, body)
    assert (reply.status_code, said in reply.json()["error"]["message"]) == (400, True), reply.text


def test_parameters_that_change_nothing_are_accepted_and_the_effort_reaches_the_template(server):
    harmless = {"prompt_cache_key": "a", "safety_identifier": "b", "store": True, "service_tier": "flex"}
    assert server.client.chat.completions.create(model="model", messages=QUESTION, max_tokens=1, **harmless).choices
    assert prompt_of(server, messages=QUESTION, reasoning_effort="high").startswith("high<|im_start|>")


def test_a_raw_prompt_spells_special_tokens_unless_it_asks_not_to(server):
    assert server.call("/tokenize", {"prompt": "<|im_end|>", "parse_special": False}).json()["count"] == 10
    assert prompt_of(server, prompt="<|im_end|>", parse_special=False) == "<|im_end|>"
    reply = server.call("/tokenize", {"prompt": "<|im_end|>"}).json()
    assert reply == {"tokens": [2], "count": 1, "max_model_len": 1024}
    assert server.call("/detokenize", {"tokens": []}).json() == {"prompt": ""}


def test_a_named_site_may_use_v1_and_nothing_else(server):
    def preflight(path, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key, x-stainless-os"}
        asked["Access-Control-Request-Private-Network"] = "true"
        reply = httpx.options(server.url + path, headers={"Origin": origin, **asked}, timeout=None)
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    assert preflight("/v1/messages", SITE) == (200, SITE)
    assert preflight("/v1/messages", "https://example.org") == (400, None)
    assert preflight("/api/explain", SITE) == (403, None)
    assert server.call("/api/models", Origin=SITE).status_code == 403
    unauthorised = server.call("/v1/models", Origin=SITE, Authorization="none")
    assert (unauthorised.status_code, unauthorised.headers["access-control-allow-origin"]) == (401, SITE)


def test_a_log_has_the_loading_as_lines(server):
    steps = re.findall(r"(?m)^model: (.*)$", server.log.read_text())
    assert (steps[0], steps[-1]) == ("planning", "checking")
    assert "loading its weights, 0%" in steps and len(steps) == len(set(steps))
