"""Finds out which rewrites a chat template needs, by trying it on small conversations.

A rewrite is chosen if the template refuses a sample, or leaves a part of it out. The choice depends on the template
alone, so every turn of a conversation is rewritten in the same way. The order matters: a sample goes through the
rewrites chosen so far, and what one of them makes may need a later one.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from spanwise.engine.request import Media, Message, Role
from spanwise.frontend.output.formats import THINK, CallFormat, OutputFormat
from spanwise.frontend.repairs import rewrites

Repair = Callable[[Sequence[Message]], list[Message]]

_MARK = re.compile(r"mark\d+")
_THOUGHT = "a thought"
_PICTURE = Media("image", b"")
_STEP = "user call tool"
_WITH_ROLE: dict[Role, str] = {
    "system": "system user",
    "user": "user",
    "assistant": "user assistant user",
    "tool": _STEP,
}


def repaired(messages: Sequence[Message], repairs: Sequence[Repair]) -> Sequence[Message]:
    for repair in repairs:
        messages = repair(messages)
    return messages


def last_resort(spelling: CallFormat) -> list[Repair]:
    """These leave a user and an assistant who take turns, in plain text."""
    return [
        rewrites.with_results_in_order,
        partial(rewrites.with_calls_as_text, spelling=spelling),
        rewrites.with_results_from_user,
        partial(rewrites.with_system_from_user, after=_WITH_ROLE),
        rewrites.with_user_first,
        *(partial(rewrites.with_neighbours_joined, kinds=(role, role)) for role in ("user", "assistant")),
    ]


class Probes:
    def __init__(
        self, render: Callable[[Sequence[Message]], str], source: str, output: OutputFormat, shows_calls: bool
    ) -> None:
        """`render` gives the prompt for a conversation, or "" if the template refuses it."""
        self._render, self._source, self._output = render, source, output
        self.repairs: list[Repair] = []
        if output.calls.is_single:
            self.repairs.append(rewrites.with_single_calls)
        elif not self._tells_results_apart():
            self.repairs.append(rewrites.with_results_in_order)
        if not shows_calls:
            self.repairs.append(partial(rewrites.with_calls_as_text, spelling=output.calls))
        if self._takes("user assistant user"):  # or else it isn't made for conversations, and drops turns on purpose
            self._try_calls()
            self._try_reasoning()
            self._try_pictures()
            self._try_system_messages()
            self._try_order()
            self._try_content()

    def _try_calls(self) -> None:
        self._need(rewrites.with_results_from_user, _STEP)
        self._need(rewrites.with_single_calls, "user calls tool tool")
        self._need(rewrites.with_every_result, "user call user assistant", unless="user call tool user assistant")
        question, call, result = _sample(_STEP)
        long_id = "call_0123456789"
        if "NAME" not in self._shown([question, call, result]).rpartition(question.text)[2]:
            self.repairs.append(partial(rewrites.with_ids, id_of=rewrites.naming_id))
        self._need(
            partial(rewrites.with_ids, id_of=rewrites.short_id),
            [question, _with_call(call, id=long_id), result.with_extras(tool_call_id=long_id)],
        )
        unnamed = [[question, call, replace(result, extras=extras)] for extras in ({"tool_call_id": _id(0)}, {})]
        self._need(rewrites.with_named_results, *unnamed)
        refused = {
            type(value)
            for value in ("mark9 {", ["mark9"], 1, 1.5, True, None)
            if not self._takes([question, _with_call(call, function={"name": "NAME", "arguments": value}), result])
        }
        if refused:
            self.repairs.append(
                partial(rewrites.with_object_arguments, is_refused=lambda value: type(value) in refused)
            )
        self._need(rewrites.with_text_before_calls, [question, replace(call, parts=("mark9",)), result])

    def _try_reasoning(self) -> None:
        markers, (question, call, result) = self._output.reasoning, _sample(_STEP)
        if not (markers.opening in self._source or markers.closing in self._source):
            return
        thinking = call.with_extras(reasoning_content=_THOUGHT)
        apart = self._shown([question, thinking, result])
        inline = self._shown([question, replace(call, parts=(f"<think>{_THOUGHT}</think>",)), result])
        if _THOUGHT in apart:
            both = [question, replace(thinking, parts=("mark9",)), result]
            self._need(partial(rewrites.with_reasoning_in_text, opening="", closing="\n\n"), both)
        elif markers.closing not in apart.partition(question.text)[2].partition(result.text)[0]:
            self.repairs.insert(
                0, partial(rewrites.with_reasoning_in_text, opening=markers.opening, closing=markers.closing)
            )
        if (_THOUGHT in apart or markers != THINK) and inline.count(THINK.closing) > apart.count(THINK.closing):
            self.repairs.insert(0, rewrites.with_reasoning_apart)

    def _try_pictures(self) -> None:
        for role in ("system", "assistant", "tool"):
            sample = _sample(_WITH_ROLE[role])
            shown = self._shown(
                [replace(each, parts=(_PICTURE, each.text)) if each.role == role else each for each in sample]
            )
            if shown in ("", self._shown(sample)) or _prints_parts(shown):
                self.repairs.append(partial(rewrites.with_pictures_from_user, role=role))

    def _try_system_messages(self) -> None:
        samples = {
            "system": "system system user",
            "user": "user system assistant user",
            "assistant": "user assistant system user",
            "tool": f"{_STEP} system assistant user",
        }
        refused = {role for role, sample in samples.items() if not self._takes(sample) or self._hoists_system(sample)}
        if "tool" in refused:
            question, call, result, user = _sample(f"{_STEP} user")
            step = [question, call.with_extras(reasoning_content=_THOUGHT), result]
            # A user's turn may be refused there, or end the step, so that the template drops its reasoning.
            if not self._shown([*step, user]).startswith(self._shown(step).partition(result.text)[0]):
                self.repairs.append(rewrites.with_system_in_results)
        if refused:
            self.repairs.append(partial(rewrites.with_system_from_user, after=refused))

    def _try_order(self) -> None:
        self._need(rewrites.with_strays_from_user, "user tool", "user assistant tool", "tool assistant user")
        self._need(partial(rewrites.with_user_first, before=["assistant"]), "assistant user")
        self._need(partial(rewrites.with_user_first, before=["call"]), "call tool assistant user")
        lacks_tools = "KEY" in self._shown(_sample("user")) and "KEY" not in self._shown(_sample("system assistant"))
        if lacks_tools or not self._takes("call tool"):  # some templates show the tools with a user's turn
            self.repairs.append(rewrites.with_a_user)
        for role, sample in {"user": "user user", "assistant": "user assistant assistant user"}.items():
            self._need(partial(rewrites.with_neighbours_joined, kinds=(role, role)), sample)
        join = partial(rewrites.with_neighbours_joined, kinds=("assistant", "call"))
        ask = partial(rewrites.with_turn_between, kinds=("assistant", "call"), turn=Message.of("user", "Go on."))
        drops_text = rewrites.with_text_before_calls in self.repairs  # so joining would lose it
        self._need(ask if drops_text else join, "user assistant call tool assistant user")
        for kind, sample in {"tool": f"{_STEP} user", "call": "user call user"}.items():
            self._need(
                partial(rewrites.with_turn_between, kinds=(kind, "user"), turn=Message.of("assistant", "OK.")), sample
            )

    def _try_content(self) -> None:
        for role, kinds in _WITH_ROLE.items():
            sample = [replace(each, parts=("",)) if rewrites.kind_of(each) == role else each for each in _sample(kinds)]
            self._need(partial(rewrites.without_empty_turns, role=role), sample)
        for role in ("user", "system", "assistant", "tool"):
            if _prints_parts(self._shown(_sample(_WITH_ROLE[role]))):
                self.repairs.append(partial(rewrites.with_string_content, role=role))

    def _hoists_system(self, kinds: str) -> bool:
        """Whether a later system message goes to the prompt's start, where each new one would void the prefix cache."""
        first, *rest = sample = _sample(kinds)
        system = next(message for message in rest if message.role == "system")
        return system.text in self._shown(sample).partition(first.text)[0]

    def _tells_results_apart(self) -> bool:
        """Whether the prompt says which call a result is for, other than by their order."""
        *start, first, second = _sample("user calls tool tool")
        swapped = replace(first, extras=second.extras), replace(second, extras=first.extras)
        return self._shown([*start, first, second]) != self._shown([*start, *swapped])

    def _need(self, repair: Repair, *samples: str | list[Message], unless: str | None = None) -> None:
        """Choose the repair if the template fails on any of the samples, but not if it fails on `unless` too."""
        if not all(map(self._takes, samples)) and (unless is None or self._takes(unless)):
            self.repairs.append(repair)

    def _takes(self, sample: str | list[Message]) -> bool:
        messages = _sample(sample) if isinstance(sample, str) else sample
        shown = self._shown(messages)
        return bool(shown) and {*_MARK.findall(repr(messages))} <= {*_MARK.findall(shown)}

    def _shown(self, messages: Sequence[Message]) -> str:
        return self._render(repaired(messages, self.repairs))


def _sample(kinds: str) -> list[Message]:
    """A turn for each word, with a mark of its own. "call" is a turn with one call, and "calls" one with two."""
    messages: list[Message] = []
    for at, kind in enumerate(kinds.split()):
        if kind in ("call", "calls"):
            functions = [{"name": "NAME", "arguments": {"KEY": f"mark{at}{n}"}} for n in range(1 + (kind == "calls"))]
            made = [{"id": _id(n), "type": "function", "function": each} for n, each in enumerate(functions)]
            messages.append(Message("assistant", ("",), {"tool_calls": made}))
        else:
            earlier = sum(message.role == "tool" for message in messages)
            extras = {"tool_call_id": _id(earlier), "name": "NAME"} if kind == "tool" else {}
            messages.append(Message(kind, (f"mark{at}",), extras))  # type: ignore[arg-type]
    return messages


def _id(number: int) -> str:
    return f"abcdefgh{number}"


def _with_call(message: Message, **fields: Any) -> Message:
    return message.with_extras(tool_calls=[message.extras["tool_calls"][0] | fields])


def _prints_parts(prompt: str) -> bool:
    """Whether the template has taken a list of parts for a string."""
    return "{'type': 'text'" in prompt


EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def known_efforts(render: Callable[[str], str], source: str) -> Sequence[str]:
    """`render` gives the prompt for an effort, or "" if the template refuses it.

    Some templates treat an effort that they don't know as their default. That one is told apart by being in the source.
    """
    unknown = render("unheard-of")
    known = [effort for effort in EFFORTS if render(effort) not in ("", unknown)]
    if not (known and unknown):
        return known or EFFORTS
    if defaults := [each for each in EFFORTS if re.search(f"['\"]{each}['\"]", source) and render(each) == unknown]:
        return known + defaults
    return [*known, *EFFORTS[: EFFORTS.index(known[0])], *EFFORTS[EFFORTS.index(known[-1]) + 1 :]]  # it may be any


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Of two that are as near, the higher."""
    wanted = EFFORTS.index(effort)
    return min(known, key=lambda each: (abs(EFFORTS.index(each) - wanted), -EFFORTS.index(each)))
