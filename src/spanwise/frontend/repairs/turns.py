"""Rewrites the turns of a conversation.

Each rewrite takes linear time, and changes a turn only because of its neighbours. So a conversation that grows keeps
its earlier prompt as a prefix.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from spanwise.engine.request import Message, Role, joined_parts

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
