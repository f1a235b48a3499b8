"""Puts the reasoning that a client sends back where the template reads it."""

from collections.abc import Sequence
from dataclasses import replace

from spanwise.engine.request import Message, joined_parts
from spanwise.frontend.output.formats import THINK
from spanwise.frontend.repairs.turns import kind_of


def with_reasoning_apart(messages: Sequence[Message]) -> list[Message]:
    """Take it out of the <think> tags with which an answer begins. The last message may be one to continue."""

    def split(message: Message) -> Message:
        start = message.parts[0] if message.role == "assistant" and "reasoning_content" not in message.extras else None
        if not (isinstance(start, str) and start.startswith(THINK.opening) and THINK.closing in start):
            return message
        reasoning, _, text = start.removeprefix(THINK.opening).partition(THINK.closing)
        extras = {**message.extras, "reasoning_content": reasoning.strip()}
        return Message(message.role, (text.lstrip(), *message.parts[1:]), extras)

    return [*map(split, messages[:-1]), messages[-1]]


def with_reasoning_in_text(messages: Sequence[Message], opening: str, closing: str) -> list[Message]:
    """Only that which led to a call: the model goes on from it after the result."""

    def inline(message: Message) -> Message:
        extras = dict(message.extras)
        if not (reasoning := extras.pop("reasoning_content", None)):
            return message
        ending = closing if message.text else closing.rstrip()
        return replace(message, parts=joined_parts((opening, reasoning, ending, *message.parts), ""), extras=extras)

    return [inline(each) if kind_of(each) == "call" else each for each in messages]
