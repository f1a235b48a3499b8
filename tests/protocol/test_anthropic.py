"""Requests in the shapes that Claude Code sends, and the other histories that the Messages API allows."""

import anthropic
import pydantic
import pytest

from spanwise import SpanwiseError
from spanwise.engine.events import TokenDelta
from spanwise.protocol.anthropic import MessagesRequest
from spanwise.protocol.formatters import anthropic as formatters
from support.translating import engine_request, events_in, functions_of, streamed, turns_of, whole

QUESTION = {"role": "user", "content": "When is high tide?"}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks, **fields):
    return {"role": role, "content": [*blocks], **fields}


def exchange(name, content, **fields):
    """A call after some thinking, and its result."""
    call = {"type": "tool_use", "id": f"id_{name}", "name": name, "input": {"port": "Cork"}}
    result = {"type": "tool_result", "tool_use_id": f"id_{name}", "content": content, **fields}
    return turn("assistant", {"type": "thinking", "thinking": name, "signature": ""}, call), turn("user", result)


def request(*turns, **fields):
    return MessagesRequest.model_validate({"messages": [QUESTION, *turns], **fields})


def notes_of(body):
    return " ".join(note["message"] for note in whole(body).get("findings", ()))


def test_an_agents_second_request():
    body = request(
        turn("system", text("You are in /boat.")),
        *exchange("read", "No such file.", is_error=True),
        system=[text("x-anthropic-billing-header: cc_version=1.a2; cch=3f;"), text("Be brief.")],
        tools=[tool("read"), tool("placeholder", defer_loading=True)],
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        metadata={"user_id": "a"},
        max_tokens=32_000,
    )
    assert turns_of(body) == [
        ("system", "Be brief."),
        ("user", "When is high tide?"),
        ("system", "You are in /boat."),
        ("assistant", "", ("read", {"port": "Cork"})),
        ("tool", "The tool failed.\nNo such file."),
    ]
    assert ([*functions_of(body)], notes_of(body)) == (["read"], "")


def test_only_the_billing_line_leaves_a_system_prompt():
    assert turns_of(request(system="x-anthropic-billing-header: cch=1;\nBe brief."))[0] == ("system", "Be brief.")


def test_a_budget_is_the_chats():
    assert request(thinking={"type": "enabled", "budget_tokens": 1024}).as_chat().thinking_token_budget == 1024


def test_a_deferred_tool_is_offered_once_it_is_found():
    tools = [tool("search"), tool("moon", defer_loading=True), tool("wind", defer_loading=True)]
    found = request(*exchange("search", [{"type": "tool_reference", "tool_name": "moon"}]), tools=tools)
    assert [*functions_of(found)] == ["search", "moon"]
    assert turns_of(found)[-1] == ("tool", "The tool moon can be called now.")
    providers = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert [*functions_of(request(tools=[*tools, providers]))] == ["search", "moon", "wind"]


def test_a_system_message_may_change_the_tools_and_the_effort_and_may_expire():
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "moon"}}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("wind")}}
    changes = turn("system", removal, addition, output_config={"effort": "low"})
    reminder = turn("system", text("Hurry."), clear_at="next_user_message")
    body = request(changes, reminder, tools=[tool("moon")], output_config={"effort": "high"})
    assert ([*functions_of(body)], body.as_chat().reasoning_effort) == (["wind"], "low")
    assert ("system", "Hurry.") in turns_of(body)
    assert ("system", "Hurry.") not in turns_of(request(reminder, turn("assistant", text("Six.")), QUESTION))


def test_a_tool_with_a_type_works_or_is_named():
    types = {"bash": "bash_20250124", "edit": "text_editor_20250728", "computer": "computer_20250124"}
    body = request(tools=[*({"type": kind, "name": name} for name, kind in types.items()), WEB_SEARCH])
    assert {name: "command" in each["parameters"]["properties"] for name, each in functions_of(body).items()} == {
        "bash": True,
        "edit": True,
    }
    assert "computer_20250124, web_search_20250305" in notes_of(body)
    assert turns_of(body) == [("user", "When is high tide?")]
    with pytest.raises(pydantic.ValidationError, match="needs a name and an input_schema"):
        request(tools=[{"name": "moon"}])


def test_a_model_that_is_asked_to_search_the_web_is_told_that_it_cannot():
    assert "aren't available: web_search" in turns_of(request(tools=[WEB_SEARCH]))[0][1]
    with pytest.raises(SpanwiseError, match="tool_choice names web_search, which needs its provider"):
        request(tools=[WEB_SEARCH], tool_choice={"type": "tool", "name": "web_search"}).as_chat()


def test_a_history_that_was_made_with_the_provider():
    use = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "tide"}}
    result = {
        "type": "web_search_tool_result",
        "tool_use_id": "a",
        "content": [{"title": "T", "encrypted_content": "x"}],
    }
    summary, hidden = {"type": "compaction", "content": "We sail."}, {"type": "redacted_thinking", "data": "x"}
    body = request(turn("assistant", summary, hidden, use, result, text("Six.")), QUESTION, turn("assistant", text("")))
    assert turns_of(body) == [
        ("user", "We sail."),
        ("assistant", "", ("web_search", {"query": "tide"})),
        ("tool", '[{"title": "T"}]'),
        ("assistant", "Six."),
        ("user", "When is high tide?"),
    ]


@pytest.mark.parametrize(
    "source",
    [
        {"type": "text", "data": "Six."},
        {"type": "content", "content": [text("Six.")]},
        {"type": "base64", "data": "U2l4Lg=="},
    ],
)
def test_a_document_reaches_the_model_with_its_title(source):
    document = {"type": "document", "source": source, "title": "Tides", "citations": {"enabled": True}}
    body = request(*exchange("read", [document]))
    assert turns_of(body)[-1] == ("tool", "<document>\nTitle: Tides\nSix.\n</document>")
    assert "no citations" in notes_of(body)


def test_a_search_result_reaches_the_model_with_its_source():
    found = {"type": "search_result", "source": "almanac", "title": "Tides", "content": [text("Six.")]}
    assert "Title: Tides\nSource: almanac\nSix." in turns_of(request(turn("user", found)))[0][1]


def test_old_thinking_is_cleared_by_whole_turns():
    turns = (*exchange("a", ""), turn("assistant", text("Six.")), QUESTION, *exchange("b", ""), *exchange("c", ""))
    body = request(*turns, context_management={"edits": [{"type": "clear_thinking_20251015"}]})
    thoughts = [message.extras.get("reasoning_content") for message in engine_request(body.as_chat()).prompt]
    assert [*filter(None, thoughts)] == ["b", "c"]


def test_old_results_are_cleared_by_their_number_and_not_by_tokens():
    def cleared(**edit):
        edit |= {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}, "exclude_tools": ["b"]}
        body = request(*(each for name in "abc" for each in exchange(name, name)), context_management={"edits": [edit]})
        return "".join(each[1][0] for each in turns_of(body) if each[0] == "tool"), notes_of(body)

    assert cleared(trigger={"type": "tool_uses", "value": 2}) == ("[bc", "")
    assert cleared(trigger={"type": "tool_uses", "value": 3}) == ("abc", "")
    results, note = cleared(trigger={"type": "input_tokens", "value": 1})
    assert results == "abc" and "clear_tool_uses_20250919" in note


def test_the_counts_of_input_add_up_to_the_prompt_at_every_event():
    start, *_, end, _ = events_in(streamed(request().formatter("model"), TokenDelta("Six.")))
    usages = start["message"]["usage"], end["usage"], whole(request())["usage"]
    counts = [(each["input_tokens"], each["cache_read_input_tokens"]) for each in usages]
    assert counts == [(100, 0), (20, 80), (20, 80)]
    assert end["timings"]["predicted_n"] == 5


@pytest.mark.parametrize(
    ("thinking", "delta"), [("adaptive", TokenDelta(reasoning="Hm.")), ("disabled", TokenDelta("Six."))]
)
def test_a_long_silence_gets_empty_deltas_that_leave_the_answer_as_it_is(monkeypatch, thinking, delta):
    formatter = request(thinking={"type": thinking}).formatter("model")
    assert events_in(formatter.keep_alive()) == [{"type": "ping"}]
    monkeypatch.setattr(formatters, "LONG_SILENCE", 0)
    events = events_in(formatter.keep_alive() + formatter.keep_alive() + streamed(formatter, delta))
    assert [pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(e).type for e in events] == [
        *("message_start", "content_block_start", *["content_block_delta"] * 3),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
