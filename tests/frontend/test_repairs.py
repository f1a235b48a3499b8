"""Any request that the API allows is rendered whole, by templates that are as strict as the popular ones."""

import json
import re
from functools import cache

import pytest

import tiny
from spanwise import SpanwiseError
from support.histories import Histories, marks_in, render, renderer_for

pytestmark = pytest.mark.transformers4


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


def template(turn, start="", tools="{{ tools | tojson if tools }}"):
    return f"{start}{tools}{{% for m in messages %}}{turn}{{% endfor %}}"


PLAIN = "({{ m.role }} {{ m.content }})"
CALLS = "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
TEMPLATES = {
    "lenient": template(PLAIN + CALLS),
    "one system message": template(
        refuse("m.role == 'system' and not loop.first")
        + "({{ m.role }} {% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>{% endfor %})",
        refuse("'user' not in messages | map(attribute='role')")
        + refuse("reasoning_effort | default('low') not in ('low', 'medium', 'xhigh')"),
    ),
    "alternating": template(
        refuse("m.role == 'system' and not loop.first")
        + "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        + refuse("m.role == seen.role or (m.role == 'assistant' and not m.content)")
        + "{% set seen.role = m.role %}{% endif %}{% if m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
        + refuse("call.id | length != 9")
        + "{{ call.function | tojson }}{% endfor %}]{{ m.tool_calls[0].id }}{% else %}"
        + refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + "({{ m.role }} {{ m.content }}{{ m.tool_call_id }}){% endif %}",
        "{% set seen = namespace(role='assistant') %}",
    ),
    "no tools": template(refuse("m.role != loop.cycle('user', 'assistant')") + PLAIN, tools=""),
    "one call": template(
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% elif m.role == 'tool' %}"
        + refuse("loop.first or not loop.previtem.tool_calls")
        + "({{ m.name + ' ' + m.content }}){% elif m.role != 'system' or loop.first %}"
        + PLAIN
        + "{% endif %}",
        tools="{% for tool in tools or [] %}{{ tool.function.name + ' ' + tool.function.description }}"
        "{% for name, schema in tool.function.parameters.properties.items() %}"
        " {{ name + ': ' + schema.type }} {{ schema.description }}{% endfor %}{% endfor %}",
    ),
    "system first": template(
        f"{{% if m.role != 'system' %}}{PLAIN}{{% for call in m.tool_calls or [] %}}"
        "{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}{% endif %}",
        "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | join(' ') }}",
    ),
}
TEMPLATES["alternating, with bare calls"] = TEMPLATES["alternating"].replace("[TOOL_CALLS]", "")
# Only a user's turn has pictures, and a result that is a list of parts is printed as one.
IN_PARTS = template(
    "({{ m.role }} {% if m.role == 'tool' %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<picture>' if part.type == 'image' and m.role == 'user' else part.text }}{% endfor %}{% endif %})" + CALLS
)
QUESTION = {"role": "user", "content": "Q"}


@cache
def renderer(source):
    return renderer_for(tiny.byte_tokenizer(TEMPLATES.get(source, source)), source == IN_PARTS)


def prompt(source, *messages, **body):
    return render(renderer(source), {"messages": messages, **body}).text


def call(*ids, arguments="{}", **fields):
    calls = [{"id": each, "function": {"name": "f", "arguments": arguments}} for each in ids]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(call_id, content="R"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_text_of_a_random_request_reaches_the_prompt(name):
    for seed in range(100):
        body = Histories(seed).request()
        assert marks_in(body) <= marks_in(render(renderer(name), body).text), seed


def test_every_picture_has_its_place():
    for seed in range(100):
        body = Histories(seed, has_pictures=True).request()
        rendered, sent = render(renderer(IN_PARTS), body), re.findall(r"picture\d+x", json.dumps(body))
        assert sorted(picture.decode() for each in rendered.messages for picture in each.images) == sorted(sent), seed
        assert rendered.text.count("<picture>") == len(sent) and "'text'" not in rendered.text, seed
        assert marks_in(body) <= marks_in(rendered.text), seed


def test_pictures_are_put_in_order_with_their_results():
    results = [result(each, [{"type": "image_url", "image_url": each}]) for each in "ba"]
    rendered = render(renderer(IN_PARTS), {"messages": [QUESTION, call("a", "b"), *results]})
    assert rendered.messages[-1].images == (b"a", b"b")


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_step_of_an_agent_keeps_the_prompt_so_far(name):
    messages, earlier = [{"role": "system", "content": "S"}, QUESTION], ""
    for step in range(4):
        ids = [f"call_{step}_{number}" for number in range(1 + step % 2)]
        messages += [call(*ids, content="Looking.", reasoning_content="Hm."), *map(result, ids)]
        messages += [{"role": "system", "content": "A reminder."}] * (step > 1)
        text = prompt(name, *messages)
        assert text.startswith(earlier)
        earlier = text


def test_what_a_template_takes_is_left_as_it_is():
    roles = ("assistant", "system", "tool", "user", "user", "system")
    messages = [{"role": role, "content": "A" * (at % 2)} for at, role in enumerate(roles)]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"anyOf": [{"$ref": "#"}]}}}]
    turns = "".join(f"({each['role']} {each['content']})" for each in messages)
    expected = f'{json.dumps(tools)}{turns}(assistant )<tool_call>{{"name": "f", "arguments": "{{"}}</tool_call>'
    assert prompt("lenient", *messages, call("", arguments="{"), tools=tools) == expected


def test_results_that_only_their_order_tells_apart_follow_the_calls():
    text = prompt("lenient", QUESTION, call("a", "b", "c", "d"), result("c", "C"), result("a", "A"))
    assert text.endswith("(tool A)(tool (no result))(tool C)")


def test_an_alternating_template_gets_short_ids_and_the_text_before_a_call():
    text = prompt(
        "alternating", QUESTION, call("toolu_0123456789", content="Looking."), result("toolu_0123456789"), QUESTION
    )
    step = r'Looking\.\[TOOL_CALLS\]\[\{"name": "f", "arguments": \{\}\}\]([a-z0-9]{9})\(tool R\1\)'
    assert re.fullmatch(rf"\(user Q\){step}\(assistant OK\.\)\(user Q\)", text)


def test_an_id_names_the_function_where_nothing_else_does():
    assert "functions.f:0{}" in prompt("system first", QUESTION, call("a"), result("a"))


def test_a_schema_that_a_template_cant_show_is_described():
    parameters = {
        "properties": {"a": {"type": ["integer", "null"]}, "b": {"$ref": "#/$defs/b"}, "c": {"type": "array"}}
    }
    parameters["$defs"] = {"b": {"type": "boolean"}}
    assert prompt("one call", QUESTION, tools=[{"function": {"name": "f", "parameters": parameters}}]) == (
        'f JSON schema: {"$defs": {"b": {"type": "boolean"}}} a: integer JSON schema: {"type": ["integer", "null"]}'
        ' b: boolean JSON schema: {"$ref": "#/$defs/b"} c: array (user Q)'
    )


def test_tools_are_described_to_a_template_that_only_mentions_them():
    assert '{"name": "f"}' in prompt(template(PLAIN + "{{ m.tools }}", tools=""), QUESTION, tools=[{"name": "f"}])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(PLAIN + CALLS, "{# [THINK] #}"), "(assistant [THINK]Hm.[/THINK]Looking.)"),
        (
            template(
                refuse("m.content and m.thinking") + "{{ m.thinking }}" + PLAIN + CALLS,
                "{# <|channel|>analysis<|message|> #}",
            ),
            "(assistant Hm.\n\nLooking.)",
        ),
    ],
    ids=["no field", "not both"],
)
def test_the_reasoning_behind_a_call_reaches_the_model(source, expected):
    assert expected in prompt(source, QUESTION, call("a", content="Looking.", reasoning_content="Hm."), result("a"))


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (refuse("effort not in ('low', 'medium', 'xhigh')") + "{{ effort }}", "low low low medium xhigh xhigh xhigh"),
        ("{{ effort if effort in ('low', 'high') else 'max' }}", "low low low high high max max"),
        ("{{ effort if effort in ('high', 'max') else '-' }}", "- - - - high max max"),
        ("{{ effort }}", "none minimal low medium high xhigh max"),
        ("{# <|channel|>analysis<|message|> #}{{ effort }}", "low low low medium high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(shown, expected):
    source = "{% set effort = reasoning_effort %}" + shown
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    assert " ".join(prompt(source, QUESTION, reasoning_effort=each) for each in efforts) == expected


def test_what_no_probe_foresaw_falls_back_to_plain_turns():
    source = template(refuse("m.role == 'tool' and loop.index > 6") + PLAIN + CALLS)
    text = prompt(source, QUESTION, *[call("a"), result("a")] * 3)
    assert text == "(user Q)" + '(assistant {"name": "f", "arguments": {}})(user R)' * 3


def test_a_refusal_that_no_repair_helps_gives_the_templates_reason():
    with pytest.raises(SpanwiseError, match=r"chat-template.*refused"):
        prompt(template(PLAIN, refuse("mood == 'bad'")), QUESTION, chat_template_kwargs={"mood": "bad"})
