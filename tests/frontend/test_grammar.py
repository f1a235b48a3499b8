"""Whatever a grammar lets a model write is parsed to what was asked for, and what it would write is let through."""

import json
from functools import cache
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import transformers
from tokenizers import Tokenizer, models

import spanwise
import tiny
from support.answering import Answering
from support.schemas import response_format
from support.tool_templates import KINDS

PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "unit/s": {"anyOf": [{"enum": ["m", "ft", "1"]}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "boats": {"type": "array", "items": {"$ref": "#/$defs/boat"}, "maxItems": 2},
    },
    "required": ["port", "days"],
    "$defs": {"boat": {"type": "object", "properties": {"wet": {"type": "boolean"}}, "additionalProperties": False}},
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS, "strict": True}},
    {"type": "function", "function": {"name": "tide_now"}},
]
NAMED = {"type": "function", "function": {"name": "tide"}}
ANSWER = {
    "type": "object",
    "properties": {"hour": {"enum": [6, 18]}},
    "required": ["hour"],
    "additionalProperties": False,
}


@cache
def model(kind):
    return Answering(KINDS[kind].tokenizer() if kind else tiny.byte_tokenizer())


def check_calls(answer):
    for name, arguments in answer.calls:
        jsonschema.validate(arguments, PARAMETERS if name == "tide" else {"const": {}})
        assert arguments.keys() <= PARAMETERS["properties"].keys()


@pytest.mark.parametrize("kind", [*KINDS, pytest.param(None, marks=pytest.mark.transformers4)])
def test_random_answers_have_the_form_that_was_asked_for(kind):
    for seed in range(4):
        required = model(kind).drawn(seed, tools=TOOLS, tool_choice="required")
        assert (required.reason, required.text) == ("tool_calls", ""), required.written
        named = model(kind).drawn(seed, tools=TOOLS, tool_choice=NAMED)
        assert [name for name, _ in named.calls] == ["tide"], named.written
        check_calls(required)
        check_calls(named)
        either = model(kind).drawn(seed, tools=TOOLS[:1] if kind else None, response_format=response_format(ANSWER))
        check_calls(either)
        assert (either.text == "") if either.calls else json.loads(either.text) in ({"hour": 6}, {"hour": 18})


@pytest.mark.parametrize("kind", [name for name in KINDS if name not in ("Gemma 4", "gpt-oss")])  # those get plain JSON
def test_a_grammar_allows_the_templates_own_spelling_after_reasoning(kind):
    arguments = {"port": 'a "b"\n<c>', "unit/s": "1", "days": 3, "boats": [{"wet": True}]}
    calls = [("tide", arguments), ("tide_now", {})][: KINDS[kind].most_calls]
    reasoning = "Hm, {no}." * KINDS[kind].reasons
    message = {
        "reasoning_content": reasoning,
        "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in calls],
    }
    for choice, text in [("required", ""), ("auto", "Wait." * KINDS[kind].speaks_first)]:
        written = model(kind).rendered(message | {"content": text}, tools=TOOLS)
        answer = model(kind).given(written, tools=TOOLS, tool_choice=choice, separate_reasoning=True)
        assert (answer.reasoning, answer.text, answer.calls) == (reasoning, text, calls)


@pytest.mark.parametrize("kind", KINDS)
def test_a_strict_tool_leaves_a_free_answer_but_no_wrong_call(kind):
    message = {"reasoning_content": "Hm." * KINDS[kind].reasons, "content": "At <b>six</b>."}
    assert (
        model(kind).given(model(kind).rendered(message), tools=TOOLS, separate_reasoning=True).text
        == message["content"]
    )
    wrong = message | {
        "content": "",
        "tool_calls": [{"function": {"name": "tide", "arguments": {"port": "", "days": 0}}}],
    }
    with pytest.raises(AssertionError, match="isn't allowed"):
        model(kind).given(model(kind).rendered(wrong), tools=TOOLS)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "hound"]


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize("kind", [None, "Qwen's XML"])
def test_pydantics_tagged_unions(kind):
    tools = [openai.pydantic_function_tool(Home, name="tide")]
    tools[0]["function"]["parameters"]["$defs"]["Cat"]["required"] = []
    homes = [Home(**model(kind).drawn(seed, tools=tools, tool_choice=NAMED).calls[0][1]) for seed in range(8)]
    assert {type(home.pet) for home in homes} == {Cat, Dog}


def chain(length):
    links = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {"const": 1}}}


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "array", "uniqueItems": True}, 'Unimplemented keys: ["uniqueItems"].'),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "minimum (5) is greater"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf constraints are not supported."),
        ({"enum": [2**53 + 1]}, "would be rounded"),
        ({"$ref": "#"}, "no answer fits it"),
        ({"$ref": "elsewhere.json"}, "elsewhere.json"),
        ({"enum": ["a" * 2**17]}, "the limit is 128.0 KiB"),
    ],
    ids=range(9),
)
def test_a_schema_that_cant_be_honoured_is_refused_with_the_reason(schema, said):
    with pytest.raises(spanwise.SpanwiseError) as refused:
        model(None).drawn(0, response_format=response_format(schema))
    [finding] = refused.value.findings
    assert finding.cause == "usage" and said in finding.message and "%json" not in finding.message


def test_schemas_that_would_exhaust_the_stack_or_the_memory():
    assert model(None).drawn(0, response_format=response_format(chain(3900))).text == "1"
    endless = response_format({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"})
    assert model(None).drawn(0, response_format=endless, max_tokens=4).text == '"aaa'


@pytest.mark.parametrize("schema", [{"uniqueItems": True, "const": []}, {"type": "string", "pattern": "(?=a)"}])
def test_a_tool_that_isnt_strict_may_have_keywords_that_cant_be_enforced(schema):
    function = {"name": "tide", "parameters": {"properties": {"pattern": schema}, "required": ["pattern"]}}
    [(_, arguments)] = model(None).drawn(0, tools=[{"function": function}], tool_choice=NAMED).calls
    assert [*arguments] == ["pattern"]
    with pytest.raises(spanwise.SpanwiseError, match="for the tool tide, the schema can't"):
        model(None).drawn(0, tools=[TOOLS[1], {"function": function | {"strict": True}}], tool_choice="required")


@pytest.mark.parametrize("kind", ["Qwen's XML", "GLM 4.7", "DeepSeek V4", "Llama 3"])
def test_parameters_that_arent_listed_at_the_top(kind):
    def answer(parameters, arguments, choice, *others):
        tools = [{"function": {"name": "ebb", "parameters": parameters}}, *others]
        message = {"reasoning_content": "Hm.", "tool_calls": [{"function": {"name": "ebb", "arguments": arguments}}]}
        return model(kind).given(model(kind).rendered(message), tools=tools, tool_choice=choice).calls[0][1]

    recursive = {
        "$ref": "#/$defs/a",
        "$defs": {"a": {"properties": {"port": {"type": "string"}, "next": {"$ref": "#"}}}},
    }
    arguments = {"port": "123", "next": {"port": "4"}}
    assert answer(recursive, arguments, "required") == arguments
    assert answer({"type": "object"}, {"a": "b", "c": 1}, "required") == {"a": "b", "c": 1}
    assert answer(PARAMETERS, {"days": 0, "port": '"a"'}, "auto", TOOLS[0]) == {"days": 0, "port": '"a"'}
    with pytest.raises(spanwise.SpanwiseError, match="must have the type object"):
        answer({"type": "array"}, {}, "required")


def test_no_other_spelling_gets_past_a_strict_tool():
    wrong = '[{"name": "tide", "arguments": {"port": 5}}]'
    assert model("Llama 3").given(wrong, tools=TOOLS).calls == []
    assert model("Hermes").given(f"[TOOL_CALLS]{wrong}", tools=TOOLS).calls == []


@pytest.mark.parametrize("kind", ["Hermes", "Gemma 4", "gpt-oss"])
def test_masks_after_draft_tokens_are_those_after_the_same_tokens(kind):
    answering, chance, lengths = model(kind), np.random.default_rng(0), set()
    body, size = {"tools": TOOLS, "tool_choice": "required"}, len(answering.tokenizer)
    tokens = answering.tokenizer.encode(answering.drawn(1, **body).written, add_special_tokens=False)
    grammar = answering.state_of(*answering.prepare(**body)).sampling.grammar
    for at, token in enumerate(tokens):
        drafts = [each if chance.random() < 0.8 else int(chance.integers(size)) for each in tokens[at : at + 3]]
        masks, copy = grammar.allowed_after(drafts, size), grammar
        lengths.add(len(masks))
        for draft, mask in zip(drafts, masks, strict=False):
            assert (mask == (copy := copy.after(draft)).allowed(size)).all()
        grammar.advance(token)
    assert lengths == {0, 1, 2, 3}


def test_bounds_that_only_describe_a_type_are_no_obstacle():
    properties = {"id": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "a": {"maxLength": 2**53 - 1}}
    schema = {"properties": properties, "propertyNames": {"type": "string"}}
    assert model(None).given('{"id": -12, "a": "b"}', response_format=response_format(schema)).reason == "stop"


def test_a_tokenizer_that_llguidance_cant_read_is_named():
    backend = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.CHATML)
    with pytest.raises(spanwise.SpanwiseError, match="with this model's tokenizer"):
        Answering(tokenizer).drawn(0, response_format={"type": "json_object"})


@pytest.mark.transformers4
def test_graphs_speculation_and_neighbours_change_no_constrained_answer(tmp_path):
    folder = tiny.save(tmp_path, tiny.tiny_model(num_hidden_layers=2))
    schema = {"type": "array", "items": ANSWER, "minItems": 2, "maxItems": 2}
    rows = [
        {"prompt": '[{"hour": 6}, ' * n, "response_format": response_format(schema), "seed": n} for n in range(1, 4)
    ]
    rows += [
        {"prompt": "Free", "max_tokens": 20, "seed": 0},
        {"prompt": "A", "response_format": response_format({"not": {}})},
    ]
    with spanwise.Engine(folder, device_map="cpu", enforce_eager=True) as engine:
        alone = [engine.generate([row], temperature=1)[0] for row in rows]
    with (
        spanwise.simulate("2xT4"),
        spanwise.Engine(folder, gpus="all", dtype="float32", speculate="ngram") as engine,
    ):
        together = engine.generate(rows, temperature=1)
        assert any("graph" in name for name, _ in engine._client.wait_until_ready().fast_paths)
    assert [each.get("answer") for each in together] == [each.get("answer") for each in alone]
    for result in together[:3]:
        jsonschema.validate(json.loads(result["answer"]), schema)
    assert "can't be honoured" in together[-1]["error"]["message"]
