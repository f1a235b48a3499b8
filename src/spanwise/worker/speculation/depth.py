"""Chooses how many draft tokens a step verifies, from each sequence's acceptance rates and the measured step times.

A step's rows have one length, so that one graph takes them all. Its depth is the one that promises the most tokens a
second for all of them together. A sequence whose draft is unlikely to be accepted that far gets a shorter one.
"""

import math
import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, median_low

from spanwise.engine.sequence import Sequence

_PRIOR_WEIGHT = 2.0  # in draft tokens
_FIRST_RATE = 0.5  # the prior, before anything has been measured
_OWN_DECAY = 0.97  # of a sequence's counts, at each of its steps
_SHARED_DECAY = 0.99  # of the counts of all sequences, at each draft token that is added to them


@dataclass
class _Counts:
    accepted: float = 0.0
    drafted: float = 0.0

    def add(self, is_accepted: bool) -> None:
        self.accepted += is_accepted
        self.drafted += 1

    def decay(self, factor: float) -> None:
        self.accepted *= factor
        self.drafted *= factor

    def rate(self, prior: float) -> float:
        return (self.accepted + prior * _PRIOR_WEIGHT) / (self.drafted + _PRIOR_WEIGHT)


class AcceptanceRates:
    """Those of each sequence, by confidence group. Where it has few recent counts, those of all sequences fill in."""

    def __init__(self) -> None:
        self._shared: defaultdict[int, _Counts] = defaultdict(_Counts)
        self._own: weakref.WeakKeyDictionary[Sequence, defaultdict[int, _Counts]] = weakref.WeakKeyDictionary()

    def note(self, sequence: Sequence, groups: list[int], accepted: list[bool]) -> None:
        """Count a draft's tokens up to the first that was rejected."""
        own = self._own.setdefault(sequence, defaultdict(_Counts))
        for group, is_accepted in zip(groups, accepted, strict=False):
            self._shared[group].decay(_SHARED_DECAY)
            self._shared[group].add(is_accepted)
            own[group].add(is_accepted)
            if not is_accepted:
                break

    def age(self, sequence: Sequence) -> None:
        """Counts fade even while nothing is added to them, so a bad stretch of text is forgotten."""
        for counts in self._own.get(sequence, {}).values():
            counts.decay(_OWN_DECAY)

    def chances(self, sequence: Sequence, groups: list[int]) -> list[float]:
        """For each draft token, the chance that it is accepted with all those before it.

        Its prior also follows the token before, so a sequence that does well tries depths at which others haven't.
        """
        own, rates = self._own.setdefault(sequence, defaultdict(_Counts)), list[float]()
        for group in groups:
            shared = self._shared[group].rate(_FIRST_RATE)
            rates.append(own[group].rate((shared + rates[-1]) / 2 if rates else shared))
        return [*accumulate(rates, operator.mul)]


_TIMINGS, _FEWEST_TIMINGS = 5, 2  # of one kind of step. The first may include a graph's capture
_TIMING_LIFE = 512  # in timed steps
_HOPED_COST = 0.05  # of one more draft token, as a share of a plain step, until that has been timed
_LEAST_GRAPH_SHARE = 0.4  # of an eager step's time, that its graph is expected to take
_FEW_KEYS = 8192  # in a step. Attention to fewer takes little of its time

Load = tuple[int, int]


def load_of(lengths: Collection[int]) -> Load:
    """Steps take about as long as each other if their rows, and their keys, are within the same powers of two."""
    return (len(lengths) - 1).bit_length(), (sum(lengths) // _FEW_KEYS).bit_length()


class StepTimes:
    """The seconds that a decode step takes at each depth, with its drafting. Depth 0 is a plain step.

    On the CPU a kind of step gets its graph only once it has been common. Until then it is credited with what the last
    graph has saved, or else it would never be chosen often enough.
    """

    def __init__(self) -> None:
        self._steps, self._graph_saving = 0, 0.0
        self._timings: defaultdict[tuple[Load, int, bool], deque[tuple[int, float]]]
        self._timings = defaultdict(lambda: deque(maxlen=_TIMINGS))

    def note(self, load: Load, depth: int, seconds: float, awaits_graph: bool = False) -> None:
        self._steps += 1
        self._timings[load, depth, awaits_graph].append((self._steps, seconds))
        if (before := self._median(load, depth, True)) and (after := self._median(load, depth, False)):
            self._graph_saving = before - after if after < before < math.inf else 0
            del self._timings[load, depth, True]

    def is_known(self, load: Load, depth: int) -> bool:
        return self._seconds(load, depth) is not None

    def costs(self, load: Load, depths: list[int]) -> dict[int, float]:
        """By depth, a step's time in plain steps. Empty until a plain one has been timed.

        A depth without recent timings is hoped to cost little more than the one before, so it is tried if it may pay.
        """
        if not (plain := self._seconds(load, 0)):
            return {}
        costs, before = {0: 1.0}, 0
        for depth in depths:
            seconds = self._seconds(load, depth)
            costs[depth] = seconds / plain if seconds else costs[before] + _HOPED_COST * (depth - before)
            before = depth
        return costs

    def _seconds(self, load: Load, depth: int) -> float | None:
        if eager := self._median(load, depth, True):
            return max(eager - self._graph_saving, eager * _LEAST_GRAPH_SHARE)
        return self._median(load, depth, False)

    def _median(self, load: Load, depth: int, awaits_graph: bool) -> float | None:
        timings = self._timings[load, depth, awaits_graph]
        recent = [seconds for step, seconds in timings if self._steps - step < _TIMING_LIFE]
        return median_low(recent) if len(recent) >= _FEWEST_TIMINGS else None


_MARGIN = 1.05  # by which drafts must promise to beat plain steps
_LEAST_CHANCE = 0.05  # of a draft token that is worth sampling
_PROBING_SHARE = 0.005  # of the time, that may be lost to drafts which aren't expected to pay

Groups = Mapping[Sequence, list[int]]  # for each sequence of a step, the confidence groups of the tokens it could draft


class DepthPolicy:
    """While drafts don't pay, nothing shows when they would again. So each plain step saves a little time up, and once
    that covers the expected loss it probes: it drafts as few tokens as could pay, until one is rejected.
    """

    def __init__(self, probes: bool) -> None:
        """A drafter whose drafts are judged without being verified needs no `probes`."""
        self.rates, self.times, self._probes = AcceptanceRates(), StepTimes(), probes
        self._saved, self._is_probing = 0.0, False

    def choose(self, groups: Groups, depths: list[int]) -> int:
        """One of `depths`, or 0. Call it once for each step."""
        for sequence in groups:
            self.rates.age(sequence)
        load = load_of([len(sequence.tokens) for sequence in groups])
        if not (costs := self.times.costs(load, depths)):
            return 0
        costs |= {depth: costs[depth] * _MARGIN for depth in depths}
        chances = [self.rates.chances(sequence, own) for sequence, own in groups.items()]
        tokens = {depth: 1 + fmean(sum(own[:depth]) for own in chances) for depth in costs}
        if best := max(costs, key=lambda depth: tokens[depth] / costs[depth]):
            # Depths are timed from the shallowest on, which loses the least if they turn out to be slow.
            return next(depth for depth in depths if depth == best or not self.times.is_known(load, depth))
        could_pay = (each for each in depths if 1 + fmean(min(each, len(own)) for own in chances) > costs[each])
        if not (self._probes and (probe := next(could_pay, 0))):
            return 0
        self._saved += _PROBING_SHARE
        self._is_probing |= self._saved >= costs[probe] - tokens[probe]
        return probe * self._is_probing

    def own_depth(self, sequence: Sequence, groups: list[int]) -> int:
        """The most draft tokens that this sequence should get. It gets one in any case, by which it is measured."""
        return max(sum(chance >= _LEAST_CHANCE for chance in self.rates.chances(sequence, groups)), 1)

    def note_draft(self, sequence: Sequence, groups: list[int], accepted: list[bool]) -> None:
        self.rates.note(sequence, groups, accepted)
        if not all(accepted):
            self._saved, self._is_probing = 0.0, False
