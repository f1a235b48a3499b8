"""Sets speculation up, and decides for each decode step whether it gets draft tokens, and how many."""

import operator
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from statistics import median_low
from typing import Any

from spanwise.engine.batch import Row
from spanwise.engine.sequence import Sequence
from spanwise.findings import Finding, summary
from spanwise.runtime.loader import Loader
from spanwise.verify import is_fatal
from spanwise.worker.batching import Batching, start_batching
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.speculation.drafters import DRAFT_LENGTHS, Drafter, ModelDrafter, NgramDrafter
from spanwise.worker.step_graphs import ROWS

_DECAY = 0.97  # of the earlier draft tokens' weight in an acceptance rate, at each further one
_FIRST_RIGHT, _FIRST_MADE = 1.0, 2.0  # the prior: one of two was accepted
_TIMINGS, _FEWEST_TIMINGS = 5, 2
_HOPED_COST = 0.05  # of a drafted token, as a share of a plain step, until that has been timed
_MARGIN = 1.1


class Payoff:
    """Tracks acceptance rates and step times, and chooses the draft length from them."""

    def __init__(self) -> None:
        self._acceptance: defaultdict[int, tuple[float, float]] = defaultdict(lambda: (_FIRST_RIGHT, _FIRST_MADE))
        self._seconds: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))

    def note_draft(self, groups: list[int], draft: list[int], actual: list[int]) -> None:
        """Count the draft tokens up to the first that was rejected."""
        for group, drafted, token in zip(groups, draft, actual, strict=False):
            right, made = self._acceptance[group]
            self._acceptance[group] = right * _DECAY + (drafted == token), made * _DECAY + 1
            if drafted != token:
                break

    def note_time(self, rows: int, length: int, seconds: float) -> None:
        """Of a step with drafts of `length`, their making included. 0 is a plain one."""
        self._seconds[rows.bit_length(), length].append(seconds)

    def best_length(self, groups_by_row: list[list[int]], lengths: list[int]) -> int:
        """The length of draft that promises the most tokens a second, or 0."""
        if (plain := self._time(len(groups_by_row), 0)) is None:
            return 0

        def speed(length: int) -> float:
            accepted = sum(self._expected(groups[:length]) for groups in groups_by_row) / len(groups_by_row)
            seconds = self._time(len(groups_by_row), length) or plain * (1 + _HOPED_COST * length)
            return (1 + accepted) / seconds / (_MARGIN if length else 1)

        return max([0, *lengths], key=speed)

    def _expected(self, groups: list[int]) -> float:
        return sum(accumulate((operator.truediv(*self._acceptance[group]) for group in groups), operator.mul))

    def _time(self, rows: int, length: int) -> float | None:
        timings = self._seconds[rows.bit_length(), length]
        return median_low(timings) if len(timings) >= _FEWEST_TIMINGS else None


_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512  # steps without drafts, after which a draft model is tried again


def no_speculation(reason: object) -> Finding:
    return Finding("speculation", f"speculation is off, because {reason}.", "leave --speculate out", "warning")


class Speculator:
    def __init__(self, drafter: Drafter, batching: Batching, notify: Callable[[Finding], None]) -> None:
        self.payoff = Payoff()
        self._drafter: Drafter | None = drafter
        self._budget, self._notify, self._began = batching.budget, notify, 0.0
        self._made: weakref.WeakKeyDictionary[Sequence, tuple[int, list[int], list[int]]] = weakref.WeakKeyDictionary()
        self._idle, self._pause = 0, _FIRST_PAUSE

    def drafts(self, sequences: list[Sequence]) -> list[list[int]]:
        """Of one length, which may be 0. A sequence with too few draft tokens is filled up with its last token."""
        self._began = time.perf_counter()
        try:
            length, drafts = self._propose(self._drafter, sequences) if self._drafter else (0, [[]] * len(sequences))
        except Exception as error:
            if is_fatal(error):
                raise
            self._drafter = None
            self._notify(no_speculation(f"the draft model failed ({summary(error)})"))
            return self.drafts(sequences)
        pairs = zip(sequences, drafts, strict=True)
        return [(draft + sequence.tokens[-1:] * length)[:length] for sequence, draft in pairs]

    def start_timing(self, rows: list[Row]) -> Callable[[], None] | None:
        """For a step that only decodes, the function to call at its end. Its time includes the drafting."""
        began, self._began, drafts = self._began, 0.0, rows[0].drafts
        if not began or any(row.count != 1 + drafts for row in rows):
            return None
        return lambda: self.payoff.note_time(len(rows), drafts, time.perf_counter() - began)

    def _propose(self, drafter: Drafter, sequences: list[Sequence]) -> tuple[int, list[list[int]]]:
        for sequence in filter(self._made.__contains__, sequences):
            start, groups, draft = self._made.pop(sequence)
            self.payoff.note_draft(groups, draft, sequence.tokens[start:])
        groups_by_row = [drafter.confidence_groups(sequence) for sequence in sequences]
        lengths = self._possible_lengths(sequences)
        if length := self.payoff.best_length(groups_by_row, lengths):
            self._idle, self._pause = 0, _FIRST_PAUSE
        elif not drafter.is_free and lengths and any(groups_by_row):
            self._idle += 1
            if self._idle == self._pause:
                length, self._idle, self._pause = lengths[0], 0, min(2 * self._pause, _LONGEST_PAUSE)
        drafts = drafter.propose(sequences, length or 1) if length or drafter.is_free else [[]] * len(sequences)
        for sequence, groups, draft in zip(sequences, groups_by_row, drafts, strict=True):
            self._made[sequence] = len(sequence.tokens), groups, draft
        return length * any(drafts), drafts

    def _possible_lengths(self, sequences: list[Sequence]) -> list[int]:
        """A step may take the memory of the largest plain one, or of one sequence's longest draft."""
        limits, rows = self._budget.limits, self._budget.passes.decode_rows
        tokens = min(max(rows, 1 + max(DRAFT_LENGTHS)), limits.prefill_tokens, ROWS[-1])
        room = limits.context - 1 - max(len(sequence.tokens) for sequence in sequences)
        return [length for length in DRAFT_LENGTHS if length <= room and len(sequences) * (1 + length) <= tokens]


_DRAFT_CONTEXTS = 2  # any number above 1 lets it draft for several sequences in a step


@dataclass(frozen=True)
class Speculation:
    draft: Loader | None = None  # without one, n-grams


def start_speculation(
    speculation: Speculation, batching: Batching | None, notify: Callable[[Finding], None]
) -> Speculator | None:
    try:
        if batching is None:
            raise Unbatchable("this model answers with its own generate()")
        _require_rewinding(batching, "this model")
        if not batching.verifies_drafts():
            raise Unbatchable("this model doesn't give the right logits for several new tokens at once")
        draft = speculation.draft
        return Speculator(_drafter_of(draft, batching, notify) if draft else NgramDrafter(), batching, notify)
    except Unbatchable as reason:
        notify(no_speculation(reason))
        return None


def _drafter_of(loader: Loader, target: Batching, notify: Callable[[Finding], None]) -> Drafter:
    model: Any = loader.load(notify)
    try:
        batching = start_batching(model, {}, _DRAFT_CONTEXTS, RankGroup.for_loaded(loader, model))
    except Unbatchable as reason:
        raise Unbatchable(f"the draft model can't be batched: {reason}") from reason
    _require_rewinding(batching, "the draft model")
    batching.allocate(samples=False)  # it drafts its likeliest tokens
    for note in batching.fast.take_notes():
        notify(Finding(note.cause, f"for the draft model, {note.message}", severity="note"))
    return ModelDrafter(batching, target.trial.vocabulary)


def _require_rewinding(batching: Batching, who: str) -> None:
    if batching.budget.size.states:
        raise Unbatchable(f"{who} has a recurrent state, which can't be taken back after a wrong guess")
    if not batching.budget.limits.chunks:
        raise Unbatchable(f"{who} reads only one token at a time after its prompt")
