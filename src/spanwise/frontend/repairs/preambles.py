"""Puts the text that a model wrote before its calls back there, for templates that drop it or show it too late.

A turn of its own would teach the model to stop after such a text. So the template gets the calls alone, with a mark in
the first one's name, and the text is inserted into the prompt where those calls begin.
"""

import re
import secrets
from collections.abc import Callable, Sequence

from spanwise.engine.request import Message
from spanwise.frontend.repairs.turns import kind_of

_MARK = f"{secrets.randbits(60):019}"  # digits, which no template's filter changes
_NUMBERED_MARK = re.compile(rf"{_MARK}(\d+)_")


def with_preambles(render: Callable[[Sequence[Message]], str], messages: Sequence[Message], marker: str) -> str:
    """The prompt. `marker` is what opens a turn's calls."""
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
    function = first["function"] | {"name": f"{_MARK}{at}_{first['function']['name']}"}
    calls = [first | {"function": function}, *others]
    return Message(message.role, (*message.images, ""), {**message.extras, "tool_calls": calls})
