"""Decides for each decode step whether it gets drafts, and how long they are."""

import weakref
from collections.abc import Callable

from spanwise.worker.batching import Batching
from spanwise.engine.failures import is_fatal
from spanwise.worker.graphs.steps import ROWS
from spanwise.engine.sequence import Entry
from spanwise.worker.drafters.drafter import DRAFT_LENGTHS, Drafter
from spanwise.worker.drafters.payoff import Payoff
from spanwise.findings import Finding, summary

_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512  # steps without drafts, after which a draft model is tried again


def no_speculation(reason: object) -> Finding:
    return Finding("speculation", f"speculation is off, because {reason}.", "leave --speculate out", "warning")


class Speculator:
    def __init__(self, drafter: Drafter, batching: Batching, notify: Callable[[Finding], None]) -> None:
        self.payoff = Payoff()
        self._drafter: Drafter | None = drafter
        self._context, self._limits, self._notify = batching.context, batching.budget.limits, notify
        self._made: weakref.WeakKeyDictionary[Entry, tuple[int, list[int], list[int]]] = weakref.WeakKeyDictionary()
        self._idle, self._pause = 0, _FIRST_PAUSE

    def drafts(self, entries: list[Entry]) -> list[list[int]]:
        """Of one length, which may be 0. A sequence with too few guesses is filled up with its last token."""
        try:
            length, drafts = self._propose(self._drafter, entries) if self._drafter else (0, [[]] * len(entries))
        except Exception as error:
            if is_fatal(error):
                raise
            self._drafter = None
            self._notify(no_speculation(f"the draft model failed ({summary(error)})"))
            return self.drafts(entries)
        pairs = zip(entries, drafts, strict=True)
        return [(draft + entry.sequence.tokens[-1:] * length)[:length] for entry, draft in pairs]

    def _propose(self, drafter: Drafter, entries: list[Entry]) -> tuple[int, list[list[int]]]:
        for entry in filter(self._made.__contains__, entries):
            start, classes, draft = self._made.pop(entry)
            self.payoff.judge(classes, draft, entry.sequence.tokens[start:])
        outlooks, lengths = [drafter.outlook(entry) for entry in entries], self._possible_lengths(entries)
        if length := self.payoff.best_length(outlooks, lengths):
            self._idle, self._pause = 0, _FIRST_PAUSE
        elif not drafter.is_free and lengths and any(outlooks):
            self._idle += 1
            if self._idle == self._pause:
                length, self._idle, self._pause = lengths[0], 0, min(2 * self._pause, _LONGEST_PAUSE)
        drafts = drafter.propose(entries, length or 1) if length or drafter.is_free else [[]] * len(entries)
        for entry, classes, draft in zip(entries, outlooks, drafts, strict=True):
            self._made[entry] = len(entry.sequence.tokens), classes, draft
        return length * any(drafts), drafts

    def _possible_lengths(self, entries: list[Entry]) -> list[int]:
        """A step may take the memory of the largest plain one, or of one sequence's longest draft."""
        tokens = min(max(self._limits.decode_rows, 1 + max(DRAFT_LENGTHS)), self._limits.prefill_tokens, ROWS[-1])
        room = self._context - 1 - max(len(entry.sequence.tokens) for entry in entries)
        return [length for length in DRAFT_LENGTHS if length <= room and len(entries) * (1 + length) <= tokens]
