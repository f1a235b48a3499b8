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
        owed: dict[str, list[float]] = defaultdict(list)
        tied: dict[str, list[int]] = {}
        modules, size = {}, 0
        steps = {
            (name, split.name): step_of(name, split, alignment)
            for name, proven in self.rules.items()
            for split in proven.rule.splits
        }
        ties = {key: split.tie for key in steps for split in self.rules[key[0]].rule.splits if split.name == key[1]}
        needy = {ties[key] for key in steps if self.rules[key[0]].returns is None}
        for name, proven in self.rules.items():
            all_bounds = []
            for split, weights in zip(proven.rule.splits, proven.weights, strict=True):
                parts = shares(name, split) if callable(shares) else shares
                size, step = len(parts), steps[name, split.name]
                least = int(split.tie in needy if split.tie else proven.returns is None)
                if split.tie:
                    step = math.lcm(*(steps[key] for key, tie in ties.items() if tie == split.tie))
                if (pieces := -(-split.units // step)) < least * size:
                    break
                if (bounds := tied.get(split.tie)) is None:
                    debts = owed[split.kind] = owed[split.kind] or [0.0] * size
                    counts = _apportion(pieces, weights / pieces, parts, debts, least)
                    bounds = [min(count * step, split.units) for count in accumulate(counts, initial=0)]
                    tied |= {split.tie: bounds} if split.tie else {}
                all_bounds.append(bounds)
            else:
                modules[name] = ModuleShard(rule=proven.number, returns=proven.returns, bounds=all_bounds)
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
