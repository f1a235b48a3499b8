"""Splits an answer into reasoning, text and tool calls while it streams."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import regex

from spanwise.engine.events import TokenDelta
from spanwise.engine.request import Request
from spanwise.frontend.output.detection import OutputFormat
from spanwise.frontend.output.formats import SPACE, THINK, ReasoningFormat
from spanwise.frontend.output.tool_calls import JsonCallParser, TemplateParser
from spanwise.frontend.prompt import Prompt


class ReasoningParser:
    """Markers further on in an answer are text: a model may well write about them."""

    def __init__(self, markers: ReasoningFormat, is_open: bool, call_marker: str) -> None:
        """`is_open` says that the prompt has opened the reasoning. The space around a marker is part of it.

        Models sometimes call a tool without closing their reasoning. So what follows `call_marker` is held back, and
        is text if the answer ends first.
        """
        self._opening = regex.compile(f"{SPACE}{regex.escape(markers.opening)}{SPACE}")
        self._closing = regex.compile(f"{SPACE}{regex.escape(markers.closing)}{SPACE}")
        self._call = regex.compile(SPACE + regex.escape(call_marker)) if call_marker else None
        self._is_open, self._at_start, self._held = is_open, True, ""

    def feed(self, text: str, is_last: bool) -> Iterator[TokenDelta]:
        text, self._held = self._held + text, ""
        if self._at_start:
            opening = self._opening.match(text, partial=not is_last)
            if opening and opening.end() == len(text) and not is_last:
                self._held = text
                return
            self._at_start, self._is_open = False, self._is_open or bool(opening)
            text = text[opening.end() :] if opening else text.lstrip()
        yield from self._within(text, is_last) if self._is_open else [TokenDelta(text)]

    def _within(self, text: str, is_last: bool) -> list[TokenDelta]:
        closing = self._closing.search(text, partial=not is_last)
        if closing and (is_last or closing.end() < len(text)):
            self._is_open = False
            return [TokenDelta(reasoning=text[: closing.start()]), TokenDelta(text[closing.end() :])]
        call = self._call and self._call.search(text, partial=not is_last)
        cut = min((match.start() for match in (closing, call) if match), default=len(text))
        self._held = text[cut:]
        return [TokenDelta(reasoning=text[:cut]), TokenDelta(self._held if is_last else "")]


class InlineReasoning:
    """Turns reasoning into text between <think> tags, which clients know, whatever the model's own markers."""

    def __init__(self, is_begun: bool) -> None:
        """`is_begun` says that the client has the opening tag already, in the message that is continued."""
        self._is_open = is_begun

    def __call__(self, delta: TokenDelta) -> list[TokenDelta]:
        was_open, self._is_open = self._is_open, bool(delta.reasoning)
        if delta.reasoning:
            return [TokenDelta(delta.reasoning if was_open else f"{THINK.opening}\n{delta.reasoning}")]
        return [TokenDelta(f"\n{THINK.closing}\n\n"), delta] if was_open else [delta]


class _Stage(Protocol):
    def feed(self, text: str, is_last: bool) -> Iterator[TokenDelta]: ...


class OutputParser:
    """Each stage takes out what it knows, and passes the text on. With nothing to look for, there are no stages."""

    def __init__(self, request: Request, prompt: Prompt, model: OutputFormat, special: Mapping[int, str]) -> None:
        """`special` are the tokenizer's special tokens."""
        spec, self._stages = request.output, list[_Stage]()
        tools = {tool.name: tool for tool in spec.tools}
        shipped = None if spec.is_constrained else model.shipped
        is_begun = request.ending == "continue" and prompt.reasoning == "open"
        self._inline = InlineReasoning(is_begun) if spec.separates_reasoning is False else None
        self._one_call = not spec.parallel_calls
        self.is_complete = False  # it has the one call that was asked for
        self.markers: Mapping[int, str] = {}  # the special tokens that it has to see
        if not (tools or (request.is_chat and (model.may_reason or spec.separates_reasoning))):
            return
        self.markers = {token: text for token, text in special.items() if shipped or text in model.spellings}
        if shipped:
            self._stages.append(TemplateParser(shipped, prompt.text, spec))
        else:
            if prompt.reasoning != "over" or request.ending != "continue":
                marker = model.calls.marker if tools and not spec.is_constrained else ""
                self._stages.append(ReasoningParser(model.reasoning, prompt.reasoning == "open", marker))
            if model.calls.answer or (tools and not model.calls.is_json):
                self._stages.append(TemplateParser(model.calls.response_template(spec.is_constrained), "", spec))
        if tools and (model.calls.is_json or not spec.is_constrained):
            self._stages.append(JsonCallParser(tools, model.calls if spec.is_constrained else None))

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
