"""The depth of drafts, against a model of a card and a text, with no clock."""

import math
import random
from itertools import takewhile

import pytest

from spanwise.engine.sequence import Sequence
from spanwise.worker.speculation.depth import DepthPolicy, load_of

DEPTHS, GROUPS = [1, 2, 3, 4, 7], [*range(7)]


class Decoding:
    """A step takes 1, and `cost` more for each draft token."""

    def __init__(self, cost, rows=1):
        self.cost, self.policy, self.chance = cost, DepthPolicy(probes=True), random.Random(0)
        self.sequences, self.depths = [Sequence(number, [0], 10**6) for number in range(rows)], []

    def speedup(self, steps, *rates):
        """Over plain steps, with this acceptance rate for each sequence."""
        tokens, seconds = 0, 0
        for _ in range(steps):
            self.depths.append(depth := self.policy.choose(dict.fromkeys(self.sequences, GROUPS), DEPTHS))
            for sequence, rate in zip(self.sequences, rates, strict=True):
                own = min(depth, self.policy.own_depth(sequence, GROUPS))
                accepted = [self.chance.random() < rate for _ in range(own)]
                self.policy.note_draft(sequence, GROUPS, accepted)
                tokens += 1 + sum(takewhile(bool, accepted))
            self.policy.times.note(load_of([1] * len(rates)), depth, 1 + self.cost * depth)
            seconds += 1 + self.cost * depth
        return tokens / len(rates) / seconds


def best_speedup(rate, cost):
    return max(sum(rate**at for at in range(1 + depth)) / (1 + cost * depth) for depth in [0, *DEPTHS])


@pytest.mark.parametrize("cost", [0.05, 0.15, 0.5, 1.5])
@pytest.mark.parametrize("rate", [0, 0.3, 0.6, 0.8, 1])
def test_it_comes_close_to_the_best_fixed_depth(rate, cost):
    best = best_speedup(rate, cost)
    assert Decoding(cost).speedup(2000, rate) > (0.99 if cost < 1 and best == 1 else 0.95) * best


def test_it_comes_back_after_a_bad_stretch():
    decoding = Decoding(0.15)
    decoding.speedup(1500, 0)
    assert sum(map(bool, decoding.depths[-500:])) < 15
    decoding.speedup(150, 0.9)
    assert decoding.speedup(100, 0.9) > 0.9 * best_speedup(0.9, 0.15)


def test_a_depth_that_was_slow_once_is_tried_again():
    decoding = Decoding(2)
    decoding.speedup(100, 1)
    decoding.cost = 0.05
    decoding.speedup(600, 1)
    assert decoding.depths[-1] == 7


def test_each_sequence_has_its_own_depth():
    decoding = Decoding(0.05, rows=2)
    decoding.speedup(60, 1, 0.1)
    copying, writing = (decoding.policy.own_depth(sequence, GROUPS) for sequence in decoding.sequences)
    assert (decoding.depths[-1], copying, writing <= 2) == (7, 7, True)


def test_a_step_that_awaits_its_graph_is_credited_with_what_another_graph_saved():
    times = DepthPolicy(probes=True).times
    for depth, seconds in [(0, 30), (3, 40)] * 2:
        times.note((0, 0), depth, seconds, awaits_graph=True)
    assert times.costs((0, 0), [3])[3] == 40 / 30
    for seconds in (300, 14):  # the first has the capture
        times.note((0, 0), 0, seconds)
    assert times.costs((0, 0), [3])[3] == 24 / 14


def test_a_depth_that_fails_rules_out_the_deeper_ones():
    times = DepthPolicy(probes=True).times
    for depth, seconds in [(0, 2), (1, 3), (3, math.inf)] * 2:
        times.note((0, 0), depth, seconds)
    assert times.costs((0, 0), DEPTHS) == {0: 1, 1: 1.5, 2: 1.55, 3: math.inf, 4: math.inf, 7: math.inf}
