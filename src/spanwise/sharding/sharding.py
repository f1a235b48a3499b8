"""A model's proven rules, and the division of their units among ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from spanwise.sharding.rule import Rule, Split
from spanwise.sharding.shard import ModuleShard, Shard
from spanwise.utils.dotted_names import join

# For a tensor's name and one of its dimensions, the number of rows or columns that its packing keeps together.
Alignment = Callable[[str, int], int]


class Proven(NamedTuple):
    rule: Rule
    number: int  # among its module's candidates
    returns: int | None  # as in `ModuleShard`
    weights: tuple[int, ...]  # how many each split cuts

    def weights_of(self, split: Split) -> int:
        return self.weights[self.rule.splits.index(split)]


@dataclass(frozen=True)
class Sharding:
    rules: Mapping[str, Proven]  # by their modules' names, in the order in which those run
    replicated: Mapping[str, str]  # the decoder's large modules that every rank has whole, each with the reason
    fraction: float  # of the weights of the decoder's blocks that are cut

    def divide(
        self,
        shares: Sequence[float] | Callable[[str, Split], Sequence[float]],
        alignment: Alignment = lambda name, dim: 1,
    ) -> list[Shard]:
        """Each rank's shard, with about its share of each kind of unit. Shares may depend on the module and the split.

        What a rank gets too much or too little in one layer is made up for in the next. A module is left out, and so
        replicated, if it needs a unit on every rank and hasn't enough.
        """
        splits = [(name, split) for name, proven in self.rules.items() for split in proven.rule.splits]
        parts = {(name, split.name): shares(name, split) if callable(shares) else shares for name, split in splits}
        size = max(map(len, parts.values()), default=0) if callable(shares) else len(shares)
        together = defaultdict(list)  # the splits that get the same ranges
        for name, split in splits:
            together[split.tie or (name, split.name)].append((name, split))
        owed: dict[str, list[float]] = defaultdict(lambda: [0.0] * size)
        bounds: dict[tuple[str, str], list[int]] = {}
        for members in together.values():
            (first, split), rules = members[0], [self.rules[name] for name, _ in members]
            step = math.lcm(*(step_of(*member, alignment) for member in members))
            pieces, least = -(-split.units // step), int(any(proven.returns is None for proven in rules))
            if pieces >= least * size:
                weights = sum(self.rules[name].weights_of(each) for name, each in members)
                counts = _apportion(pieces, weights / pieces, parts[first, split.name], owed[split.kind], least)
                ends = [min(count * step, split.units) for count in accumulate(counts, initial=0)]
                bounds |= {(name, each.name): ends for name, each in members}
        modules = {
            name: ModuleShard(rule=number, returns=returns, bounds=[bounds[name, each.name] for each in rule.splits])
            for name, (rule, number, returns, _) in self.rules.items()
            if all((name, each.name) in bounds for each in rule.splits)
        }
        return [Shard(rank=rank, modules=modules) for rank in range(size)]


def step_of(name: str, split: Split, alignment: Alignment) -> int:
    """The fewest units that can be taken from the module `name` without parting what is packed together."""
    step = 1
    for tensor, cut in split.cuts.items():
        together = alignment(join(name, tensor), cut.dim)
        if any(offset % together for offset in accumulate(size for size, _ in cut.sections[:-1])):
            return split.units
        step = math.lcm(step, *(together // math.gcd(together, width) for _, width in cut.sections))
    return min(step, split.units)


def _apportion(pieces: int, weight: float, shares: Sequence[float], debts: list[float], least: int) -> list[int]:
    """Give each piece to the rank that is owed most, and leave in `debts` the weights that each is still owed."""
    due = [debt / weight + pieces * share / sum(shares) for debt, share in zip(debts, shares, strict=True)]
    counts, ranks = [max(least, math.floor(each)) for each in due], range(len(due))
    while sum(counts) < pieces:
        counts[max(ranks, key=lambda rank: (shares[rank] > 0, due[rank] - counts[rank]))] += 1
    while sum(counts) > pieces:
        counts[min((rank for rank in ranks if counts[rank] > least), key=lambda rank: due[rank] - counts[rank])] -= 1
    debts[:] = [(each - count) * weight for each, count in zip(due, counts, strict=True)]
    return counts
