"""Finds the tool calls in an answer while it streams."""

import json
import secrets
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import regex

from spanwise.engine.events import TokenDelta, ToolCall
from spanwise.engine.request import OutputSpec, Tool
from spanwise.findings import summary
from spanwise.frontend.output.formats import ANY_VALUE, REASONING_FIELDS, SPACE, CallFormat
from spanwise.frontend.schemas import Parameter

_NEAREST = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}  # for 1e999, since JSON has no infinity


def calls_in(value: Any, tools: Mapping[str, Tool]) -> list[TokenDelta]:
    """A delta for each call in `value`, which is one or a list of them. None at all if any is doubtful."""
    calls = [_tool_call(each, tools) for each in (value if isinstance(value, list) else [value])]
    return [TokenDelta(call=call) for call in calls] if all(calls) else []


def _tool_call(call: Any, tools: Mapping[str, Tool]) -> ToolCall | None:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"] in tools):
        return None
    arguments: Any = call.get("arguments", call.get("parameters")) or {}
    with suppress(TypeError, ValueError, RecursionError):  # some models write the object into a string
        arguments = json.loads(arguments)
    call_id = secrets.token_hex(5)[:9]  # Mistral's template takes no other length
    finite = json.loads(json.dumps(arguments), parse_constant=_NEAREST.get)
    return ToolCall(call_id, call["name"], json.dumps(finite)) if isinstance(arguments, dict) else None


_MARKERS = ("<tool_call>", "[TOOL_CALLS]")
_TRAILER = regex.compile(r"(?:\s|;|</tool_call>)*")
_LONGEST_LITERAL = len("-Infinity")


class JsonCallParser:
    """Anything doubtful is left as text."""

    def __init__(self, tools: Mapping[str, Tool], enforced: CallFormat | None) -> None:
        """With a format that is `enforced`, no other is taken: the grammar hasn't checked those."""
        self._tools, self._held, self._after_call = tools, "", False
        markers = [*filter(None, [enforced.marker])] if enforced else _MARKERS
        marked = [rf"{SPACE}{regex.escape(marker)}\s*[\[{{]" for marker in markers]
        bare = [] if enforced and markers else [rf"(?P<bare>\A{SPACE}" + (r"\{)" if enforced else r"[\[{])")]
        self._after_text, self._at_start = (regex.compile("|".join(each) or "(?!)") for each in (marked, marked + bare))
        self._opening = self._at_start

    def feed(self, text: str, is_last: bool) -> Iterator[TokenDelta]:
        self._held += text
        while self._held and (deltas := self._next(is_last)):
            yield from deltas

    def _next(self, is_last: bool) -> list[TokenDelta]:
        """What the held text begins with, or nothing if that isn't known yet."""
        if self._after_call:
            if _TRAILER.fullmatch(self._held, partial=True) and not is_last:
                return []
            self._held, self._after_call = _TRAILER.sub("", self._held, count=1), False
        opening = self._opening.search(self._held, partial=not is_last)
        if opening is None or opening.start():
            return self._text(opening.start() if opening else len(self._held))
        if opening.partial:
            return []
        try:
            value, end = json.JSONDecoder().raw_decode(self._held, opening.end() - 1)
        except (ValueError, RecursionError) as error:
            return [] if _is_unfinished(error) and not is_last else self._text(opening.end())
        if opening.lastgroup == "bare":  # which is a call only if no prose follows
            rest = _TRAILER.sub("", self._held[end:], count=1)
            if not rest and not is_last:
                return []
            if rest and rest[0] not in "[{<":
                return self._text(end)
        if not (calls := calls_in(value, self._tools)):
            return self._text(end)
        self._held, self._after_call, self._opening = self._held[end:], True, self._at_start
        return calls

    def _text(self, length: int) -> list[TokenDelta]:
        text, self._held, self._opening = self._held[:length], self._held[length:], self._after_text
        return [TokenDelta(text)]


def _is_unfinished(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos <= _LONGEST_LITERAL
    )


_BETWEEN_ARGUMENTS = regex.compile(r"(?:[\s,;]|</[^<>]*>)*")
_MOST_CLOSINGS = 64  # in one call. Each has the call read again, between two steps of every answer


@dataclass(frozen=True)
class Extent:
    body: str  # between the call's opening and its closing
    end: int  # past the closing


class TaggedCalls:
    def __init__(self, opening: str, closing: str, argument: str) -> None:
        """Each is a pattern. That of an argument has the groups `key` and `value`."""
        head, value, tail = argument.partition(ANY_VALUE)
        self.opening, self._closing = _compiled(opening), _compiled(f"(?:{closing}){SPACE}")
        self._tags = (_compiled(head), _compiled(tail)) if value and "(?P=" not in tail else None
        if self._tags:
            argument += rf"(?=\s*{_unnamed(head)}|(?!.*?{_unnamed(tail)}))"
        self.argument = _compiled(argument)
        self._is_whole = lru_cache(_MOST_CLOSINGS)(partial(_has_only, self.argument))  # asked again at each opening

    def extent(self, text: str, start: int, is_last: bool) -> Extent | None:
        """Of the call whose arguments begin at `start`.

        None if it has no ending, or more text could move that, or its values spell too many.
        """
        found, limit = None, len(text)
        for tried, closing in enumerate(self._closing.finditer(text, start)):
            if closing.start() >= limit:
                break
            if tried == _MOST_CLOSINGS:
                return None
            if self._is_whole(body := text[start : closing.start()]):
                found = Extent(body, closing.end())
                following = self.opening.search(text, found.end)
                limit = following.start() if following else limit
        return found if is_last or limit < len(text) else None

    def is_ambiguous(self, body: str) -> bool:
        """Whether a tag that was taken for text may be the format's, or the other way round."""
        arguments = list(self.argument.finditer(body))
        if len({each["key"] for each in arguments}) < len(arguments):
            return True
        if self._tags is None:
            return False
        head, tail = self._tags
        return any(len(head.findall(each["value"])) > len(tail.findall(each["value"])) for each in arguments)


def _has_only(argument: regex.Pattern[str], body: str) -> bool:
    return bool(_BETWEEN_ARGUMENTS.fullmatch(argument.sub("", body)))


def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)


def _unnamed(pattern: str) -> str:
    return regex.sub(r"\(\?P<\w+>", "(?:", pattern)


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
