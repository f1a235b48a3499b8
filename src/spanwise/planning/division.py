"""Which blocks each GPU gets: what `partition` is asked to even out, and where it may not cut."""

import math
from collections.abc import Sequence
from functools import cache

from spanwise.machine.gpus import Gpu
from spanwise.planning.demand import Demand
from spanwise.planning.footprint import Tally
from spanwise.planning.partition import partition

_ROOMY = 8  # contexts


class Division:
    def __init__(self, demand: Demand, gpus: Sequence[Gpu], room: Sequence[int], context: int, count: int) -> None:
        """Of the first `count` blocks."""
        self._demand, self._gpus, self._room, self._context = demand, gpus, room, context
        stack = demand.seams.stack if demand.seams else ()
        # The stack that a pipeline cuts comes last, so that any others are in its first stage.
        self._order = [*(block for block in range(count) if block not in stack), *stack]
        self._stack_start = count - len(stack)
        self._cuts = {self._stack_start + cut for cut in demand.seams.cuts} if demand.seams else set()
        self._needs = cache(self._needs_from)

    def shares(self) -> list[list[int]]:
        """Evens out memory, or in a pipeline with room to spare, work: it goes at the pace of its slowest stage."""
        count = len(self._order)
        runs = partition(count, self._room, self._work) if self._demand.seams else []
        if not runs or math.inf in (self._work(gpu, run.start, run.stop) for gpu, run in enumerate(runs)):
            runs = partition(count, self._room, self._memory)
        return [self._order[run.start : run.stop] for run in runs]

    def _memory(self, gpu: int, start: int, stop: int, contexts: int = 1) -> float:
        if gpu and self._gpus[gpu].stage != self._gpus[gpu - 1].stage and start not in self._cuts:
            return math.inf
        rest, one_cache = self._needs(gpu, start)[stop - start]
        return rest + contexts * one_cache

    def _work(self, gpu: int, start: int, stop: int) -> float:
        """The weights that each token reads. How fast a GPU is isn't known, so its memory stands for that."""
        if self._memory(gpu, start, stop, _ROOMY) > self._room[gpu]:
            return math.inf
        own = sum(self._demand.weights.blocks[block] for block in self._order[max(start, self._stack_start) : stop])
        return own + (self._demand.head_size if gpu == 0 else 0)

    def _needs_from(self, gpu: int, start: int) -> list[tuple[int, int]]:
        """For each number of blocks from `start`: all but the cache, and the cache."""
        demand = self._demand
        tally = Tally(demand.workload.footprint(self._context, self._gpus[gpu].capability), home=gpu == 0)
        held = demand.weights.glue if gpu == 0 else 0
        needs = [(held + demand.peak(tally), tally.cache)]
        for block in self._order[start:]:
            held += demand.weights.blocks[block]
            tally.add(block)
            needs.append((held + demand.peak(tally), tally.cache))
        return needs
