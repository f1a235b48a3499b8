"""Some experts, rows or columns of a stored matrix, still packed. No code or scale changes.

Dimensions count from the end: a matrix is (rows, columns), and a stack (experts, rows, columns).
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels.packed.blocks_decoders import BLOCK_TYPES
from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.quantization.formats.base import COLUMNS, EXPERTS, ROWS, StoredMatrix, Tensors
from spanwise.quantization.recipe import Part
from spanwise.quantization.rounding import round_into
from spanwise.utils.indexing import places_in, rescaled, take

_FEWEST_COLUMNS = 32  # that a word of the fifth bits serves, and that the GPU's kernels load at once


def kept_together(packing: Packing, dim: int) -> int:
    """The rows or columns that can't be parted, in the order in which they are stored."""
    if dim != COLUMNS:
        return packing.block_rows if dim == ROWS else 1
    kind = BLOCK_TYPES.get(packing.block_type)
    in_file = 64 if packing.super_dtype and packing.code == "fp4" else 1  # GGUF has NVFP4's groups in fours
    return math.lcm(_FEWEST_COLUMNS, packing.group or 1, packing.super_group or 1, kind.columns if kind else 1, in_file)


def inputs_kept_together(part: Part) -> int:
    """The fewest consecutive inputs that fill whole blocks of columns. With act-order, that is all of them."""
    block, width = kept_together(part.packing, COLUMNS), part.shape[COLUMNS]
    if not part.packing.reordered:
        return block
    if not part.sources or (order := part.sources[0].order) is None or width % block:
        return width
    sizes = (size for size in range(block, width, block) if width % size == 0)
    return next((size for size in sizes if not (order.view(-1, block) // size).diff().any()), width)


def input_order(matrix: StoredMatrix, tensors: Tensors) -> Tensor:
    """The input that each column of a reordered matrix belongs to."""
    return tensors[matrix.parts["groups"]].long().argsort(stable=True) if matrix.order is None else matrix.order


def slice_part(part: Part, dim: int, index: Tensor, tensors: Tensors, device: torch.device) -> Part:
    """These experts, outputs or inputs, in this order. What `--quantize` has yet to round is rounded on `device`."""
    first, packing, order = part.sources[0], part.packing, None
    if dim == EXPERTS and len(first.shape) == 2:
        sources = [part.sources[expert] for expert in index.tolist()]
        return Part(packing, _resized(part.shape, dim, len(index)), sources)
    if dim == COLUMNS and packing.reordered:
        places = places_in(index, part.shape[dim])[input_order(first, tensors)]
        index, order = (places >= 0).nonzero().flatten(), places[places >= 0].int()
        order = order if (order.diff() < 0).any() else None
        packing = replace(packing, reordered=order is not None)
    _require_whole_blocks(first.name, index, kept_together(packing, dim), part.shape[dim])
    shape, cut = _resized(part.shape, dim, len(index)), _Cut(first, part.packing, dim, index, order, device)
    return Part(packing, shape, [_Slice(first.name, shape, packing, first.parts, cut.read)])


def slice_packed(matrix: Packed, dim: int, index: Tensor) -> Packed:
    """Of whole blocks. Columns are counted as they are stored, and come without an order."""
    packing = matrix.packing
    if dim == EXPERTS:
        return matrix.map(lambda tensor: take(tensor, 0, index))
    if dim == ROWS:
        ratios = [(1, 1), *[(packing.block_rows, 1)] * 4]
    else:
        kind, each = BLOCK_TYPES.get(packing.block_type), 1 + packing.mins
        codes = (kind.columns, kind.size) if kind else (8, packing.bits)
        ratios = [codes, (packing.group, each), (packing.group, 1), (8, packing.high_bits), (packing.super_group, each)]
    planes = [
        plane if plane is None or not ratio[0] else take(plane, dim, rescaled(index, *ratio))
        for plane, ratio in zip(matrix.planes, ratios, strict=True)
    ]
    return Packed.of(packing, planes, matrix.order if dim == ROWS else None)


class _Slice(StoredMatrix):
    def read(self, tensors: Tensors) -> Any:
        """Its `decode` chooses what to read of the tensors."""
        return self.decode(self, tensors)


@dataclass(frozen=True, eq=False)
class _Cut:
    whole: StoredMatrix
    packing: Packing  # of the whole matrix in the model
    dim: int
    index: Tensor
    order: Tensor | None  # of a slice of the columns
    device: torch.device

    def read(self, matrix: StoredMatrix, tensors: Tensors) -> Any:
        value = self.whole.crop(self.whole, tensors, self.dim, self.index) if self.whole.crop else None
        if value is None or (isinstance(value, Tensor) and self._rounds_whole_rows):
            value = self._from_whole(self.whole.read(tensors))
        if isinstance(value, Packed) and self.dim == COLUMNS:
            return value._replace(packing=matrix.packing, order=self.order)
        return value

    @property
    def _rounds_whole_rows(self) -> bool:
        """A scale for each row depends on the other ranks' columns too."""
        return self.dim == COLUMNS and not self.packing.group

    def _from_whole(self, value: Packed | Tensor) -> Packed | Tensor:
        if isinstance(value, Packed):
            return slice_packed(value, self.dim, self.index)
        if not self._rounds_whole_rows:
            return take(value, self.dim, self.index)
        rounded = self.packing.empty(tuple(value.shape), torch.device("cpu"))
        round_into(rounded, value, self.device)
        return slice_packed(rounded, self.dim, self.index)


def _resized(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return tuple(size if axis == dim else each for axis, each in enumerate(shape, -len(shape)))


def _require_whole_blocks(name: str, index: Tensor, block: int, size: int) -> None:
    whole = rescaled(index, block, block)
    if not torch.equal(whole[whole < size], index):
        raise ValueError(f"the shard of {name} doesn't end with its blocks of {block}")
