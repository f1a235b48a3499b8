"""Finds out from a model's chat template and tokenizer how it spells its answers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from spanwise.findings import Finding
from spanwise.frontend.output.formats import (
    BARE_JSON,
    CALL_FORMATS,
    HERMES,
    REASONING_FIELDS,
    REASONING_FORMATS,
    THINK,
    CallFormat,
    ReasoningFormat,
)
from spanwise.frontend.output.tool_calls import marker_of, problem_with

_UPGRADE = "pip install --upgrade transformers"


@dataclass(frozen=True)
class OutputFormat:
    calls: CallFormat = BARE_JSON
    reasoning: ReasoningFormat = THINK
    may_reason: bool = False  # its template or its tokenizer knows of reasoning
    shipped: dict[str, Any] | None = None  # the checkpoint's own response template
    warning: Finding | None = None

    @cached_property
    def spellings(self) -> str:
        """A text in which each of its markers occurs."""
        return f"{self.calls}{self.reasoning}".replace("\\", "")


def detect(source: str, sample: str, added_tokens: list[str], shipped: dict[str, Any] | None) -> OutputFormat:
    """`source` is the chat template, and `sample` is how it renders a call of NAME with KEY and VALUE, if it does."""
    warning = None
    if shipped and (problem := problem_with(shipped)):
        message = f"the tokenizer's response_template is passed over, because {problem}."
        shipped, warning = None, Finding("chat-template", message, _UPGRADE, "warning")
    known = source + "".join(added_tokens)
    reasoning = next((each for each in REASONING_FORMATS if _occurs(each, known)), None) or _shipped_reasoning(shipped)
    matching = [name for name, each in CALL_FORMATS.items() if _spells(each, sample)]
    name = max(matching, key=lambda name: CALL_FORMATS[name].example in sample, default=None)
    calls = CALL_FORMATS[name] if name else HERMES if "<tool_call>" in source else BARE_JSON
    if not calls.is_json and (problem := problem_with(calls.response_template())):
        calls, warning = BARE_JSON, _only_json(problem, _UPGRADE)
    elif sample and not (name or shipped or warning):
        warning = _only_json("their format is unknown", "use a checkpoint whose tokenizer has a response_template")
    elif name and shipped and _says_the_same(shipped, sample, reasoning):
        shipped = None  # the table knows more of how models stray from that format
    return OutputFormat(calls, reasoning or THINK, bool(reasoning), shipped, warning)


def _occurs(reasoning: ReasoningFormat, text: str) -> bool:
    return reasoning.opening in text or reasoning.closing in text


def _spells(calls: CallFormat, sample: str) -> bool:
    opens = any(match["name"] == "NAME" for match in regex.finditer(calls.opening_pattern, sample))
    has_argument = not calls.argument or regex.search(calls.argument_pattern(), sample)
    return opens and bool(has_argument) and "".join(calls.before.split()) in "".join(sample.split())


def _says_the_same(shipped: dict[str, Any], sample: str, reasoning: ReasoningFormat | None) -> bool:
    """Whether a response template has only the calls that the chat template renders, and this reasoning."""
    fields = {name: field for name, field in shipped["fields"].items() if name != "content"}
    opening = marker_of(fields.pop("tool_calls", {}), "open")
    return bool(opening and regex.search(opening, sample, flags=regex.DOTALL)) and all(
        name in REASONING_FIELDS and reasoning and _occurs(reasoning, str(field).replace("\\", ""))
        for name, field in fields.items()
    )


def _shipped_reasoning(shipped: dict[str, Any] | None) -> ReasoningFormat | None:
    for name in REASONING_FIELDS:
        match (shipped or {}).get("fields", {}).get(name):
            case {"open": str(opening), "close": str(closing)}:
                return ReasoningFormat(opening.strip(), closing.strip(), name)
    return None


def _only_json(reason: str, fix: str) -> Finding:
    message = f"this model's own tool calls will come back as text, because {reason}. Required calls do work."
    return Finding("chat-template", message, fix, "warning")
