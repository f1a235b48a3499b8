"""The grammar of an answer: any reasoning, and then its text, or tool calls in the model's own spelling."""

import json
from collections.abc import Mapping

from spanwise.engine.request import OutputSpec, Tool
from spanwise.frontend.grammar.lark import Lark
from spanwise.frontend.grammar.schemas import OBJECT_KEYWORDS, argument_of, arguments_of, moved
from spanwise.frontend.output.detection import OutputFormat
from spanwise.frontend.output.formats import CallFormat
from spanwise.frontend.output.parameters import Parameter
from spanwise.frontend.prompt import ReasoningState

_SPACE = r"/[ \n]{1,4}/?"
_NO_OBJECT = r"/\s*([^\s{](?s:.*))?/"
_ANY_KEY = r'/[^\n<>"]+/'
_ANY_ARGUMENTS = {"type": "object"}


def grammar_of(spec: OutputSpec, model: OutputFormat, reasoning: ReasoningState, special: Mapping[str, int]) -> str:
    lark = Lark(special)
    answers = [] if spec.needs_call else [f"{lark.literal(model.calls.answer)} {_text(lark, spec, model.calls)}"]
    start = f"({' | '.join([*answers, *([_calls(lark, spec, model.calls)] if spec.tools else [])])})"
    if model.may_reason:
        start = f"{_SPACE} {start}"
    if reasoning == "open":
        start = f"{lark.until(model.reasoning.closing)} {start}"
    elif reasoning == "possible" and model.may_reason:
        start = f"({_SPACE} {lark.literal(model.reasoning.opening)} {lark.until(model.reasoning.closing)})? {start}"
    return lark.grammar(start)


def _text(lark: Lark, spec: OutputSpec, calls: CallFormat) -> str:
    if spec.grammar:
        return lark.text(spec.grammar)
    return lark.json(spec.schema) if spec.schema is not None else _NO_OBJECT if calls.is_bare else "TEXT"


def _calls(lark: Lark, spec: OutputSpec, calls: CallFormat) -> str:
    head = "" if calls.is_bare else calls.call.partition("NAME")[0]
    rule_for = _bare if calls.is_bare else _from_name
    tools = [tool if spec.enforces(tool) else Tool(tool.name, _ANY_ARGUMENTS) for tool in spec.tools]
    call, first = lark.rule(" | ".join(rule_for(lark, tool, calls) for tool in tools)), calls.before + head
    if calls.marker and not spec.needs_call and not spec.constrains_text:  # text may come first
        opening = f"{lark.until(calls.marker)} {lark.literal(first.removeprefix(calls.marker))}"
    else:
        opening = lark.literal(first)
    further = f"({lark.literal(calls.between + head)} {call})*" if spec.parallel_calls and not calls.is_single else ""
    return f"{opening} {call} {further} {lark.literal(calls.after)}"


def _bare(lark: Lark, tool: Tool, calls: CallFormat) -> str:
    """As one schema, since the lexer can't choose between a literal and an answer in JSON that begin alike."""
    _, key = json.loads(calls.example)
    properties = {"name": {"const": tool.name}, key: moved(arguments_of(tool), f"/properties/{key}")}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return lark.json(schema, tool.strict)


def _from_name(lark: Lark, tool: Tool, calls: CallFormat) -> str:
    opening, _, closing = calls.call.partition("NAME")[2].partition("ARGUMENTS")
    name = json.dumps(tool.name, ensure_ascii=False)[1:-1] if calls.is_json else tool.name
    arguments = _tagged(lark, tool, calls) if calls.argument else lark.json(arguments_of(tool), tool.strict)
    return f"{lark.literal('NAME' + opening, NAME=name)} {arguments} {lark.literal(closing)}"


def _tagged(lark: Lark, tool: Tool, calls: CallFormat) -> str:
    """The arguments in the schema's order, each in its tags. A schema that lists none leaves them free."""
    schema, (head, _, tail) = arguments_of(tool), calls.argument.partition("VALUE")
    required = schema.get("required", ())
    keys = dict.fromkeys([*schema.get("properties", ()), *required])
    text = f"{lark.until(tail.rstrip())} {lark.literal(tail[len(tail.rstrip()) :])}"
    if tool.strict and (unknown := schema.keys() - OBJECT_KEYWORDS):
        raise ValueError(f"{min(unknown)} can't be enforced at the top of a tool's parameters, in this model's format")
    if not keys and not tool.strict and schema.get("additionalProperties") is not False:
        before, _, after = head.partition("KEY")
        afters = " | ".join(lark.literal(after, IS_TEXT=each) for each in ("true", "false"))
        return f"({lark.literal(before)} {_ANY_KEY} ({afters}) {text})*"
    arguments = []
    for key in keys:
        parameter = Parameter(key, tool.parameters)
        if not parameter.is_text:
            value = f"{lark.json(argument_of(schema, key), tool.strict)} {lark.literal(tail)}"
        elif parameter.choices:
            choices = ("null" if each is None else each for each in parameter.choices)
            value = f"({' | '.join(lark.literal(f'VALUE{tail}', VALUE=each) for each in choices)})"
        else:
            value = text
        opening = lark.literal(head, KEY=key, IS_TEXT=json.dumps(parameter.is_text))
        arguments.append(f"({opening} {value}){'' if key in required else '?'}")
    return " ".join(arguments)
