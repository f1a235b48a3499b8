"""Rewrites the turns of a conversation.

Each rewrite takes linear time, and changes a turn only because of its neighbours. So a conversation that grows keeps
its earlier prompt as a prefix.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from spanwise.engine.request import Message, Role, joined_parts
from spanwise.frontend.output.formats import THINK

AS_STRING = "as_string"  # among a message's extras: its content is given as a string, and not as a list of parts


def kind_of(message: Message) -> str:
    """Its role, or "call" for an assistant's turn with tool calls."""
    return "call" if message.extras.get("tool_calls") else message.role


def joined(messages: Sequence[Message], like: Message) -> Message:
    """One message with the role and extras of `like`, and a paragraph for each of these."""
    parts = [part for message in messages for part in message.parts if part]
    return replace(like, parts=joined_parts(parts, "\n\n") or ("",))


def with_instruction(messages: Sequence[Message], instruction: str) -> list[Message]:
    first, *rest = messages
    added = Message.of("system", instruction)
    return [joined([first, added], first), *rest] if first.role == "system" else [added, *messages]


def with_system_from_user(messages: Sequence[Message], after: Collection[str]) -> list[Message]:
    """A later system message that follows one of these roles joins the first, or a user's turn, or becomes one."""
    groups, joins = [[messages[0]]], False
    for message in messages[1:]:
        role = groups[-1][0].role
        moves = message.role == "system" and (joins or role in after)
        if (moves and role in ("system", "user")) or (joins and message.role == "user"):
            groups[-1].append(message)
        else:
            groups.append([replace(message, role="user") if moves else message])
        joins = moves and groups[-1][0].role == "user"
    return [joined(group, group[0]) if len(group) > 1 else group[0] for group in groups]


def with_system_in_results(messages: Sequence[Message]) -> list[Message]:
    """System messages that follow a tool's result are added to it, unless a user's turn comes next."""
    runs = [[*run] for _, run in itertools.groupby(messages, lambda message: message.role)]
    rewritten: list[Message] = []
    for run, following in itertools.zip_longest(runs, [run[0].role for run in runs[1:]]):
        if run[0].role == "system" and following != "user" and rewritten and rewritten[-1].role == "tool":
            rewritten[-1] = joined([rewritten[-1], *run], rewritten[-1])
        else:
            rewritten += run
    return rewritten


def with_fewer_system_messages(messages: Sequence[Message]) -> list[Message] | None:
    """Without any after the first place, or if there are none, without the first. None if that leaves nothing to do."""
    first, *rest = messages
    if any(message.role == "system" for message in rest):
        return with_system_from_user(messages, ("system", "user", "assistant", "tool"))
    if first.role != "system":
        return None
    if rest and rest[0].role == "user":
        return [_with_preamble(rest[0], first), *rest[1:]]
    return [replace(first, role="user"), *rest]


def with_user_first(messages: Sequence[Message], before: Collection[str] = ("assistant", "call")) -> list[Message]:
    """An empty question comes before a first turn of these kinds."""
    start = next((at for at, message in enumerate(messages) if message.role != "system"), None)
    if start is None or kind_of(messages[start]) not in before:
        return [*messages]
    return [*messages[:start], Message.of("user", ""), *messages[start:]]


def with_a_user(messages: Sequence[Message]) -> list[Message]:
    has_user = any(message.role == "user" for message in messages)
    return [*messages] if has_user else with_user_first(messages, ("assistant", "call", "tool"))


def with_turn_between(messages: Sequence[Message], kinds: tuple[str, str], turn: Message) -> list[Message]:
    rewritten = [messages[0]]
    for first, second in itertools.pairwise(messages):
        rewritten += [turn, second] if (kind_of(first), kind_of(second)) == kinds else [second]
    return rewritten


def with_neighbours_joined(messages: Sequence[Message], kinds: tuple[str, str]) -> list[Message]:
    groups = [[messages[0]]]
    for first, second in itertools.pairwise(messages):
        if (kind_of(first), kind_of(second)) == kinds:
            groups[-1].append(second)
        else:
            groups.append([second])
    return [_as_one(group) if len(group) > 1 else group[0] for group in groups]


def with_pictures_from_user(messages: Sequence[Message], role: Role) -> list[Message]:
    """The pictures of this role's turns move to a user's turn: before an answer, and after anything else."""
    rewritten: list[Message] = []
    for has_role, group in itertools.groupby(messages, lambda message: message.role == role):
        run = [*group]
        if has_role and (pictures := [picture for message in run for picture in message.images]):
            texts = [replace(each, parts=(each.text or "(picture)",)) if each.images else each for each in run]
            moved = Message.of("user", "", pictures)
            run = [moved, *texts] if role == "assistant" else [*texts, moved]
        rewritten += run
    return rewritten


def without_empty_turns(messages: Sequence[Message], role: Role) -> list[Message]:
    return [
        replace(each, parts=("(empty)",)) if kind_of(each) == role and not (each.text.strip() or each.images) else each
        for each in messages
    ]


def with_string_content(messages: Sequence[Message], role: Role) -> list[Message]:
    return [
        replace(each, extras={**each.extras, AS_STRING: True}) if each.role == role and not each.images else each
        for each in messages
    ]


def _as_one(messages: Sequence[Message]) -> Message:
    """Only the last may have calls."""
    reasoning = "\n\n".join(filter(None, (message.extras.get("reasoning_content") for message in messages)))
    extras = {**messages[-1].extras, **({"reasoning_content": reasoning} if reasoning else {})}
    return joined(messages, replace(messages[-1], extras=extras))


def _with_preamble(message: Message, preamble: Message) -> Message:
    """The message with `preamble` before its first text."""
    parts = list(message.parts)
    first = next((index for index, part in enumerate(parts) if isinstance(part, str)), len(parts))
    parts[first : first + 1] = joined_parts((*preamble.parts, *parts[first : first + 1]), "\n\n")
    return replace(message, parts=tuple(parts))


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


_NAME_MARK = f"{secrets.randbits(60):019}"  # digits, which no template's filter changes
_NUMBERED_MARK = re.compile(rf"{_NAME_MARK}(\d+)_")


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
    function = first["function"] | {"name": f"{_NAME_MARK}{at}_{first['function']['name']}"}
    calls = [first | {"function": function}, *others]
    return Message(message.role, (*message.images, ""), {**message.extras, "tool_calls": calls})
