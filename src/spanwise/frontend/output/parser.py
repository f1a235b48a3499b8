"""Puts together the parsers that one answer goes through."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from spanwise.engine.events import TokenDelta
from spanwise.engine.request import Request
from spanwise.frontend.output.detection import OutputFormat
from spanwise.frontend.output.json_calls import JsonCallParser
from spanwise.frontend.output.reasoning import InlineReasoning, ReasoningParser
from spanwise.frontend.output.template_calls import TemplateParser
from spanwise.frontend.prompt import Prompt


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
