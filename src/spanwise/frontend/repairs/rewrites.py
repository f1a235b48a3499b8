"""Rewrites the turns, tool calls and results of a conversation into forms that a chat template takes.

Each rewrite takes linear time, and changes a turn only because of its neighbours. So a conversation that grows keeps
its earlier prompt as a prefix.
"""

import hashlib
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spanwise.engine.request import Message, Role, joined_parts
from spanwise.frontend.output.formats import THINK, CallFormat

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
        if has_role and (pictures := [picture for message in run for picture in message.media]):
            texts = [replace(each, parts=(each.text or "(picture)",)) if each.media else each for each in run]
            moved = Message("user", (*pictures, ""))
            run = [moved, *texts] if role == "assistant" else [*texts, moved]
        rewritten += run
    return rewritten


def without_empty_turns(messages: Sequence[Message], role: Role) -> list[Message]:
    return [
        replace(each, parts=("(empty)",)) if kind_of(each) == role and not (each.text.strip() or each.media) else each
        for each in messages
    ]


def with_string_content(messages: Sequence[Message], role: Role) -> list[Message]:
    return [
        each.with_extras(**{AS_STRING: True}) if each.role == role and not each.media else each for each in messages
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


Call = dict[str, Any]


@dataclass(frozen=True)
class _Step:
    """A turn, and the results that come right after it."""

    turn: Message
    pairs: list[tuple[Call, Message | None]]  # each of its calls, with its result
    strays: list[Message]  # the results of none of them


def with_single_calls(messages: Sequence[Message]) -> list[Message]:
    """A turn with several calls becomes one for each, followed by its result."""

    def rewrite(step: _Step) -> Iterator[Message | None]:
        for number, (call, result) in enumerate(step.pairs):
            yield (Message.of("assistant", "") if number else step.turn).with_extras(tool_calls=[call])
            yield result

    return _by_step(messages, rewrite)


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Each result stands in its call's place, so one that is missing before another gets a stand-in."""

    def rewrite(step: _Step) -> list[Message | None]:
        last = max((number for number, (_, result) in enumerate(step.pairs, 1) if result), default=0)
        return [step.turn, *(result or _missing(call) for call, result in step.pairs[:last])]

    return _by_step(messages, rewrite)


def with_every_result(messages: Sequence[Message]) -> list[Message]:
    """Each call that the conversation has gone past without a result gets a stand-in."""

    def rewrite(step: _Step) -> list[Message | None]:
        return [step.turn, *(result or _missing(call) for call, result in step.pairs if step.turn is not messages[-1])]

    return _by_step(messages, rewrite)


def with_named_results(messages: Sequence[Message]) -> list[Message]:
    def rewrite(step: _Step) -> list[Message | None]:
        return [
            step.turn,
            *(result and result.with_extras(name=call["function"]["name"]) for call, result in step.pairs),
        ]

    return _by_step(messages, rewrite)


def with_ids(messages: Sequence[Message], id_of: Callable[[Call, int], str]) -> list[Message]:
    """`id_of` gets a call and its number in the conversation."""
    numbers = itertools.count()

    def rewrite(step: _Step) -> Iterator[Message | None]:
        pairs = [(call | {"id": id_of(call, next(numbers))}, result) for call, result in step.pairs]
        yield step.turn.with_extras(tool_calls=[call for call, _ in pairs])
        yield from (result and result.with_extras(tool_call_id=call["id"]) for call, result in pairs)

    return _by_step(messages, rewrite)


def short_id(call: Call, number: int) -> str:
    """Nine characters, as Mistral's templates want."""
    return call["id"] if len(call["id"]) == 9 else hashlib.sha256(f"{number} {call['id']}".encode()).hexdigest()[:9]


def naming_id(call: Call, number: int) -> str:
    """For a template that shows a call's id in place of its name, as Kimi's do."""
    return f"functions.{call['function']['name']}:{number}"


def with_object_arguments(messages: Sequence[Message], is_refused: Callable[[Any], bool]) -> list[Message]:
    """Arguments that are refused become the one value of an object, or an empty object if there are none."""

    def repaired(call: Call) -> Call:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict) or not is_refused(arguments):
            return call
        return _with_arguments(call, {} if arguments in ("", None) else {"arguments": arguments})

    return [
        each.with_extras(tool_calls=[*map(repaired, each.extras["tool_calls"])]) if kind_of(each) == "call" else each
        for each in messages
    ]


def with_text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """What a turn says beside its calls becomes a turn of its own, with the reasoning."""
    rewritten = []
    for message in messages:
        if kind_of(message) == "call" and (message.text.strip() or message.media):
            calls = Message("assistant", ("",), {"tool_calls": message.extras["tool_calls"]})
            rewritten += [_without_calls(message), calls]
        else:
            rewritten.append(message)
    return rewritten


def with_calls_as_text(messages: Sequence[Message], spelling: CallFormat) -> list[Message]:
    head, _, tail = spelling.call.partition("ARGUMENTS")

    def spelled(message: Message) -> Message:
        functions = [with_text_arguments(call)["function"] for call in message.extras["tool_calls"]]
        calls = [head.replace("NAME", each["name"]) + each["arguments"] + tail for each in functions]
        return replace(_without_calls(message), parts=(*filter(None, message.parts), *calls))

    return [spelled(each) if kind_of(each) == "call" else each for each in messages]


def with_results_from_user(messages: Sequence[Message]) -> list[Message]:
    """Each run of results becomes a user's turn."""
    rewritten = []
    for is_result, group in itertools.groupby(messages, _is_result):
        run = [*group]
        rewritten += [joined(run, Message("user", ()))] if is_result else run
    return rewritten


def with_strays_from_user(messages: Sequence[Message]) -> list[Message]:
    """The results that answer no call of the turn before them become a user's turn."""
    return _by_step(messages, lambda step: [step.turn, *(result for _, result in step.pairs)], with_results_from_user)


def with_text_arguments(call: Call) -> Call:
    arguments = call["function"]["arguments"]
    return call if isinstance(arguments, str) else _with_arguments(call, json.dumps(arguments, ensure_ascii=False))


def _by_step(
    messages: Sequence[Message],
    rewrite: Callable[[_Step], Any],
    rewrite_strays: Callable[[list[Message]], list[Message]] = list,
) -> list[Message]:
    """Replace each turn that has calls, and its results, with the messages that `rewrite` yields."""
    pending, rewritten = deque(messages), []
    while pending:
        turn, results = None if _is_result(pending[0]) else pending.popleft(), []
        while pending and _is_result(pending[0]):
            results.append(pending.popleft())
        if turn and kind_of(turn) == "call":
            step = _step(turn, results)
            rewritten += [*filter(None, rewrite(step)), *rewrite_strays(step.strays)]
        else:
            rewritten += [*filter(None, [turn]), *rewrite_strays(results)]
    return rewritten


def _step(turn: Message, results: list[Message]) -> _Step:
    """Results without an id answer the calls in turn."""
    by_id: defaultdict[str | None, deque[Message]] = defaultdict(deque)
    for result in results:
        by_id[result.extras.get("tool_call_id")].append(result)
    pairs = [
        (call, own.popleft() if (own := by_id[call.get("id")] or by_id[None]) else None)
        for call in turn.extras["tool_calls"]
    ]
    return _Step(turn, pairs, [*itertools.chain.from_iterable(by_id.values())])


def _is_result(message: Message) -> bool:
    return message.role == "tool"


def _missing(call: Call) -> Message:
    return Message("tool", ("(no result)",), {"tool_call_id": call["id"]} if call["id"] else {})


def _without_calls(message: Message) -> Message:
    return replace(message, extras={name: value for name, value in message.extras.items() if name != "tool_calls"})


def _with_arguments(call: Call, arguments: Any) -> Call:
    return call | {"function": call["function"] | {"arguments": arguments}}
