"""Writes an answer's grammar in llguidance's dialect of Lark: any reasoning, then text or tool calls."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from spanwise.engine.request import Grammar, OutputSpec, Tool
from spanwise.frontend.output.formats import CallFormat, OutputFormat
from spanwise.frontend.prompt import ReasoningState
from spanwise.frontend.schemas import OBJECT_KEYWORDS, Parameter, argument_of, arguments_of, enforceable, moved
from spanwise.utils.units import MiB

_MAX_SIZE = 4 * MiB  # a schema's definitions are repeated for each parameter that refers to them
# Forcing would spell out all of a pattern such as a{1000000000} at once.
_HEADER = '%llguidance {"no_forcing": true}\nTEXT: /(?s:.*)/\n'
# With more room for whitespace, a model that has nothing to say fills its answer with it.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """Each method gives an expression, and adds the rules that this needs."""

    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` are the tokens that a grammar has to name by their ids, because no text matches them."""
        self._special, self._rules, self._size = special, list[str](), 0
        self._splitter = regex.compile(r"(\L<tokens>)" if special else "(?!)", tokens=[*special], ignore_unused=True)

    def grammar(self, start: str) -> str:
        return _HEADER + "".join(self._rules) + f"start: {start}\n"

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}\n")
        self._size += len(expression)
        if self._size > _MAX_SIZE:
            raise ValueError("its grammar is too large")
        return name

    def literal(self, spelling: str, **words: str) -> str:
        """`words` are put into the spelling, and stay text whatever they spell."""
        return " ".join(self._pieces(spelling, words))

    def until(self, marker: str) -> str:
        """Any text, and then the first occurrence of this marker."""
        first, *rest = self._pieces(marker, {})
        return " ".join([self.rule(f"TEXT {first}", "[lazy]" if first.startswith('"') else ""), *rest])

    def json(self, schema: Any, is_strict: bool = True) -> str:
        """Unless it is strict, keywords that llguidance can't enforce are passed over."""
        options = _COMPACT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self.rule(f"%json {json.dumps(enforceable(schema) | {'x-guidance': options})}")

    def text(self, grammar: Grammar) -> str:
        """A text that matches a request's own grammar."""
        from llguidance import regex_to_lark

        from spanwise.frontend.grammar.gbnf import translate

        if grammar.syntax == "choice":
            return self.rule(" | ".join(json.dumps(each, ensure_ascii=False) for each in grammar.alternatives))
        [source] = grammar.alternatives
        if grammar.syntax == "regex":
            return self.rule(f"/{regex_to_lark(source, '')}/")
        root, rules = translate(source)
        self._rules += rules
        return root

    def _pieces(self, spelling: str, words: Mapping[str, str]) -> list[str]:
        def filled(text: str) -> str:
            return json.dumps(regex.sub("|".join(words), lambda word: words[word[0]], text) if words else text)

        pieces = filter(None, self._splitter.split(spelling))
        return [f"<[{self._special[piece]}]>" if piece in self._special else filled(piece) for piece in pieces]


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
