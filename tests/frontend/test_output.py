"""Answers are rendered by a chat template, and parsed back."""

import json
import re
from functools import cache

import pytest

import tiny
from spanwise.frontend.output.formats import CALL_FORMATS
from spanwise.frontend.output.parser import OutputParser, _Stage
from spanwise.frontend.schemas import Parameter
from spanwise.utils.versions import TRANSFORMERS_5
from support.answering import QUESTION, Answering
from support.tool_templates import KINDS

PROPERTIES = {
    "port": {"type": "string"},
    "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "boat": {"$ref": "#/$defs/boat"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"boat": {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("tide", "tide-table")]
ARGUMENTS = {
    "port": '  "Brest", <b>é</b>\n{x: 1}\n',
    "code": "007",
    "days": 2,
    "exact": True,
    "boat": {"m": [1.5, "a"]},
}
CALLS = [("tide", ARGUMENTS), ("tide-table", {})]
CALL = '{"name": "tide", "arguments": {"port": "Brest"}}'
XML_CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call>"
on_4_48_too = pytest.mark.transformers4
EVERY_KIND = [pytest.param(name, marks=[on_4_48_too] if CALL_FORMATS[name].is_json else []) for name in KINDS]


@cache
def model(kind):
    return Answering(KINDS[kind].tokenizer())


def message_for(kind):
    calls = CALLS[: KINDS[kind].most_calls]
    tool_calls = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
    text, reasoning = "Let me look." * KINDS[kind].speaks_first, "The moon\n\nknows." * KINDS[kind].reasons
    return {"content": text, "reasoning_content": reasoning, "tool_calls": tool_calls}, (reasoning, text, calls)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_rendered_answer_is_parsed_back_wherever_it_is_cut(kind):
    (message, expected), answering = message_for(kind), model(kind)
    assert answering.inputs.output_format.calls == CALL_FORMATS[kind]
    written = answering.rendered(message, tools=TOOLS)
    answer = answering.given(written, tools=TOOLS, separate_reasoning=True)
    assert (answer.reasoning, answer.text, answer.calls, answer.reason) == (*expected, "tool_calls")

    request, prompt = answering.prepare(tools=TOOLS, separate_reasoning=True)
    written = written.removesuffix("<|im_end|>")
    for cut in range(len(written)):
        parser = OutputParser(request, prompt, answering.inputs.output_format, {})
        deltas = parser.feed(written[:cut]) + parser.feed(written[cut:], is_last=True)
        calls = [(delta.call.name, json.loads(delta.call.arguments)) for delta in deltas if delta.call]
        assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas), calls) == expected, cut


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_an_answer_without_calls_streams_as_it_comes(kind):
    text, reasoning = "[1] At <b>noon</b>, not <think> or {later}.", "Hm." * KINDS[kind].reasons
    written = model(kind).rendered({"content": text, "reasoning_content": reasoning})
    for tools in (TOOLS, None):
        answer = model(kind).given(written, tools=tools, separate_reasoning=True)
        assert (answer.reasoning, answer.text, answer.calls, answer.reason) == (reasoning, text, [], "stop")
        assert max(len(delta.text) for delta in answer.deltas) < 9


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_call_that_is_cut_off_or_unknown_is_text(kind):
    message, _ = message_for(kind)
    written = model(kind).rendered(message | {"tool_calls": message["tool_calls"][:1]}, tools=TOOLS)
    for text, tools in [(written[: written.index("days")], TOOLS), (written, TOOLS[1:])]:
        answer = model(kind).given(text, tools=tools, separate_reasoning=True)
        assert answer.calls == []
        assert "tide" in answer.text and "Brest" in answer.text


@pytest.mark.parametrize("kind", ["Hermes", "Mistral's list", "GLM 4.7"])
def test_without_parallel_calls_the_first_ends_the_answer(kind):
    written = model(kind).rendered(message_for(kind)[0], tools=TOOLS)
    answer = model(kind).given(written + " More.", tools=TOOLS, parallel_tool_calls=False)
    assert (answer.calls, answer.reason) == (CALLS[:1], "tool_calls")
    assert "More" not in answer.written


@on_4_48_too
@pytest.mark.parametrize(
    ("written", "said", "calls"),
    [
        (f"Looking.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n", "Looking.", 2),
        (f"<tool_call>{CALL}", "", 1),
        (f"[{CALL}]", "", 1),
        (f"{CALL}; {CALL}", "", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (json.dumps({"name": "tide", "arguments": '{"port": "Brest"}'}), "", 1),
        (f"<think>Not <tool_call>{CALL}</tool_call> yet.</think>\n\nNoon.", "Noon.", 0),
        (f"{CALL} is how to call it.", None, 0),
        (f"Write {CALL}", None, 0),
        ('{"name": ["tide"]}', None, 0),
        ("A <tool_call> tag, and then [] ", None, 0),
        ("[" * 3000, None, 0),
    ],
    ids=range(12),
)
def test_calls_in_json(written, said, calls):
    answer = model("Hermes").given(written, tools=TOOLS)
    assert (answer.text, answer.calls) == (written if said is None else said, [("tide", {"port": "Brest"})] * calls)


@on_4_48_too
def test_reasoning_is_apart_unless_it_is_asked_for_in_the_text():
    thought = "<think>\nHm.\n</think>\n\n"
    answer = model("Hermes").given(f"{thought}Noon.")
    assert (answer.reasoning, answer.text) == ("Hm.", "Noon.")
    answer = model("Hermes").given(f"{thought}<tool_call>{CALL}</tool_call>", tools=TOOLS, separate_reasoning=False)
    assert (answer.text, answer.reasoning, len(answer.calls)) == (thought, "", 1)
    unended = model("Hermes").given("<think>Hm, </thin", separate_reasoning=True)
    assert (unended.reasoning, unended.text) == ("Hm, </thin", "")


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.reasons])
def test_reasoning_in_the_text_has_both_tags_and_can_be_sent_back(kind):
    message = {"role": "assistant", "content": "Noon.", "reasoning_content": "Hm."}
    answer = model(kind).given(model(kind).rendered(message), separate_reasoning=False)
    assert (answer.reasoning, answer.text) == ("", "<think>\nHm.\n</think>\n\nNoon.")
    inline = {"role": "assistant", "content": answer.text}
    assert len({model(kind).prepare(messages=[*QUESTION, each, *QUESTION])[1].text for each in (message, inline)}) == 1


def test_a_continued_answer_gets_no_second_opening_tag():
    body = {"messages": [*QUESTION, {"role": "assistant", "content": "<think>Hm,"}], "continue_final_message": True}
    assert (
        model("Hermes").given("well</think>Noon.", **body, separate_reasoning=False).text == "well\n</think>\n\nNoon."
    )


@pytest.mark.parametrize(
    ("begun", "reasoning", "text"), [("<think>Hm,", "well", "Noon."), ("At", "", " well</think>Noon.")]
)
def test_a_continued_answer_goes_on_where_it_was(begun, reasoning, text):
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    answer = model("Hermes").given(
        " well</think>Noon.", messages=messages, continue_final_message=True, separate_reasoning=True
    )
    assert (answer.reasoning, answer.text) == (reasoning, text)


def test_what_models_write_beside_their_templates_spelling():
    call = '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Brest"}<|call|>'
    answer = model("gpt-oss").given(
        f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{call}", tools=TOOLS
    )
    assert (answer.text, answer.calls) == ("Wait.", [("tide", {"port": "Brest"})])
    assert model("Mistral").given("[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{}", tools=TOOLS).calls == [("tide", {})]
    assert len(model("Qwen's XML").given(f"</think><tool_call>{CALL}</tool_call>", tools=TOOLS).calls) == 1
    broken = XML_CALL.replace("</parameter>", "")
    assert model("Qwen's XML").given(f"</think>{broken}", tools=TOOLS, separate_reasoning=True).text == broken


def test_a_checkpoints_own_response_template_is_used():
    tokenizer = tiny.byte_tokenizer("{{ tools }}" + tiny.CHATML + "<plan>")
    tokenizer.add_tokens(["<plan>", "</plan>", "<do>", "</do>"], special_tokens=True)
    calls = {"open": "<do>", "close": "</do>", "content": "python-call-list", "transform_each": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    fields = {
        "thinking": {"open": "<plan>", "close": "</plan>"},
        "tool_calls": calls,
        "content": {"close": "<|im_end|>"},
    }
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    answer = Answering(tokenizer).given("Hm.</plan>\nWait.<do>[tide(days=2), tide()]</do><do>[tide(</do>", tools=TOOLS)
    assert (answer.reasoning, answer.text) == ("Hm.", "Wait.<do>[tide(</do>")
    assert answer.calls == [("tide", {"days": 2}), ("tide", {})]


@on_4_48_too
def test_calls_that_cant_be_read_are_warned_of():
    unknown = tiny.byte_tokenizer(
        "{{ tools }}{% for m in messages %}{{ m.content }}"
        "{{ m.tool_calls[0].function.arguments.KEY if m.tool_calls }}{% endfor %}"
    )
    assert "format is unknown" in Answering(unknown).inputs.output_format.warning.message
    warning = model("GLM 4.5").inputs.output_format.warning
    assert warning is None if TRANSFORMERS_5 else "newer transformers" in warning.message


@on_4_48_too
def test_a_template_without_tools_is_told_of_them_and_of_earlier_calls():
    history = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": {"days": 2}}}]},
    ]
    _, prompt = Answering(tiny.byte_tokenizer()).prepare(messages=history, tools=TOOLS, tool_choice="required")
    assert prompt.text.startswith(
        f"<|im_start|>system\nYou can call these functions:\n{json.dumps(TOOLS[0]['function'])}"
    )
    assert 'assistant\n{"name": "tide", "arguments": {"days": 2}}<|im_end|>' in prompt.text


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string", "minLength": 1}, '"quoted"', '"quoted"'),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/text"}]}, "[]", "[]"),
        ({"$ref": "#/properties/key"}, "[]", []),
        ({"type": "number"}, "Infinity", "Infinity"),
        ({"anyOf": 3, "type": 5, "enum": 1}, "False", False),
    ],
)
def test_the_schema_says_what_an_unquoted_value_is(schema, written, value):
    parameter = Parameter("key", {"properties": {"key": schema}, "$defs": {"text": {"type": "string"}}})
    assert json.dumps(parameter.parse(written, is_enforced=False)) == json.dumps(value)


def test_a_response_template_that_cant_be_used_is_passed_over():
    tokenizer = KINDS["Hermes"].tokenizer()
    tokenizer.response_template = {"version": 99}
    answering = Answering(tokenizer)
    assert "Unsupported response_template version" in answering.inputs.output_format.warning.message
    assert answering.given("<think>Hm.</think>Noon.", separate_reasoning=True).text == "Noon."


@pytest.mark.parametrize(
    ("kind", "written"), [("Hermes", f"<think>Hm.\n<tool_call>{CALL}</tool_call>"), ("Qwen's XML", f"Hm.\n{XML_CALL}")]
)
def test_a_call_ends_reasoning_that_is_never_closed(kind, written):
    answer = model(kind).given(written, tools=TOOLS, separate_reasoning=True)
    assert (answer.reasoning, answer.text, answer.calls) == ("Hm.", "", [("tide", {"port": "Brest"})])


@pytest.mark.parametrize("kind", ["Hermes", "GLM 4.5"])
def test_a_run_of_whitespace_isnt_held_back(kind):
    gap = "\n" * 200
    answer = model(kind).given(f"<think>a{gap}b</think>c{gap}d", tools=TOOLS, separate_reasoning=True)
    assert (answer.reasoning, answer.text) == (f"a{gap}b", f"c{gap}d")
    assert max(len(delta.text + delta.reasoning) for delta in answer.deltas) < 30


@pytest.mark.parametrize("kind", ["Qwen's XML", None])
def test_a_response_template_doesnt_make_a_number_of_a_string(kind):
    tokenizer = KINDS[kind].tokenizer() if kind else tiny.byte_tokenizer("{{ tools }}" + tiny.CHATML + "<think>")
    template = CALL_FORMATS["Qwen's XML"].response_template() | {"start_anchor_pattern": "assistant\n"}
    template["fields"]["tool_calls"]["content_args"]["value_parser"] = {
        "name": "json",
        "args": {"allow_non_json": True},
    }
    template["fields"]["thinking"] = {"open": "<think>", "close": "</think>"}
    tokenizer.response_template = template
    answering = Answering(tokenizer)
    assert answering.inputs.output_format.shipped == (None if kind else template)
    assert answering.given("</think>" + XML_CALL.replace("Brest", "1.10"), tools=TOOLS).calls == [
        ("tide", {"port": "1.10"})
    ]


def test_a_template_for_single_calls_gets_each_with_its_result():
    calls = [{"id": name, "function": {"name": name}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in "ba"]
    _, prompt = model("Llama 3").prepare(messages=[*QUESTION, {"role": "assistant", "tool_calls": calls}, *results])
    assert re.findall(r'"name": "\w"|of \w', prompt.text) == ['"name": "a"', "of a", '"name": "b"', "of b"]


def test_a_response_template_whose_closing_has_an_optional_end():
    tokenizer = tiny.byte_tokenizer("{{ tools }}" + tiny.CHATML)
    values = {"name": "json", "args": {"string_delims": [["'", "'"]], "allow_non_json": True}}
    calls = {
        "open_pattern": r"(?:<do>|, )(?P<name>\w+)\(",
        "close_pattern": r"\)(?:</do>)?",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"(?P<key>\w+)=(?P<value>'.*?')", "value_parser": values},
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    answer = Answering(tokenizer).given("<do>tide(port='1'), tide()</do>", tools=TOOLS)
    assert (answer.text, answer.calls) == ("", [("tide", {"port": "1"}), ("tide", {})])
    assert Answering(tokenizer).given("<do>tide(port='f(x)')</do>", tools=TOOLS).calls == [("tide", {"port": "f(x)"})]


TAGGED = [name for name in KINDS if CALL_FORMATS[name].argument]


def written_calls(kind, *arguments):
    calls = [{"function": {"name": "tide", "arguments": json.dumps(each)}} for each in arguments]
    written = model(kind).rendered(message_for(kind)[0] | {"content": "", "tool_calls": calls}, tools=TOOLS)
    return written.replace("\N{ZERO WIDTH SPACE}", "")


def tags_of(kind):
    spelling = CALL_FORMATS[kind]
    head, _, tail = spelling.argument.replace("IS_TEXT", "true").partition("VALUE")
    opening, _, closing = spelling.call.partition("ARGUMENTS")
    return opening.replace("NAME", "tide"), head.replace("KEY", "days"), tail, closing


@pytest.mark.parametrize("kind", TAGGED)
def test_a_value_may_spell_closing_tags(kind):
    opening, head, tail, closing = tags_of(kind)
    for value in [
        f"End it with {tail.strip()} and go on.",
        f'<list>\n  <parameter name="port">80{tail}</list>',
        f"80{tail.rstrip()}",
        f"Close with {closing.strip()} and wait.",
        f"Close with{tail}{closing}\nand wait.",
        f"Like this:\n{opening}{head}1{tail}{closing}\nThat is all.",
    ]:
        arguments = [{"port": value, "code": value}, {"code": value}] if opening not in value else [{"port": value}]
        answer = model(kind).given(written_calls(kind, *arguments), tools=TOOLS, separate_reasoning=True)
        assert (answer.calls, answer.text) == ([("tide", each) for each in arguments], "")


@pytest.mark.parametrize("kind", TAGGED)
def test_a_call_that_can_be_read_in_two_ways_is_text(kind):
    opening, head, tail, closing = tags_of(kind)
    example = f"{opening}{head}1{tail}{closing}"
    for written in [
        written_calls(kind, {"port": f"First\n{example}\nthen\n{example}\nand so on."}),
        written_calls(kind, {"port": f"a{tail}{head.replace('days', 'port')}b"}),
        written_calls(kind, {"port": "Brest", "days": 2}).replace(f"Brest{tail}", "Brest\n"),
        written_calls(kind, {"port": f"a{tail.strip()} Brest"}).replace(f"Brest{tail}", "Brest\n"),
    ]:
        answer = model(kind).given(written, tools=TOOLS, separate_reasoning=True)
        assert answer.calls == []
        assert written[written.index(opening) : written.rindex(closing.strip())] in answer.text


@pytest.mark.parametrize(("spelled", "is_call"), [(63, True), (64, False)])
def test_a_value_may_spell_only_so_many_endings(spelled, is_call):
    kind = TAGGED[0]
    arguments = {"port": f"a{tags_of(kind)[3]}" * spelled + "b"}
    answer = model(kind).given(written_calls(kind, arguments), tools=TOOLS, separate_reasoning=True)
    assert answer.calls == [("tide", arguments)] * is_call
    assert (arguments["port"] in answer.text) != is_call


def test_an_enforced_value_may_spell_a_closing_tag_within_a_line():
    arguments = {"port": "a </parameter>\n<parameter=days> b </function> c", "days": 2}
    answer = model("Qwen's XML").given(written_calls("Qwen's XML", arguments), tools=TOOLS, tool_choice="required")
    assert (answer.calls, answer.text) == ([("tide", arguments)], "")


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("reasoning_ends", [True, False])
def test_a_long_call_is_parsed_in_linear_work(kind, reasoning_ends, monkeypatch):
    """Parsing the held text again for each of its 2,500 tokens would read each character 1,250 times."""
    parsed = []

    def counted(parse):
        return lambda stage, is_last: parsed.append(len(stage._text) - stage._at) or parse(stage, is_last)

    arguments, spelling = {"port": 'if (a < b) { f("]"); }\n' * 1700}, model(kind).inputs.output_format
    written = written_calls(kind, {"port": "PORT"}).removesuffix("<|im_end|>")
    is_quoted = '"PORT"' in written
    written = written.replace("PORT", json.dumps(arguments["port"])[1:-1] if is_quoted else arguments["port"])
    if spelling.calls.marker and not reasoning_ends:
        written = written.replace(spelling.reasoning.closing, "")
    parser = OutputParser(*model(kind).prepare(tools=TOOLS, separate_reasoning=True), spelling, {})
    for stage in _Stage.__subclasses__():
        monkeypatch.setattr(stage, "_next", counted(stage._next))
    deltas = [delta for at in range(0, len(written), 16) for delta in parser.feed(written[at : at + 16])]
    deltas += parser.feed("", is_last=True)
    assert [json.loads(delta.call.arguments) for delta in deltas if delta.call] == [arguments]
    assert len(written) < sum(parsed) < 50 * len(written)


def test_a_response_template_may_look_at_the_start_of_the_answer():
    tokenizer = tiny.byte_tokenizer("{{ tools }}" + tiny.CHATML)
    fields = {"thinking": {"open_pattern": r"\AHm:", "close": "."}, "content": {"close_pattern": "$"}}
    tokenizer.response_template = {"start_anchor": "assistant", "fields": fields}
    answer = Answering(tokenizer).given("Hm: well. Noon. Hm: no.", separate_reasoning=True)
    assert (answer.reasoning, answer.text) == ("well", "Noon. Hm: no.")
