"""Renders a conversation with a chat template, and makes up for what the template lacks."""

import inspect
import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from transformers import ProcessorMixin
from transformers.utils import chat_template_utils

from spanwise.checkpoint.processor import tokenizer_of
from spanwise.compat.processor_call import ProcessorCall
from spanwise.engine.config import Template
from spanwise.engine.request import Message
from spanwise.findings import refusal, summary
from spanwise.frontend.output.formats import detect
from spanwise.frontend.repairs.probes import (
    EFFORTS,
    Probes,
    Repair,
    known_efforts,
    last_resort,
    nearest_effort,
    repaired,
)
from spanwise.frontend.repairs.rewrites import (
    AS_STRING,
    kind_of,
    with_fewer_system_messages,
    with_instruction,
    with_text_arguments,
)
from spanwise.frontend.repairs.schemas import SchemaRepairs, function_with

_SAMPLE_TOOL = function_with({"type": "string", "description": "A key."})
_QUESTION = (Message.of("user", "QUESTION"),)
_PROBING = {"add_generation_prompt": True, "enable_thinking": True, "thinking": True}
_MARK = re.compile(r"\[message (\d{1,9})\]")
_NAME_MARK = f"{secrets.randbits(60):019}"  # digits, which no template's filter changes
_NUMBERED_MARK = re.compile(rf"{_NAME_MARK}(\d+)_")


@dataclass(frozen=True)
class Rendered:
    text: str
    messages: Sequence[Message]  # as the template got them, so their pictures are in the text's order


@dataclass(frozen=True)
class _CallConvention:
    """How a template wants a message with tool calls."""

    without_content: bool = False
    arguments_as_text: bool = False
    misplaces_text: bool = False  # what the turn says doesn't come before its calls

    def applied(self, turn: dict[str, Any]) -> dict[str, Any]:
        calls = [*map(with_text_arguments, turn["tool_calls"])] if self.arguments_as_text else turn["tool_calls"]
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
        marker, misplaces_text = self.output_format.calls.marker, self._convention and self._convention.misplaces_text
        self._preamble_marker = marker if misplaces_text and marker in sample else ""
        self._repairs = cache(self._probe)
        self._repaired_tools = SchemaRepairs(lambda tools: self._attempt(_QUESTION, tools=tools))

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

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> Rendered:
        """Render the first form of the conversation that the template takes whole."""
        arguments = dict(arguments)
        if (effort := arguments.get("reasoning_effort")) in EFFORTS:
            arguments["reasoning_effort"] = nearest_effort(effort, self._efforts)
        if (tools := arguments.get("tools")) and self._shows_tools:
            arguments["tools"] = self._repaired_tools(tools)
        elif tools:
            messages = with_instruction(messages, self._description_of(tools))
        errors = []
        for form in self._forms(messages, bool(tools)):
            try:
                text = self._prompt(form, arguments)
            except Exception as error:  # a template is a program, and can raise anything
                errors.append(error)
                continue
            if not self._ignored(form, arguments):
                return Rendered(text, form)
        raise refusal("chat-template", f"the chat template failed. {summary(errors[0])}") from errors[0]

    def _forms(self, messages: Sequence[Message], has_tools: bool) -> Iterator[Sequence[Message]]:
        """With the repairs that the template is known to need, then ever plainer, for what no probe foresaw."""
        for repairs in (self._repairs(has_tools), last_resort(self.output_format.calls)):
            form: Sequence[Message] | None = repaired(messages, repairs)
            while form:
                yield form
                form = with_fewer_system_messages(form)

    def _probe(self, has_tools: bool) -> list[Repair]:
        render = partial(self._attempt, tools=[_SAMPLE_TOOL]) if has_tools else self._attempt
        return Probes(render, self.source, self.output_format, self._convention is not None).repairs

    @cached_property
    def _shows_tools(self) -> bool:
        return "tools" in self.source and self._attempt(_QUESTION, tools=[_SAMPLE_TOOL]) != self._attempt(_QUESTION)

    @cached_property
    def _efforts(self) -> Sequence[str]:
        stated = self.output_format.reasoning.efforts
        return stated or known_efforts(lambda effort: self._attempt(_QUESTION, reasoning_effort=effort), self.source)

    def _attempt(self, messages: Sequence[Message], **arguments: Any) -> str:
        """The prompt, or "" if the template fails."""
        with suppress(Exception):
            return self._prompt(messages, _PROBING | arguments)
        return ""

    def _ignored(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> set[int]:
        """The places of the system messages and tools' results that the template leaves out.

        Marks stand in for them, since a template may show one with changes, as when it takes /no_think out.
        """
        places = {at for at, each in enumerate(messages) if each.role in ("system", "tool") and each.text.strip()}
        marked = [
            replace(each, parts=(f"[message {at}]",)) if at in places else each for at, each in enumerate(messages)
        ]
        with suppress(Exception):  # it reads them, if it fails without them
            text = self._prompt(marked, arguments) if places else ""
            return places - {*map(int, _MARK.findall(text))}
        return set()

    def _prompt(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        def render(form: Sequence[Message]) -> str:
            return self._apply([*map(self._turn, form)], arguments)

        return _with_preambles(render, messages, self._preamble_marker) if self._preamble_marker else render(messages)

    def _apply(self, turns: list[dict[str, Any]], arguments: Mapping[str, Any]) -> str:
        arguments = {name: value for name, value in arguments.items() if not self._is_stray(name)}
        return (self._processor if self._in_parts else self._tokenizer).apply_chat_template(
            turns, chat_template=self._template.jinja if self._template else None, tokenize=False, **arguments
        )

    def _is_stray(self, argument: str) -> bool:
        """A processor takes an argument that its template doesn't read for a misplaced one of its own, and warns."""
        variables = getattr(chat_template_utils, "_get_template_variables", None)  # only where it does so
        if not (variables and self._in_parts and isinstance(self._processor.chat_template, str)):
            return False
        is_stock = getattr(self._processor.apply_chat_template, "__func__", None) is ProcessorMixin.apply_chat_template
        return is_stock and argument not in self.reserved_names and argument not in variables(self.source)

    def _turn(self, message: Message) -> dict[str, Any]:
        extras = dict(message.extras)
        if reasoning := extras.pop("reasoning_content", None):
            extras[self.output_format.reasoning.field] = reasoning
        content = message.text if extras.pop(AS_STRING, False) else self._content(message)
        turn = {"role": message.role, "content": content, **extras}
        return self._convention.applied(turn) if "tool_calls" in turn and self._convention else turn

    def _content(self, message: Message) -> Any:
        """A message's content as the template takes it: a list of parts, or text with placeholders for pictures."""
        if not self._in_parts:
            shown = [part for part in message.parts if self._placeholder or isinstance(part, str)]
            return "\n".join(part if isinstance(part, str) else self._placeholder for part in shown)
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in message.parts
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
                    is_first = self._shows_text_first(convention, question, answer)
                    return replace(convention, misplaces_text=not is_first), sample
        return None, ""

    def _shows_text_first(self, convention: _CallConvention, question: dict[str, Any], answer: dict[str, Any]) -> bool:
        speaking = convention.applied(answer | {"content": self._content(Message.of("assistant", "PREAMBLE"))})
        with suppress(Exception):
            return "PREAMBLE" in self._apply([question, speaking], {"tools": [_SAMPLE_TOOL]}).rpartition("VALUE")[0]
        return False

    def _description_of(self, tools: list[dict[str, Any]]) -> str:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        example = self.output_format.calls.example
        return f"You can call these functions:\n{listed}\n\nTo call the function NAME, write:\n{example}"


def _with_preambles(render: Callable[[Sequence[Message]], str], messages: Sequence[Message], marker: str) -> str:
    """The prompt, for a template that drops the text before a turn's calls, or shows it too late.

    A turn of its own would teach the model to stop after such a text. So the template gets the calls alone, with a mark
    in the first one's name, and the text is inserted before the `marker` that opens those calls.
    """
    texts = {at: each.text for at, each in enumerate(messages) if kind_of(each) == "call" and each.text.strip()}
    prompt = render([_marked(each, at) if at in texts else each for at, each in enumerate(messages)])
    *pieces, last = _NUMBERED_MARK.split(prompt)
    whole = []
    for piece, at in zip(pieces[::2], pieces[1::2], strict=True):
        before, opening, rest = piece.rpartition(marker)
        whole += [before, texts.pop(int(at), ""), opening, rest]  # a result may repeat the name
    return "".join([*whole, last])


def _marked(message: Message, at: int) -> Message:
    first, *others = message.extras["tool_calls"]
    function = first["function"] | {"name": f"{_NAME_MARK}{at}_{first['function']['name']}"}
    calls = [first | {"function": function}, *others]
    return Message(message.role, (*message.media, ""), {**message.extras, "tool_calls": calls})
