"""How the Triton kernel cuts a product into programs. It needs no Triton, so that work can be counted without it."""

import math
from typing import NamedTuple

import torch

from spanwise.kernels.packed.layout import Packing

MOST_EXPERTS = 1024  # in a stack, since a program looks at all of them at once to find its own
_LEAST_COLUMNS = 256  # in a split
_FOLDS = 4


class Tile(NamedTuple):
    """What a program multiplies in one step."""

    inputs: int
    rows: int
    columns: int
    warps: int
    stages: int  # steps whose loads are in flight
    per_processor: int  # programs that it takes to keep a multiprocessor busy
    folds: int = 1  # it has so many times fewer inputs and rows, and so many times the columns


class Tiling(NamedTuple):
    tile: Tile
    grid: tuple[int, int, int]  # tiles of inputs, tiles of rows, and splits of the columns
    steps: int  # in each split

    @property
    def splits(self) -> int:
        return self.grid[2]


# For 4-bit weights. A step takes 64 bytes of a row, so it has half the columns with 8 bits.
TILES = (
    Tile(8, 64, 128, warps=2, stages=4, per_processor=4),
    Tile(16, 64, 128, warps=2, stages=4, per_processor=4),
    Tile(32, 64, 128, warps=2, stages=3, per_processor=3),
    Tile(64, 128, 64, warps=4, stages=3, per_processor=2),
    Tile(128, 128, 64, warps=8, stages=3, per_processor=1),
)
FLOAT32_TILES = (  # which don't use the tensor cores
    Tile(16, 64, 32, warps=4, stages=3, per_processor=3),
    Tile(64, 64, 32, warps=8, stages=2, per_processor=2),
)


def tile_product(
    count: int, rows: int, columns: int, bits: int, dtype: torch.dtype, processors: int, experts: int = 0
) -> Tiling:
    """For `count` inputs, or as many pairs of a token and one of `experts`."""
    # A tile holds all of an expert's pairs unless it has twice the average, which isn't known without waiting.
    together = min(count, 2 * count // experts) if experts else count
    tiles = FLOAT32_TILES if dtype == torch.float32 else TILES
    tile = next((each for each in tiles if each.inputs >= together), tiles[-1])
    if bits > 4:
        tile = tile._replace(columns=min(tile.columns, 64))
    of_inputs = min(count, count // tile.inputs + experts) if experts else _ceil(count, tile.inputs)
    # One or two inputs leave most of a tile empty. Folding uses it to split the columns, with no second launch.
    would_split = 2 * _ceil(rows, tile.rows) <= tile.per_processor * processors
    if would_split and not experts and count * _FOLDS <= tile.inputs == TILES[0].inputs:
        tile = tile._replace(folds=1 if columns % (_FOLDS * tile.columns) else _FOLDS)
    of_rows, steps = _ceil(rows * tile.folds, tile.rows), _ceil(columns, tile.columns * tile.folds)
    to_fill_card = tile.per_processor * processors // (of_inputs * of_rows)
    splits = min(to_fill_card, columns // max(_LEAST_COLUMNS * tile.folds, count))  # sums of 4 bytes a weight at most
    each = _ceil(steps, max(splits, 1))
    return Tiling(tile, (of_inputs, of_rows, _ceil(steps, each)), each)


def run_of(packing: Packing, columns: int) -> int:
    """The columns of a tile whose scales are loaded together, or 0 if the kernel can't decode this packing.

    A run lies within one group, or has two whole ones. At best it is the 16 bytes of codes that a thread loads.
    """
    best = 128 // packing.bits
    has_two = 2 * packing.group == best and not columns % best and not packing.zeros
    run = math.gcd(best if has_two else packing.group, packing.super_group, best)
    return 0 if packing.code == "blocks" or (packing.high_bits and run < best) else run


def _ceil(total: int, size: int) -> int:
    return -(-total // size)
