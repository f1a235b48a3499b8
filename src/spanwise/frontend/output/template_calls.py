"""Parses an answer by a response template, with transformers' streaming parser.

That parser raises at a malformed call, and forgets its text. So it only cuts the answer into regions here, and each
call is parsed by itself.
"""

from collections.abc import Generator, Iterator
from typing import Any

import regex

from spanwise.engine.events import TokenDelta
from spanwise.engine.request import OutputSpec
from spanwise.findings import summary
from spanwise.frontend.output.calls import calls_in
from spanwise.frontend.output.formats import REASONING_FIELDS, SPACE
from spanwise.frontend.output.parameters import Parameter
from spanwise.frontend.output.tagged_calls import TaggedCalls

try:
    from transformers.utils.chat_parsing import ResponseParser, parse_response
except ImportError:
    ResponseParser = None

_TYPED_CONTENT = ("json", "python-call-list")  # the other parsers give each argument as it was written
# The parser takes a match before its optional end has arrived, unless more text would change what it has captured.
_LOOK_AHEAD = "(?=(?P<_ahead>.{0,32}))"
_LONGEST_OPENING = 256


def problem_with(template: dict[str, Any]) -> str | None:
    """Why the installed transformers can't parse by this template, if it can't."""
    if ResponseParser is None:
        return "parsing takes a newer transformers"
    try:
        ResponseParser(template, "")
        TemplateParser(template, "", OutputSpec())
    except (ValueError, TypeError) as error:
        return f"transformers refuses the template ({summary(error)})"
    return None


class TemplateParser:
    def __init__(self, template: dict[str, Any], prompt: str, spec: OutputSpec) -> None:
        self._template, self._spec, self._tools = template, spec, {tool.name: tool for tool in spec.tools}
        self._field: dict[str, Any] = _without_guessing(template["fields"].get("tool_calls", {})) | {"repeats": True}
        self._tagged = _tagged_calls(self._field)
        if self._tagged:  # which finds the call's end, so the field has no closing of its own
            self._field = {key: value for key, value in self._field.items() if not key.startswith("close")}
            self._field["content_args"] = self._field["content_args"] | {"tag_pattern": self._tagged.argument.pattern}
        self._is_only_text = False  # after an ambiguous call, whose value the rest may belong to
        self._restart(prompt)

    def feed(self, text: str, is_last: bool) -> Iterator[TokenDelta]:
        while text or is_last:
            if self._is_only_text:
                yield TokenDelta(text)
                return
            self._unread += text
            if self._opening is None:
                yield from self._cut(text, is_last)
            if self._opening is None or (rest := (yield from self._end_call(len(text), is_last))) is None:
                return
            text = rest

    def _restart(self, prompt: str = "") -> None:
        regions = {name: _region(name, field) for name, field in self._template["fields"].items()}
        self._parser = ResponseParser(self._template | {"fields": regions, "defaults": {}}, prompt)
        self._unread = ""  # what has been fed, and hasn't gone out
        self._opening: str | None = None  # of a tagged call with which that begins, and whose end isn't known yet

    def _cut(self, text: str, is_last: bool) -> Iterator[TokenDelta]:
        for event in self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []):
            match event:
                case {"field": "tool_calls", "value": [opening, body, closing]}:
                    self._skip(whole if (whole := opening + body + closing) in self._unread else closing)
                    if self._tagged and closing:
                        self._opening, self._unread = opening, whole + self._unread
                        return
                    yield from self._calls(whole, bool(closing)) or [TokenDelta(whole)]
                case {"field": name, "text": chunk} if name not in ("tool_calls", "markup"):
                    self._skip(chunk)
                    yield TokenDelta(reasoning=chunk) if name in REASONING_FIELDS else TokenDelta(chunk)

    def _skip(self, piece: str) -> None:
        if piece and piece in self._unread:
            self._unread = self._unread.partition(piece)[2]

    def _end_call(self, added: int, is_last: bool) -> Generator[TokenDelta, None, str | None]:
        """Send the tagged call out, and return the text after it. None if its end isn't known yet."""
        tagged, held, opening = self._tagged, self._unread, self._opening
        assert tagged and opening is not None
        if not (is_last or tagged.opening.search(held, max(len(held) - added - _LONGEST_OPENING, len(opening)))):
            return None
        if (extent := tagged.extent(held, len(opening), is_last)) is None and not is_last:
            return None
        self._restart()
        if extent is None or (tagged.is_ambiguous(extent.body) and not self._spec.is_constrained):
            self._is_only_text = True
            return held
        yield from self._calls(opening + extent.body) or [TokenDelta(held[: extent.end])]
        return held[extent.end :]

    def _calls(self, text: str, is_closed: bool = True) -> list[TokenDelta]:
        is_typed = self._field.get("content") in _TYPED_CONTENT
        if not (is_typed or is_closed):
            return []  # it would seem whole without its last arguments
        template = self._template | {"fields": {"tool_calls": self._field}, "defaults": {}}
        try:
            [value] = parse_response(text, template, prefix="")["tool_calls"]
            calls = [each.get("function", each) for each in (value if isinstance(value, list) else [value])]
            return calls_in(calls if is_typed else [*map(self._with_types, calls)], self._tools)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []

    def _with_types(self, call: dict[str, Any]) -> dict[str, Any]:
        tool = self._tools[call["name"]]
        is_enforced = self._spec.enforces(tool)
        typed = {
            name: Parameter(name, tool.parameters).parse(value, is_enforced) if isinstance(value, str) else value
            for name, value in call["arguments"].items()
        }
        return call | {"arguments": typed}


def _without_guessing(field: dict[str, Any]) -> dict[str, Any]:
    """Some templates take any value that looks like JSON for that. The tool's schema knows better."""
    match field.get("content_args"):
        case {"value_parser": {"name": "json", "args": {"allow_non_json": True, **dialect}}, **others} if not dialect:
            return field | {"content_args": others}
    return field


def _tagged_calls(field: dict[str, Any]) -> TaggedCalls | None:
    opening, closing = marker_of(field, "open"), marker_of(field, "close")
    argument = field.get("content_args", {}).get("tag_pattern")
    return TaggedCalls(opening, closing, argument) if opening and closing and argument else None


def _region(name: str, field: dict[str, Any]) -> dict[str, Any]:
    """A field that is left unparsed. Its markers take the space around them, and those of a call are kept."""
    opening, closing = marker_of(field, "open"), marker_of(field, "close")
    region: dict[str, Any] = {"content_args": {"strip": False}, "transform": "{content}"}
    if name == "tool_calls":
        region["transform"] = ["{_opening}", "{content}", "{_closing}"]
        opening = rf"(?P<_opening>{SPACE}(?:{opening or ''}))(?P<_closing>)"
        closing = closing and rf"(?P<_closing>(?:{closing}){SPACE}){_LOOK_AHEAD if ')?' in closing else ''}"
    else:
        opening, closing = opening and f"{SPACE}(?:{opening}){SPACE}", closing and f"{SPACE}(?:{closing}){SPACE}"
    patterns = {"open_pattern": opening, "close_pattern": closing}
    return region | {key: pattern for key, pattern in patterns.items() if pattern is not None}


def marker_of(field: dict[str, Any], side: str) -> str | None:
    """The pattern that opens or closes a field, if it has one."""
    if side not in field:
        return field.get(f"{side}_pattern")
    literals = [field[side]] if isinstance(field[side], str) else field[side]
    return "|".join(map(regex.escape, sorted(literals, key=len, reverse=True)))
