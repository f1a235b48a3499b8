"""Splits a sequence of blocks into one contiguous range for each GPU, so that the fullest GPU is as empty as can be."""

from collections.abc import Callable, Sequence
from functools import cache

# need(gpu, start, stop): the bytes that a GPU needs to hold blocks[start:stop]; infinite if it mustn't.
Need = Callable[[int, int, int], float]


def partition(blocks: int, capacities: Sequence[int], need: Need) -> list[range]:
    """The ranges that minimise the highest `need / capacity`.

    The first GPU has the non-block modules, so it may get no block. Every other gets one, unless the blocks only fit
    with a GPU left out.
    """
    last = len(capacities) - 1

    @cache
    def best(gpu: int, start: int, least: int) -> tuple[float, float, tuple[int, ...]]:
        """For blocks[start:] on this GPU and the later ones: the highest fullness, a tie-break, and the stops."""
        choices = []
        for stop in [blocks] if gpu == last else range(start + least * (gpu > 0), blocks - least * (last - gpu) + 1):
            own = need(gpu, start, stop) / max(capacities[gpu], 1)
            highest, spread, stops = (0, 0, ()) if gpu == last else best(gpu + 1, stop, least)
            choices.append((max(own, highest), spread + own * own, (stop, *stops)))
        return min(choices)

    fits_using_all = blocks >= last and best(0, 0, 1)[0] <= 1
    stops = best(0, 0, 1 if fits_using_all else 0)[2]
    return [range(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
