"""Splits an answer into reasoning, text and tool calls while it streams, in linear time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from spanwise.engine.events import TokenDelta
from spanwise.engine.request import OutputSpec, Request
from spanwise.frontend.output.formats import (
    REASONING_FIELDS,
    SPACE,
    THINK,
    OutputFormat,
    ReasoningFormat,
    compiled,
    marker_of,
)
from spanwise.frontend.output.tool_calls import (
    JSON_SEPARATOR,
    CallReader,
    JsonReader,
    Span,
    json_readers,
    template_reader,
)
from spanwise.frontend.prompt import Prompt

_SHORT = 1024  # characters. So much held text is parsed again with every token
_GROWTH = 32  # a longer one only when it has grown by this fraction, which bounds how often a character is read
_LOOK_BEHIND = 64  # characters that are kept for patterns that look back
_AFTER_CALL = compiled(rf"\G{JSON_SEPARATOR}")
_ONLY_TEXT: dict[str, Any] = {"fields": {"content": {}}}  # a response template


class OutputParser:
    """Each stage takes out what it knows, and passes the text on. With nothing to look for, there are no stages."""

    def __init__(self, request: Request, prompt: Prompt, model: OutputFormat, special: Mapping[int, str]) -> None:
        """`special` are the tokenizer's special tokens."""
        spec, self._stages = request.output, list[_Stage]()
        shipped = None if spec.is_constrained else model.shipped
        is_begun = request.ending == "continue" and prompt.reasoning == "open"
        self._inline = _InlineReasoning(is_begun) if spec.separates_reasoning is False else None
        self._one_call = not spec.parallel_calls
        self.is_complete = False  # it has the one call that was asked for
        self.markers: Mapping[int, str] = {}  # the special tokens that it has to see
        if not (spec.tools or (request.is_chat and (model.may_reason or spec.separates_reasoning))):
            return
        self.markers = {token: text for token, text in special.items() if shipped or text in model.spellings}
        in_json = json_readers(spec, model.calls)
        if shipped:
            self._stages.append(_FieldParser(shipped, spec, in_json, prompt.text))
            return
        if prompt.reasoning != "over" or request.ending != "continue":
            marker = model.calls.marker if spec.tools and not spec.is_constrained else ""
            self._stages.append(_ReasoningParser(model.reasoning, prompt.reasoning == "open", marker))
        if spec.tools or model.calls.answer:
            template = _ONLY_TEXT if model.calls.is_json else model.calls.response_template(spec.is_constrained)
            self._stages.append(_FieldParser(template, spec, in_json))

    def feed(self, text: str, is_last: bool = False) -> list[TokenDelta]:
        deltas = [TokenDelta(text)]
        for stage in self._stages:
            deltas = [each for delta in deltas for each in (stage.feed(delta.text, False) if delta.text else [delta])]
            deltas += stage.feed("", True) if is_last else ()
        parts = []
        for delta in deltas:
            if (delta.text or delta.reasoning or delta.call) and not self.is_complete:
                parts += self._inline(delta) if self._inline else [delta]
                self.is_complete = self._one_call and bool(delta.call)
        return parts


class _Stage(ABC):
    """Holds back the text that it can't classify yet, such as an unfinished call, and parses that again as it grows."""

    def __init__(self) -> None:
        self._text, self._at = "", 0  # from `_at` on, it is held back
        self._unread: list[str] = []
        self._wanted = 0  # characters, before it is worth parsing again

    def feed(self, text: str, is_last: bool) -> Iterator[TokenDelta]:
        self._unread.append(text)
        self._wanted -= len(text)
        if self._wanted > 0 and not is_last:
            return
        dropped = max(self._at - _LOOK_BEHIND, 0)
        self._text, self._at = "".join([self._text[dropped:], *self._unread]), self._at - dropped
        self._unread.clear()
        while self._at < len(self._text) and (deltas := self._next(is_last)) is not None:
            yield from deltas
        held = len(self._text) - self._at
        self._wanted = held // _GROWTH if held > _SHORT else 0

    @abstractmethod
    def _next(self, is_last: bool) -> list[TokenDelta] | None:
        """Take what the held text begins with. None if that isn't known yet."""

    def _take(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        return taken

    def _match(self, marker: regex.Pattern[str], is_last: bool) -> regex.Match[str] | None:
        """The start of a marker at the text's end is a match too, unless no more will come."""
        return marker.match(self._text, self._at, partial=not is_last)

    def _search(self, marker: regex.Pattern[str], is_last: bool) -> regex.Match[str] | None:
        return marker.search(self._text, self._at, partial=not is_last)

    def _may_grow(self, match: regex.Match[str], is_last: bool) -> bool:
        return match.end() == len(self._text) and not is_last


class _ReasoningParser(_Stage):
    """Separates the reasoning with which an answer begins. Later markers are text: a model may write about them."""

    def __init__(self, markers: ReasoningFormat, is_open: bool, call_marker: str) -> None:
        """`is_open` says that the prompt has opened the reasoning. The space around a marker is part of it.

        Models sometimes call a tool without closing their reasoning. So what follows `call_marker` is held back, and
        is text if the answer ends first.
        """
        super().__init__()
        self._opening = _padded(regex.escape(markers.opening))
        self._closing = _padded(regex.escape(markers.closing))
        self._call = compiled(SPACE + regex.escape(call_marker) if call_marker else "(?!)")
        self._is_open, self._at_start = is_open, True

    def _next(self, is_last: bool) -> list[TokenDelta] | None:
        text = self._text
        if self._at_start:
            opening = self._match(self._opening, is_last)
            if opening and self._may_grow(opening, is_last):
                return None
            self._at_start, self._is_open = False, self._is_open or bool(opening)
            self._at = opening.end() if opening else len(text) - len(text.lstrip())
        if not self._is_open:
            return [TokenDelta(self._take(len(text)))]
        closing = self._search(self._closing, is_last)
        if closing and not self._may_grow(closing, is_last):
            reasoning = self._take(closing.start())
            self._is_open, self._at = False, closing.end()
            return [TokenDelta(reasoning=reasoning)]
        held = min((each.start() for each in (closing, self._search(self._call, is_last)) if each), default=len(text))
        self._is_open = not is_last
        return [TokenDelta(reasoning=self._take(held))] if held > self._at or is_last else None


@dataclass(frozen=True)
class _Field:
    """A part of an answer that streams as it comes: its content, its reasoning, or markup, which is dropped."""

    name: str
    closing: regex.Pattern[str] | None = None


_Marker = tuple[regex.Pattern[str], _Field | CallReader | None]  # a pattern, and what it opens. None: the field goes on


class _FieldParser(_Stage):
    """Cuts an answer into the fields of a response template, and hands each tool call to the reader of its format.

    transformers' own streaming parser copies its buffer for every token, and forgets the text of a malformed call.
    """

    def __init__(self, template: dict[str, Any], spec: OutputSpec, in_json: list[JsonReader], prompt: str = "") -> None:
        """`in_json` read the calls that stand in the content. `prompt` may have begun a field."""
        super().__init__()
        self._outside = _Field("markup")  # the field that needs no opening
        self._openings: list[_Marker] = []
        for name, field in template["fields"].items():
            opening, closing = marker_of(field, "open"), marker_of(field, "close")
            if name == "tool_calls":
                reader = template_reader(field, spec)
                self._openings.append((reader.opening, reader))
            elif opening is None:
                self._outside = _Field(name, _padded(rf"(?:{closing})(?!\G)") if closing else None)  # never empty
            elif closing == "":  # a marker that stands alone
                self._openings.append((_padded(opening), None))
            else:
                self._openings.append((_padded(opening), _Field(name, _padded(closing) if closing else None)))
        self._field, self._in_json, self._previous = self._outside, list[JsonReader](), "nothing"
        if prompt:
            anchors = compiled(marker_of(template, "start_anchor") or "").finditer(prompt)
            list(self.feed(prompt[max((each.end() for each in anchors), default=0) :], False))
        self._in_json, self._previous, self._wanted = in_json, "nothing", 0

    def _next(self, is_last: bool) -> list[TokenDelta] | None:
        markers = [*self._markers()]
        found = [(match, then) for marker, then in markers if (match := self._match(marker, is_last))]
        if not found:
            later = (match.start() for marker, _ in markers if (match := self._search(marker, is_last)))
            return self._of_field(min(later, default=len(self._text)))
        if any(self._may_grow(match, is_last) for match, _ in found):
            return None
        match, then = max(found, key=lambda each: (not isinstance(each[1], JsonReader), each[0].end()))
        if then is None or isinstance(then, _Field):
            self._field, self._at = then or self._field, match.end()
            return []
        return self._calls([(match, then) for match, then in found if then and not isinstance(then, _Field)], is_last)

    def _calls(self, openings: list[tuple[regex.Match[str], CallReader]], is_last: bool) -> list[TokenDelta] | None:
        """From the first reader that finds any. Otherwise the text as far as the first has read."""
        doubtful: list[Span] = []
        for opening, reader in openings:
            if (span := reader.read(opening, is_last)) is None:
                return None
            if span.calls:
                self._at, self._previous = span.end, "call" if isinstance(reader, JsonReader) else self._previous
                return [TokenDelta(call=call) for call in span.calls]
            doubtful.append(span)
        if doubtful[0].is_ambiguous:
            self._field, self._in_json = _Field("content"), []
        return self._plain(max(doubtful[0].end, self._at + 1))

    def _markers(self) -> Iterator[_Marker]:
        """Those that count at this point of the answer."""
        field = self._field
        if field is self._outside:
            yield from self._openings
        if field.closing:
            yield field.closing, self._outside
        if field.name not in ("markup", *REASONING_FIELDS):
            if self._previous == "call":
                yield _AFTER_CALL, None
            yield from (
                (each.opening, each) for each in self._in_json if not (each.is_bare and self._previous == "text")
            )

    def _of_field(self, end: int) -> list[TokenDelta]:
        if self._field.name in REASONING_FIELDS:
            return [TokenDelta(reasoning=self._take(end))]
        if self._field.name == "markup":
            self._at = end
            return []
        return self._plain(end)

    def _plain(self, end: int) -> list[TokenDelta]:
        self._previous = "text"
        return [TokenDelta(self._take(end))]


class _InlineReasoning:
    """Turns reasoning into text between <think> tags, which clients know, whatever the model's own markers."""

    def __init__(self, is_begun: bool) -> None:
        """`is_begun` says that the client has the opening tag already, in the message that is continued."""
        self._is_open = is_begun

    def __call__(self, delta: TokenDelta) -> list[TokenDelta]:
        was_open, self._is_open = self._is_open, bool(delta.reasoning)
        if delta.reasoning:
            return [TokenDelta(delta.reasoning if was_open else f"{THINK.opening}\n{delta.reasoning}")]
        return [TokenDelta(f"\n{THINK.closing}\n\n"), delta] if was_open else [delta]


def _padded(marker: str) -> regex.Pattern[str]:
    """A marker takes the space around it."""
    return compiled(f"{SPACE}(?:{marker}){SPACE}")
