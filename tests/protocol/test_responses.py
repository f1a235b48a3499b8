"""Requests in the shapes that Codex sends, and the answers that it dispatches on."""

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from spanwise import SpanwiseError
from spanwise.engine.events import TokenDelta
from spanwise.protocol.responses import ResponsesRequest
from support.translating import calling, events_in, functions_of, streamed, turns_of, whole

QUESTION = {"role": "user", "content": "When is high tide?"}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /.*/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits the log.", "format": GRAMMAR}


def function(name, **fields):
    return {"type": "function", "name": name, "strict": False, "parameters": {"type": "object"}, **fields}


def group(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": [*tools]}


def request(*items, **fields):
    return ResponsesRequest.model_validate({"input": [QUESTION, *items], **fields})


def test_an_agents_first_request():
    rules = [{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": t}]} for t in "AB"]
    body = request(
        input=[*rules, {"role": "user", "content": "<cwd>/boat</cwd>"}, QUESTION],
        tools=[function("run"), group("tides", function("high"), function("low")), {"type": "web_search"}],
        tool_choice="auto",
        reasoning={"effort": "low", "summary": "auto", "context": "all_turns"},
        text={"verbosity": "low"},
        include=["reasoning.encrypted_content"],
        store=False,
        prompt_cache_key="a",
        client_metadata={"turn": "1"},
    )
    assert turns_of(body) == [("system", "A\nB"), ("user", "<cwd>/boat</cwd>\nWhen is high tide?")]
    descriptions = {name: "All about tides." in each["description"] for name, each in functions_of(body).items()}
    assert descriptions == {"run": False, "tides__high": True, "tides__low": False}
    response = whole(body, TokenDelta("Six."))
    [note] = response["findings"]
    assert (note["cause"], note["severity"], "web_search" in note["message"]) == ("passed-over", "note", True)
    assert (response["timings"]["cache_n"], response["timings"]["prompt_n"]) == (80, 20)


TOOLS = [
    group("tides", function("get"), PATCH),
    group("mcp__winds__", function("get")),
    group("functions", function("wait")),
    *(function("get"), function("tides__get"), SEARCH),
]


@pytest.mark.parametrize(
    ("name", "arguments", "item"),
    [
        ("get", {}, {"type": "function_call", "name": "get", "namespace": None}),
        ("tides__get", {}, {"name": "tides__get", "namespace": None}),
        ("tides__get_2", {"port": "Cork"}, {"name": "get", "namespace": "tides", "arguments": '{"port": "Cork"}'}),
        ("mcp__winds__get", {}, {"name": "get", "namespace": "mcp__winds__"}),
        ("wait", {}, {"name": "wait", "namespace": "functions"}),
        ("tides__patch", {"input": '+"a"\n'}, {"type": "custom_tool_call", "name": "patch", "input": '+"a"\n'}),
        ("tides__patch", {"input": ""}, {"namespace": "tides", "input": ""}),
        ("tool_search", {"query": "moon"}, {"type": "tool_search_call", "arguments": {"query": "moon"}}),
    ],
)
def test_a_call_comes_back_as_its_tool_was_declared_and_returns_to_the_model_as_it_was_made(name, arguments, item):
    body, call = request(tools=TOOLS), calling(name, **arguments)
    assert name in functions_of(body)
    events = events_in(streamed(body.formatter("model"), call))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    [given] = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert {field: given.get(field) for field in item} == item
    assert Response.model_validate(whole(body, call)).output[0].type == given["type"]
    assert turns_of(request(given, tools=TOOLS))[1] == ("assistant", "", (name, arguments))


def test_a_custom_tool_shows_its_grammar_and_takes_its_text_under_another_name():
    body = request(tools=[PATCH])
    assert GRAMMAR["definition"] in functions_of(body)["patch"]["description"]
    response = whole(body, calling("patch", text="+a"))
    assert response["output"][0]["input"] == "+a"
    assert "grammar of patch" in response["findings"][0]["message"]


def test_a_deferred_tool_waits_only_for_a_search_that_the_client_runs():
    moon = group("moon", function("phase", defer_loading=True))
    assert [*functions_of(request(tools=[SEARCH, moon]))] == ["tool_search"]
    assert [*functions_of(request(tools=[{"type": "tool_search"}, moon]))] == ["moon__phase"]
    found = request({"type": "tool_search_output", "call_id": "a", "tools": [moon]}, tools=[SEARCH])
    assert [*functions_of(found)] == ["tool_search", "moon__phase"]
    assert turns_of(found)[-1] == ("tool", "These tools can be called now: moon__phase.")


def test_items_may_bring_tools_and_settings():
    body = request(
        {"type": "additional_tools", "role": "developer", "tools": [group("functions", PATCH)]},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        reasoning={"effort": "low"},
    )
    assert ([*functions_of(body)], body.as_chat().reasoning_effort) == (["patch"], "high")


def test_the_choice_of_a_tool_knows_its_namespace():
    chosen = {"type": "function", "namespace": "mcp__winds__", "name": "get"}
    assert request(tools=TOOLS, tool_choice=chosen).as_chat().tool_choice.function.name == "mcp__winds__get"
    allowed = request(tools=TOOLS, tool_choice={"type": "allowed_tools", "mode": "required", "tools": [chosen]})
    assert ([*functions_of(allowed)], allowed.as_chat().tool_choice) == (["mcp__winds__get"], "required")


def test_a_history_that_was_made_with_the_provider():
    sealed = [{"type": "encrypted_content", "encrypted_content": text} for text in ("Six.", "gAAAAABx")]
    body = request(
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"query": "tide"}},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["date"]}},
        {"type": "function_call_output", "call_id": "a", "output": "Monday"},
        {"type": "mcp_list_tools", "id": "b", "server_label": "port", "tools": []},
        {"type": "mcp_call", "id": "c", "name": "depth", "arguments": '{"at": 6}', "output": "4 m"},
        {"type": "apply_patch_call", "call_id": "d", "operation": {"path": "log"}},
        {"type": "apply_patch_call_output", "call_id": "d", "status": "failed"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I can't."}]},
        {"type": "agent_message", "author": "mate", "content": sealed},
    )
    assert turns_of(body)[1:] == [
        ("assistant", "", ("web_search", {"action": {"query": "tide"}})),
        ("tool", '{"status": "completed"}'),
        ("assistant", "", ("local_shell", {"action": {"command": ["date"]}})),
        ("tool", "Monday"),
        ("assistant", "", ("depth", {"at": 6})),
        ("tool", '{"output": "4 m"}'),
        ("assistant", "", ("apply_patch", {"operation": {"path": "log"}})),
        ("tool", '{"status": "failed"}'),
        ("assistant", "I can't."),
        ("user", "From the agent mate:\nSix.\n[Encrypted for another provider, and unreadable]"),
    ]


@pytest.mark.parametrize(
    ("item", "said"),
    [
        ({"type": "compaction", "encrypted_content": "x"}, "encrypted for its provider"),
        ({"type": "configuration_update", "tools": {}}, "tools"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "input_audio"),
        ({"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}, "nothing is stored"),
    ],
)
def test_what_the_model_could_not_get_is_refused(item, said):
    with pytest.raises((pydantic.ValidationError, SpanwiseError), match=said):
        turns_of(request(item))


def test_a_silent_stream_gets_events_and_is_created_once():
    formatter = request().formatter("model")
    events = events_in(formatter.keep_alive() + formatter.keep_alive() + streamed(formatter))
    names = [event["type"].removeprefix("response.") for event in events]
    assert names == ["created", "in_progress", "in_progress", "in_progress", "completed"]
    assert [event["sequence_number"] for event in events] == [*range(5)]
