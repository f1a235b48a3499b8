"""Renders a conversation with a chat template, and makes up for what the template lacks."""

import inspect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from spanwise.checkpoint.processor import tokenizer_of
from spanwise.compat.processor_call import ProcessorCall
from spanwise.engine.conversations import (
    with_fewer_system_messages,
    with_instruction,
    with_results_from_user,
    with_single_calls,
)
from spanwise.engine.output.detection import detect
from spanwise.engine.request import Message
from spanwise.engine.templates import Template
from spanwise.findings import refusal, summary

_SAMPLE_PARAMETERS = {"type": "object", "properties": {"KEY": {"type": "string", "description": "A key."}}}
_SAMPLE_TOOL = {"type": "function", "function": {"name": "NAME", "description": "A.", "parameters": _SAMPLE_PARAMETERS}}
_MARK = re.compile(r"\[message (\d{1,9})\]")


@dataclass(frozen=True)
class _CallConvention:
    """How a template wants a message with tool calls."""

    without_content: bool = False
    arguments_as_text: bool = False

    def applied(self, turn: dict[str, Any]) -> dict[str, Any]:
        calls = [*map(_with_text_arguments, turn["tool_calls"])] if self.arguments_as_text else turn["tool_calls"]
        return turn | {"tool_calls": calls} | ({"content": None} if self.without_content else {})


class ChatRenderer:
    def __init__(self, call: ProcessorCall, template: Template | None) -> None:
        self._processor, self._tokenizer, self._template = call.processor, tokenizer_of(call.processor), template
        self._in_parts, self._placeholder = template is None and call.in_parts, call.placeholder
        of_processor = self._processor.chat_template if call.in_parts else None
        self.source = str(template.jinja if template else of_processor or self._tokenizer.chat_template or "")
        self._convention, sample = self._sample_call()
        shipped = None if template else getattr(self._tokenizer, "response_template", None)
        self.output_format = detect(
            self.source, sample, [*map(str, self._tokenizer.added_tokens_decoder.values())], shipped
        )

    @property
    def takes_tools(self) -> bool:
        return "tools" in self.source or self._convention is not None

    @cached_property
    def reserved_names(self) -> set[str]:
        """The arguments that a request may not set, because they would replace the template or change how it is
        applied.
        """
        owners = (self._processor, self._tokenizer)
        own = {name for owner in owners for name in inspect.signature(owner.apply_chat_template).parameters}
        return own - {"documents"} | {"self", "messages", "conversations", "tokenize", "return_dict"}

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        if arguments.get("tools") and "tools" not in self.source:
            messages = with_instruction(messages, self._description_of(arguments["tools"]))
        if self.output_format.calls.is_single:
            messages = with_single_calls(messages)
        return self._render(messages, arguments)

    def _render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        """The user's turns carry the system messages and tools' results that the template has no place for."""
        simpler = with_fewer_system_messages(messages)
        try:
            text = self._apply([*map(self._turn, messages)], arguments)
        except Exception as error:  # a template is a program, and can raise anything
            if simpler is None:
                raise refusal("chat-template", f"the chat template failed. {summary(error)}") from error
            return self._render(simpler, arguments)
        ignored = self._ignored(messages, arguments)
        if simpler and any(messages[at].role == "system" for at in ignored):
            return self._render(simpler, arguments)
        return self._render(with_results_from_user(messages, ignored), arguments) if ignored else text

    def _ignored(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> set[int]:
        """The places of the system messages and tools' results that the template leaves out.

        Marks stand in for them, since a template may show one with changes, as when it takes /no_think out.
        """
        places = {at for at, each in enumerate(messages) if each.role in ("system", "tool") and each.text.strip()}
        marked = [
            replace(each, parts=(f"[message {at}]",)) if at in places else each for at, each in enumerate(messages)
        ]
        with suppress(Exception):  # it reads them, if it fails without them
            text = self._apply([*map(self._turn, marked)], arguments) if places else ""
            return places - {*map(int, _MARK.findall(text))}
        return set()

    def _apply(self, turns: list[dict[str, Any]], arguments: Mapping[str, Any]) -> str:
        return (self._processor if self._in_parts else self._tokenizer).apply_chat_template(
            turns, chat_template=self._template.jinja if self._template else None, tokenize=False, **arguments
        )

    def _turn(self, message: Message) -> dict[str, Any]:
        extras, field = dict(message.extras), self.output_format.reasoning.field
        calls = extras.get("tool_calls")
        # A template with its own name for reasoning may take the text beside a call for that, and refuse to get both.
        if (reasoning := extras.pop("reasoning_content", None)) and not (
            field == "thinking" and calls and message.text
        ):
            extras[field] = reasoning
        if calls and self._convention is None:
            message = replace(message, parts=(*filter(None, message.parts), *map(self._spelled, calls)))
        turn = {"role": message.role, "content": self._content(message), **extras}
        return self._convention.applied(turn) if calls and self._convention else turn

    def _content(self, message: Message) -> Any:
        """A message's content as the template takes it: a list of parts, or text with placeholders for pictures."""
        if not self._in_parts:
            shown = [part for part in message.parts if self._placeholder or isinstance(part, str)]
            return "\n".join(part if isinstance(part, str) else self._placeholder for part in shown)
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.parts
        ]

    def _sample_call(self) -> tuple[_CallConvention | None, str]:
        """The first convention with which the template renders a call, and how it does."""
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}
        question = {"role": "user", "content": self._content(Message.of("user", "QUESTION"))}
        answer = {"role": "assistant", "content": self._content(Message.of("assistant", "")), "tool_calls": [call]}
        for choices in itertools.product((False, True), repeat=2) if "tool_calls" in self.source else ():
            convention = _CallConvention(*choices)
            with suppress(Exception):
                text = self._apply([question, convention.applied(answer)], {"tools": [_SAMPLE_TOOL]})
                if "VALUE" in (sample := text.rpartition("QUESTION")[2]) and "{'KEY'" not in sample:
                    return convention, sample
        return None, ""

    def _spelled(self, call: dict[str, Any]) -> str:
        """A call as text, for a template that would leave it out."""
        function = _with_text_arguments(call)["function"]
        head, _, tail = self.output_format.calls.call.partition("ARGUMENTS")
        return head.replace("NAME", function["name"]) + function["arguments"] + tail

    def _description_of(self, tools: list[dict[str, Any]]) -> str:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        example = self.output_format.calls.example
        return f"You can call these functions:\n{listed}\n\nTo call the function NAME, write:\n{example}"


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
