"""Reads one tool call, given its opening marker: finds where it ends, parses it, and checks it against the tools.

Formats differ in what ends a call: its JSON, a closing marker, or the last of several markers.
"""

import json
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import regex

from spanwise.engine.events import ToolCall
from spanwise.engine.request import OutputSpec, Tool
from spanwise.frontend.output.formats import ANY_VALUE, SPACE, CallFormat, compiled, marker_of
from spanwise.frontend.schemas import Parameter

JSON_SEPARATOR = r"(?:\s|;|</tool_call>)"  # after a call in JSON
_JSON_SEPARATORS = compiled(f"{JSON_SEPARATOR}*")
_JSON_MARKERS = ("<tool_call>", "[TOOL_CALLS]")
_LONGEST_LITERAL = len("-Infinity")
_NEAREST = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}  # for 1e999, since JSON has no infinity
_TYPED_CONTENT = ("json", "python-call-list")  # transformers' other parsers give each argument as it was written
_LONGEST_OPTIONAL_END = 32  # characters of a closing marker
_BETWEEN_ARGUMENTS = compiled(r"(?:[\s,;]|</[^<>]*>)*")
_MOST_CLOSINGS = 64  # in one call, which is parsed again for each


@dataclass(frozen=True)
class Span:
    """The text from an opening marker to `end`. Without calls it is plain text: anything doubtful is."""

    end: int
    calls: tuple[ToolCall, ...] = ()
    is_ambiguous: bool = False  # the rest of the answer may belong to one of its values, so that is text too


class CallReader(Protocol):
    opening: regex.Pattern[str]

    def read(self, opening: regex.Match[str], is_last: bool) -> Span | None:
        """None if more text is needed, which it never is with `is_last`."""


def json_readers(spec: OutputSpec, calls: CallFormat) -> list["JsonReader"]:
    """Models of any format may fall back on JSON. Under a grammar only its format counts: no other was checked."""
    if not spec.tools or (spec.is_constrained and not calls.is_json):
        return []
    if not spec.is_constrained:
        return [JsonReader(spec, _JSON_MARKERS), JsonReader(spec)]
    return [JsonReader(spec, (calls.marker,)) if calls.marker else JsonReader(spec)]


class JsonReader:
    """A call that is a JSON object, or a list of them. The JSON ends it, so its strings may spell any marker."""

    def __init__(self, spec: OutputSpec, markers: tuple[str, ...] = ()) -> None:
        """Without markers, it reads a bare call: one with no prose before or after it."""
        self._tools, self.is_bare = {tool.name: tool for tool in spec.tools}, not markers
        bare = rf"\G{SPACE}" + (r"\{" if spec.is_constrained else r"[\[{]")
        self.opening = compiled("|".join(rf"{SPACE}{regex.escape(each)}\s*[\[{{]" for each in markers) or bare)

    def read(self, opening: regex.Match[str], is_last: bool) -> Span | None:
        text = opening.string
        try:
            value, end = json.JSONDecoder().raw_decode(text, opening.end() - 1)
        except (ValueError, RecursionError) as error:
            return None if _is_unfinished(error) and not is_last else Span(opening.end())
        if self.is_bare:
            following = _JSON_SEPARATORS.sub("", text[end:], count=1)[:1]
            if not (following or is_last):
                return None
            if following not in ("", "[", "{", "<"):
                return Span(end)
        return Span(end, _checked(value, self._tools))


def template_reader(field: dict[str, Any], spec: OutputSpec) -> CallReader:
    """For the `tool_calls` field of a response template."""
    is_tagged = (
        marker_of(field, "open") and marker_of(field, "close") and "tag_pattern" in field.get("content_args", ())
    )
    return (TaggedReader if is_tagged else DelimitedReader)(_without_guessing(field), spec)


class DelimitedReader:
    """A call that its first closing marker ends. transformers parses what lies between the markers."""

    def __init__(self, field: dict[str, Any], spec: OutputSpec) -> None:
        self._field, self._spec, self._tools = field, spec, {tool.name: tool for tool in spec.tools}
        self._is_typed = field.get("content") in _TYPED_CONTENT
        closing = marker_of(field, "close") or "(?!)"
        self.opening = compiled(f"{SPACE}(?:{marker_of(field, 'open') or ''})")
        self._closing = compiled(f"(?:{closing}){SPACE}")
        self._look_ahead = _LONGEST_OPTIONAL_END if ")?" in closing else 0

    def read(self, opening: regex.Match[str], is_last: bool) -> Span | None:
        text = opening.string
        closing = self._closing.search(text, opening.end())
        end = closing.end() if closing else len(text)
        if end + self._look_ahead >= len(text) and not is_last:
            return None
        is_whole = self._is_typed or (closing and closing[0])  # untyped, it would parse without its last arguments
        return Span(end, self._parse(text[opening.start() : end]) if is_whole else ())

    def _parse(self, call: str) -> tuple[ToolCall, ...]:
        from transformers.utils.chat_parsing import parse_response  # which 4.48 lacks

        template = {"start_anchor_pattern": r"\A", "fields": {"tool_calls": self._field | {"repeats": True}}}
        try:
            [value] = parse_response(call, template, prefix="")["tool_calls"]
            calls = [each.get("function", each) for each in (value if isinstance(value, list) else [value])]
            return _checked(calls if self._is_typed else [*map(self._with_types, calls)], self._tools)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return ()

    def _with_types(self, call: dict[str, Any]) -> dict[str, Any]:
        tool = self._tools[call["name"]]
        is_enforced = self._spec.enforces(tool)
        typed = {
            name: Parameter(name, tool.parameters).parse(value, is_enforced) if isinstance(value, str) else value
            for name, value in call["arguments"].items()
        }
        return call | {"arguments": typed}


class TaggedReader(DelimitedReader):
    """A call whose arguments stand in tags. Such formats have no escapes, so a value may spell any tag.

    A closing tag ends a value only if another argument follows, or no other closing tag does. Likewise a call goes on
    to its last closing marker before the next call.
    """

    def __init__(self, field: dict[str, Any], spec: OutputSpec) -> None:
        super().__init__(field, spec)
        argument = field["content_args"]["tag_pattern"]
        head, value, tail = argument.partition(ANY_VALUE)
        self._tags = (compiled(head), compiled(tail)) if value and "(?P=" not in tail else None
        if self._tags:
            argument += rf"(?=\s*{_unnamed(head)}|(?!.*?{_unnamed(tail)}))"
        self._argument = compiled(argument)
        self._is_whole = lru_cache(_MOST_CLOSINGS)(partial(_has_only, self._argument))  # asked again as the text grows
        self._field = {key: value for key, value in field.items() if not key.startswith("close")}
        self._field["content_args"] = field["content_args"] | {"tag_pattern": argument}

    def read(self, opening: regex.Match[str], is_last: bool) -> Span | None:
        text, start = opening.string, opening.end()
        closing = self._last_closing(text, start, is_last)
        if closing is None:
            return Span(len(text)) if is_last else None
        if not self._spec.is_constrained and self._is_ambiguous(text[start : closing.start()]):
            return Span(closing.end(), is_ambiguous=True)
        return Span(closing.end(), self._parse(text[opening.start() : closing.start()]))

    def _last_closing(self, text: str, start: int, is_last: bool) -> regex.Match[str] | None:
        """None if the call has none, or more text could move it, or its values spell too many."""
        found, limit = None, len(text)
        for tried, closing in enumerate(self._closing.finditer(text, start)):
            if closing.start() >= limit:
                break
            if tried == _MOST_CLOSINGS:
                return None
            if self._is_whole(text[start : closing.start()]):
                found, following = closing, self.opening.search(text, closing.end())
                limit = following.start() if following else limit
        return found if is_last or limit < len(text) else None

    def _is_ambiguous(self, body: str) -> bool:
        """Whether a tag that was taken for text may be the format's, or the other way round."""
        arguments = list(self._argument.finditer(body))
        if len({each["key"] for each in arguments}) < len(arguments):
            return True
        if self._tags is None:
            return False
        head, tail = self._tags
        return any(len(head.findall(each["value"])) > len(tail.findall(each["value"])) for each in arguments)


def _checked(value: Any, tools: Mapping[str, Tool]) -> tuple[ToolCall, ...]:
    """The calls in `value`, which is one or a list of them. None at all if any is doubtful."""
    calls = [_tool_call(each, tools) for each in (value if isinstance(value, list) else [value])]
    return tuple(filter(None, calls)) if all(calls) else ()


def _tool_call(call: Any, tools: Mapping[str, Tool]) -> ToolCall | None:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"] in tools):
        return None
    arguments: Any = call.get("arguments", call.get("parameters")) or {}
    with suppress(TypeError, ValueError, RecursionError):  # some models write the object into a string
        arguments = json.loads(arguments)
    call_id = secrets.token_hex(5)[:9]  # Mistral's template takes no other length
    finite = json.loads(json.dumps(arguments), parse_constant=_NEAREST.get)
    return ToolCall(call_id, call["name"], json.dumps(finite)) if isinstance(arguments, dict) else None


def _is_unfinished(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos <= _LONGEST_LITERAL
    )


def _without_guessing(field: dict[str, Any]) -> dict[str, Any]:
    """Some templates take any value that looks like JSON for that. The tool's schema knows better."""
    match field.get("content_args"):
        case {"value_parser": {"name": "json", "args": {"allow_non_json": True, **dialect}}, **others} if not dialect:
            return field | {"content_args": others}
    return field


def _has_only(argument: regex.Pattern[str], body: str) -> bool:
    return bool(_BETWEEN_ARGUMENTS.fullmatch(argument.sub("", body)))


def _unnamed(pattern: str) -> str:
    return regex.sub(r"\(\?P<\w+>", "(?:", pattern)
