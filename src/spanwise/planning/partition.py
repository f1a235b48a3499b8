"""Splits a sequence of blocks into one contiguous run for each GPU, so that the fullest GPU is as empty as can be."""

from collections.abc import Callable, Sequence
from functools import cache

# need(gpu, start, stop): the bytes that a GPU needs to hold blocks[start:stop]. It never falls as the run grows.
Need = Callable[[int, int, int], int]


def partition(blocks: int, capacities: Sequence[int], need: Need) -> list[range]:
    """The runs that minimise the highest `need / capacity`.

    Every GPU after the first gets a block, as far as they go round. The first may have none: it has the glue.
    """
    last = min(len(capacities) - 1, blocks)

    def fullness(gpu: int, start: int, stop: int) -> float:
        return need(gpu, start, stop) / max(capacities[gpu], 1)

    @cache
    def best(gpu: int, start: int) -> tuple[float, float, tuple[int, ...]]:
        """For blocks[start:] on this GPU and the later ones: the highest fullness, a tie-break, and the stops."""
        if gpu == last:
            own = fullness(gpu, start, blocks)
            return own, own * own, (blocks,)
        choices = []
        for stop in range(start + (gpu > 0), blocks - (last - gpu) + 1):
            own = fullness(gpu, start, stop)
            highest, spread, stops = best(gpu + 1, stop)
            choices.append((max(own, highest), spread + own * own, (stop, *stops)))
        return min(choices)

    stops = [*best(0, 0)[2], *[blocks] * (len(capacities) - 1 - last)]
    return [range(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
