"""Searches for the cheapest changes that make a model fit. Each is planned as it will be when it is applied."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError
from spanwise.hardware.gpus import Gpu
from spanwise.planning.checks import check_layout
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.levers import ALL_ON_CPU, FREE, Lever, Step, levers
from spanwise.planning.plan import Remedy
from spanwise.planning.selection import fitting
from spanwise.planning.shortfall import remedy_text
from spanwise.planning.sizing import Sizer

_MOST = 6  # remedies to offer
_TRACES = 32  # after which smaller workloads are tried only as a last resort

Setting = dict[Lever, Step]


@dataclass(frozen=True)
class _Found:
    setting: Setting
    layout: Layout
    cost: float

    @property
    def new_gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for step in self.setting.values() for gpu in step.new_gpus)

    def beats(self, pulled: Sequence[Lever], cost: float) -> bool:
        """A shorter context doesn't beat the longer one that an 8-bit cache allows."""
        own, theirs = ({lever.option for lever in each} for each in (self.setting, pulled))
        is_shorter = "context" in own and "kv_cache" in theirs - own
        return self.setting.keys() <= set(pulled) and self.cost <= cost and not is_shorter


class RemedySearch:
    def __init__(self, sizer: Sizer, problem: PlacementProblem, machine: Sequence[Gpu]) -> None:
        """`problem` is the one that doesn't fit, with the options as the user gave them."""
        self._sizer, self._options, self._machine = sizer, problem.options, machine
        self._weights, self._is_on_cpu = problem.needs.host_weights.total, not problem.gpus
        self._reads_whole_prompts = not problem.needs.for_engine
        self._always: dict[str, Any] = {} if problem.options.device_map is None else {"device_map": None}
        if (limit := sizer.checkpoint.context_limit) and sizer.context(problem.options) > limit:
            self._always["context"] = limit
        every = levers(sizer, problem, machine)
        self._workload = [lever for lever in every if lever.is_workload]
        self._bases = sorted(_combinations([lever for lever in every if not lever.is_workload]), key=_least_cost)
        self._least_work = {lever.option: lever for lever in self._workload}.values()  # no pictures, rather than few
        self._tried: dict[frozenset[Step], Layout | None] = {}

    def remedies(self) -> tuple[Remedy, ...]:
        """The cheapest first. There is one on the machine as it is, unless no combination of the levers fits there."""
        found = self._by_cost()
        if all(each.new_gpus for each in found):
            found += self._last_resort(buys=False) or ([] if found else self._last_resort(buys=True))
        return tuple(map(self._remedy, _worth_offering(found)))

    def _by_cost(self) -> list[_Found]:
        """Try the combinations from the cheapest on, with at most two changes to the workload.

        Each of those may take traces. So three changes or more include one only until something fits this machine.
        """
        found: list[_Found] = []
        smaller = [each for each in _combinations(self._workload) if len(each) <= 2]
        for pulled in sorted((base + each for base in self._bases for each in smaller), key=_least_cost):
            least, base = _least_cost(pulled), [lever for lever in pulled if not lever.is_workload]
            if sum(each.cost <= least for each in found) >= _MOST:
                break
            if any(each.beats(pulled, least) for each in found):
                continue
            if len(base) < len(pulled):
                is_needless = len(pulled) > 2 and any(not each.new_gpus for each in found)
                is_spent = is_needless or self._sizer.traces > _TRACES
                if is_spent or _buys(base) or not self._layout(_utmost([*base, *self._least_work])):
                    continue
            found += self._mildest(pulled)
        return found

    def _last_resort(self, buys: bool) -> list[_Found]:
        """Start from the least work that there can be. What doesn't fit with that fits with no other."""
        floors = ([*base, *self._least_work] for base in self._bases if _buys(base) == buys)
        return next(filter(None, map(self._mildest, floors)), [])

    def _mildest(self, pulled: Sequence[Lever]) -> list[_Found]:
        """Pull the levers all the way, and if that fits, ease each as far as it still does."""
        setting = next(filter(self._layout, self._starts(pulled)), None)
        if setting is None:
            return []
        for lever in sorted(pulled, key=lambda lever: -lever.steps[-1].cost):
            without = {other: step for other, step in setting.items() if other is not lever}
            milder = [{**without, lever: step} for step in lever.steps[: lever.steps.index(setting[lever])]]
            choices = [*[without] * lever.is_workload, *milder, setting]
            setting = choices[
                bisect_left(choices, True, hi=len(choices) - 1, key=lambda each: bool(self._layout(each)))
            ]
        layout = self._layout(setting)
        assert layout
        on_cpu = 0 if self._is_on_cpu else ALL_ON_CPU * layout.cpu_weights / self._weights
        return [_Found(setting, layout, sum(step.cost for step in setting.values()) + on_cpu)]

    def _starts(self, pulled: Sequence[Lever]) -> Iterator[Setting]:
        """With pictures, a shorter context may take more memory, as the tower's share is then a guess."""
        utmost = _utmost(pulled)
        context = next((lever for lever in pulled if lever.option == "context"), None)
        if context and self._reads_whole_prompts and self._sizer.images(self._applied(utmost)):
            powers = (step for step in context.steps if step.options["context"].bit_count() == 1)
            yield from (utmost | {context: step} for step in powers)
        yield utmost

    def _changes(self, setting: Setting) -> dict[str, Any]:
        return self._always | {name: value for step in setting.values() for name, value in step.options.items()}

    def _applied(self, setting: Setting) -> LoadOptions:
        return self._options.updated(**self._changes(setting))

    def _layout(self, setting: Setting) -> Layout | None:
        """None if the model doesn't fit, or the setting brings another error."""
        if (key := frozenset(setting.values())) not in self._tried:
            options, new = self._applied(setting), [gpu for step in key for gpu in step.new_gpus]
            try:
                placed = (
                    self._sizer.on_cpu(options)
                    if self._is_on_cpu
                    else fitting(self._sizer, options, [*self._machine, *new])
                )
                findings = list(check_layout(self._sizer.checkpoint, *placed)) if placed else []
            except SpanwiseError:
                placed, findings = None, []
            self._tried[key] = placed[1] if placed and all(each.severity != "error" for each in findings) else None
        return self._tried[key]

    def _remedy(self, found: _Found) -> Remedy:
        changes, cards = self._changes(found.setting), tuple(gpu.name for gpu in found.new_gpus)
        images, offloaded = self._sizer.images(self._applied(found.setting)), found.layout.cpu_weights
        return Remedy(remedy_text(changes, cards, images, 0 if self._is_on_cpu else offloaded), changes, cards)


def _worth_offering(found: Sequence[_Found]) -> list[_Found]:
    """The cheapest few, with one that needs no new GPU if there is one. Nothing is to be bought if one is free."""
    best: list[_Found] = []
    for each in sorted(found, key=lambda each: (each.cost, len(each.setting))):
        is_needless = each.new_gpus and best and best[0].cost <= FREE
        if not (is_needless or any(other.beats([*each.setting], each.cost) for other in best)):
            best.append(each)
    cheapest_here = next((each for each in best if not each.new_gpus), None)
    return [each for at, each in enumerate(best) if at < _MOST or each is cheapest_here]


def _combinations(choices: Sequence[Lever]) -> list[tuple[Lever, ...]]:
    """Every set of these with at most one lever for each option, the empty one too."""
    options = dict.fromkeys(lever.option for lever in choices)
    groups = ([None, *(lever for lever in choices if lever.option == option)] for option in options)
    return [tuple(filter(None, picked)) for picked in itertools.product(*groups)]


def _least_cost(pulled: Sequence[Lever]) -> float:
    return sum(lever.steps[0].cost for lever in pulled)


def _utmost(pulled: Sequence[Lever]) -> Setting:
    return {lever: lever.steps[-1] for lever in pulled}


def _buys(pulled: Sequence[Lever]) -> bool:
    return any(lever.steps[0].new_gpus for lever in pulled)
