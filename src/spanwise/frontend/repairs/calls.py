"""Rewrites the tool calls and results of a conversation, in linear time."""

import hashlib
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spanwise.engine.request import Message
from spanwise.frontend.output.formats import CallFormat
from spanwise.frontend.repairs.turns import joined, kind_of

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
            yield _with(Message.of("assistant", "") if number else step.turn, tool_calls=[call])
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
        return [step.turn, *(result and _with(result, name=call["function"]["name"]) for call, result in step.pairs)]

    return _by_step(messages, rewrite)


def with_ids(messages: Sequence[Message], id_of: Callable[[Call, int], str]) -> list[Message]:
    """`id_of` gets a call and its number in the conversation."""
    numbers = itertools.count()

    def rewrite(step: _Step) -> Iterator[Message | None]:
        pairs = [(call | {"id": id_of(call, next(numbers))}, result) for call, result in step.pairs]
        yield _with(step.turn, tool_calls=[call for call, _ in pairs])
        yield from (result and _with(result, tool_call_id=call["id"]) for call, result in pairs)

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
        _with(each, tool_calls=[*map(repaired, each.extras["tool_calls"])]) if kind_of(each) == "call" else each
        for each in messages
    ]


def with_text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """What a turn says beside its calls becomes a turn of its own, with the reasoning."""
    rewritten = []
    for message in messages:
        if kind_of(message) == "call" and (message.text.strip() or message.images):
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


def _with(message: Message, **extras: Any) -> Message:
    return replace(message, extras={**message.extras, **extras})


def _without_calls(message: Message) -> Message:
    return replace(message, extras={name: value for name, value in message.extras.items() if name != "tool_calls"})


def _with_arguments(call: Call, arguments: Any) -> Call:
    return call | {"function": call["function"] | {"arguments": arguments}}
