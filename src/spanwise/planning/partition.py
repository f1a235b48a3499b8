"""Splits a sequence of blocks into one contiguous range for each GPU: the most even split, or the fastest.

The first GPU has the non-block modules, so it may get no block. Every other gets one, unless the blocks only fit with a
GPU left out.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache

# cost(gpu, start, stop): the bytes or the time that a GPU needs for blocks[start:stop]; infinite if it mustn't.
Cost = Callable[[int, int, int], float]


def partition(blocks: int, capacities: Sequence[int], need: Cost) -> list[range]:
    """The ranges that minimise the highest `need / capacity`."""

    def fullness(gpu: int, start: int, stop: int) -> float:
        return need(gpu, start, stop) / max(capacities[gpu], 1)

    highest, runs = _best(blocks, len(capacities), 1, fullness, max, fullness)
    return runs if highest <= 1 else _best(blocks, len(capacities), 0, fullness, max, fullness)[1]


def fastest_partition(
    blocks: int, capacities: Sequence[int], need: Cost, time: Cost, fullest: float, overlap: bool
) -> list[range] | None:
    """The ranges that take the least time, with no `need / capacity` above `fullest`. None if there are none.

    The GPUs take turns, so their times add up, and equally fast ones are filled evenly. If they `overlap`, as a
    pipeline's do, the longest time counts.
    """

    def fullness(gpu: int, start: int, stop: int) -> float:
        return need(gpu, start, stop) / max(capacities[gpu], 1)

    def allowed(gpu: int, start: int, stop: int) -> float:
        return time(gpu, start, stop) if fullness(gpu, start, stop) <= fullest else math.inf

    total, runs = _best(blocks, len(capacities), 1, allowed, *((max, time) if overlap else (operator.add, fullness)))
    return runs if total < math.inf else None


def _best(
    blocks: int, gpus: int, least: int, cost: Cost, combine: Callable[[float, float], float], to_even_out: Cost
) -> tuple[float, list[range]]:
    """The lowest combined cost with `least` blocks on each GPU after the first, and its ranges."""
    if blocks < least * (last := gpus - 1):
        return math.inf, []

    @cache
    def best(gpu: int, start: int) -> tuple[float, float, tuple[int, ...]]:
        """For blocks[start:] on this GPU and the later ones: the cost, a tie-break, and the stops."""
        found = math.inf, math.inf, (blocks,) * (gpus - gpu)
        for stop in [blocks] if gpu == last else range(start + least * (gpu > 0), blocks - least * (last - gpu) + 1):
            if (own := cost(gpu, start, stop)) > found[0] or own == math.inf:
                break  # more blocks cost no less
            later, spread, stops = (0, 0, ()) if gpu == last else best(gpu + 1, stop)
            spread += to_even_out(gpu, start, stop) ** 2
            found = min(found, (combine(own, later), spread, (stop, *stops)))
        return found

    total, _, stops = best(0, 0)
    return total, [range(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
