"""Rewrites a conversation for a chat template that can't take it as it is. Each takes time in step with its length."""

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import replace

from spanwise.engine.request import Message, joined_parts


def with_instruction(messages: Sequence[Message], instruction: str) -> list[Message]:
    first, *rest = messages
    added = Message.of("system", instruction)
    return [_joined([first, added], first), *rest] if first.role == "system" else [added, *messages]


def with_fewer_system_messages(messages: Sequence[Message]) -> list[Message] | None:
    """Without any after the first place, or if there are none, without the first. None if that leaves nothing to do."""
    first, *rest = messages
    if not any(message.role == "system" for message in rest):
        if first.role != "system":
            return None
        return [_with_preamble(rest[0], first), *rest[1:]] if rest else [replace(first, role="user")]
    groups, joins = [[first]], False
    for message in rest:
        role = groups[-1][0].role
        if (message.role == "system" and role in ("system", "user")) or (joins and message.role == "user"):
            groups[-1].append(message)
        else:
            groups.append([replace(message, role="user") if message.role == "system" else message])
        joins = message.role == "system" and groups[-1][0].role == "user"
    return [_joined(group, group[0]) if len(group) > 1 else group[0] for group in groups]


def with_results_from_user(messages: Sequence[Message], places: Collection[int]) -> list[Message]:
    """The tools' results at these places become the user's turns, one for each run of them."""
    rewritten = []
    for is_moved, run in itertools.groupby(range(len(messages)), places.__contains__):
        group = [messages[at] for at in run]
        rewritten += [_joined(group, Message("user", ()))] if is_moved else group
    return rewritten


def with_single_calls(messages: Sequence[Message]) -> list[Message]:
    """A turn with several calls becomes one for each, followed by its result."""
    pending, single = list(reversed(messages)), []
    while pending:
        message = pending.pop()
        calls = message.extras.get("tool_calls", ())
        if len(calls) < 2:
            single.append(message)
            continue
        results: defaultdict[str | None, deque[Message]] = defaultdict(deque)  # by their call's id, if they have one
        while pending and pending[-1].role == "tool":
            results[pending[-1].extras.get("tool_call_id")].append(pending.pop())
        for number, call in enumerate(calls):
            turn = Message.of("assistant", "") if number else message
            single.append(replace(turn, extras={**turn.extras, "tool_calls": [call]}))
            if own := results[call["id"]] or results[None]:
                single.append(own.popleft())
        single += itertools.chain.from_iterable(results.values())
    return single


def _joined(messages: Sequence[Message], like: Message) -> Message:
    """One message with the role and extras of `like`, and a paragraph for each of these."""
    return replace(like, parts=joined_parts((part for message in messages for part in message.parts), "\n\n"))


def _with_preamble(message: Message, preamble: Message) -> Message:
    """The message with `preamble` before its first text."""
    parts = list(message.parts)
    first = next(index for index, part in enumerate(parts) if isinstance(part, str))
    parts[first : first + 1] = joined_parts((*preamble.parts, parts[first]), "\n\n")
    return replace(message, parts=tuple(parts))
