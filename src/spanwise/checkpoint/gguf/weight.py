"""A weight of the original checkpoint, and how to get it back from a GGUF file's tensors. Nothing is read until then.

A quantized tensor is a row of blocks for each output. So its rows can be picked, reordered and joined as bytes, and it
stays quantized. Anything else is computed on floats.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from spanwise.checkpoint.gguf.header import TensorInfo, TensorType
from spanwise.checkpoint.source import Source
from spanwise.kernels.packed.blocks_decoders import BLOCK_TYPES
from spanwise.utils.indexing import rescaled, take

# Of the types that aren't quantized. Integers are for tables, such as each token's experts.
DTYPES: dict[TensorType, torch.dtype] = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
    GGMLQuantizationType.F64: torch.float64,
    GGMLQuantizationType.I64: torch.int64,
}


class Region(NamedTuple):
    """Some experts, rows or columns. Those of a quantized matrix's columns are whole blocks, as they are stored."""

    axis: int  # from the end
    indices: Tensor


class Reader(Protocol):
    def __call__(self, expert: int | None, region: Region | None = None, /) -> Tensor:
        """Floats, or the blocks as bytes of (..., rows, a row's size). Given a number, only that matrix of a stack."""


@dataclass(frozen=True, eq=False)
class Weight:
    shape: tuple[int, ...]
    type: TensorType
    read: Reader
    order: Tensor | None = None  # the input that each column of the blocks belongs to
    expanded_from: tuple[str, ...] = ()  # the quantized types that it was computed from
    # If it is joined of several quantized types: each matrix, with the rows that it holds. They are loaded instead.
    parts: tuple[tuple["Weight", Tensor], ...] = ()
    scales: "Weight | None" = None  # of (..., rows, 1). They multiply what the blocks hold
    floats_as_blocks: bool = False  # floats that are read as bytes, to share a packed layer with quantized weights

    @classmethod
    def stored(cls, source: Source, tensor: TensorInfo) -> "Weight":
        weight = cls(tensor.shape, tensor.type, partial(_read, source, tensor))
        return computed(torch.clone, weight) if weight.is_quantized and len(tensor.shape) < 2 else weight

    @classmethod
    def of_integers(cls, values: list[int]) -> "Weight":
        """For a tensor that the converter has moved to the metadata."""
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        return cls(tuple(tensor.shape), GGMLQuantizationType.I64, lambda _, region=None: within(tensor.clone(), region))

    @property
    def is_quantized(self) -> bool:
        return self.floats_as_blocks or self.type not in DTYPES

    @property
    def row_axis(self) -> int:
        """A bias has an element for each row of its matrix."""
        return max(len(self.shape) - 2, 0)

    @property
    def rows(self) -> int:
        return self.shape[self.row_axis]

    def floats(self) -> Tensor:
        data = self.read(None)
        if self.is_quantized:
            data = torch.from_numpy(dequantize(data.numpy(), GGMLQuantizationType(self.type)))
        values = data.float() if self.scales is None else data.float() * self.scales.floats()
        return values if self.order is None else values[..., self.order.argsort()]

    def scaled_by(self, scale: "Weight") -> "Weight":
        """`scale` has one number for each matrix, as NVFP4 has beside its blocks."""
        *stack, rows, _ = self.shape
        return replace(self, scales=computed(lambda each: each.view(*stack, 1, 1).expand(*stack, rows, 1), scale))

    def pick_rows(self, arrange: Callable[[Tensor], Tensor]) -> "Weight":
        """`arrange` takes the rows' numbers, and returns those to keep, in their new order and in any shape."""
        rows, axis = arrange(torch.arange(self.rows, device="cpu")).flatten(), self.row_axis - len(self.shape)
        picked = replace(self._with_rows(len(rows)), read=partial(_picked, self.read, Region(axis, rows)))
        picked = replace(picked, scales=self.scales and self.scales.pick_rows(arrange))
        if self.parts and len(rows) == self.rows:
            return replace(picked, parts=tuple((part, rows.argsort()[held]) for part, held in self.parts))
        return picked

    def reorder_columns(self, arrange: Callable[[Tensor], Tensor]) -> "Weight":
        """As `pick_rows`, but all must stay. Blocks can't be cut, so a quantized matrix reorders its inputs instead."""
        columns = arrange(torch.arange(self.shape[-1], device="cpu")).flatten()
        if self.is_quantized:
            return replace(self, order=columns.argsort()[slice(None) if self.order is None else self.order])
        return replace(self, read=partial(_picked, self.read, Region(-1, columns)), parts=())

    def unstack(self) -> list["Weight"]:
        """Each expert's matrix, which is read on its own."""

        def select(stack: Weight, expert: int) -> Weight:
            scales = stack.scales and select(stack.scales, expert)
            matrix = replace(stack, shape=stack.shape[1:], parts=(), scales=scales)
            return replace(matrix, read=lambda _, region=None: stack.read(expert, region))

        return [select(self, expert) for expert in range(self.shape[0])]

    def inputs_first(self) -> "Weight":
        """For a layer whose weight is (inputs, outputs). Its packed form is (outputs, inputs) like any other's."""
        if self.is_quantized or self.parts:
            return self

        def read(expert: int | None, region: Region | None = None) -> Tensor:
            turned = region and region._replace(axis={-1: -2, -2: -1}.get(region.axis, region.axis))
            return self.read(expert, turned).mT.contiguous()

        return replace(self, shape=(*self.shape[:-2], *self.shape[:-3:-1]), read=read)

    def _with_rows(self, rows: int) -> "Weight":
        return replace(self, shape=(*self.shape[: self.row_axis], rows, *self.shape[self.row_axis + 1 :]), parts=())


def of_one_layer(*weights: Weight) -> list[Weight]:
    """A layer is packed whole or not at all. So if any of its weights is quantized, its floats become blocks too."""

    def as_blocks(weight: Weight) -> Weight:
        kind = BLOCK_TYPES.get(weight.type.name)
        if weight.is_quantized or weight.expanded_from or not kind or weight.shape[-1] % kind.columns:
            return weight
        return replace(weight, read=lambda *where: weight.read(*where).view(torch.uint8), floats_as_blocks=True)

    return [*map(as_blocks, weights)] if any(each.is_quantized for each in weights) else [*weights]


def joined(*weights: Weight) -> Weight:
    """One's rows after another's. Blocks of different types don't make one matrix, so they stay its `parts`."""
    first, *_ = weights = tuple(of_one_layer(*weights))
    axis = first.row_axis - len(first.shape)
    scales = [each.scales for each in weights if each.scales]
    if any(each.type != first.type or each.order is not None for each in weights) or 0 < len(scales) < len(weights):
        whole = computed(lambda *values: torch.cat(values, axis), *weights)
        rows = torch.arange(whole.rows, device="cpu").split([each.rows for each in weights])
        can_stay = all(each.is_quantized and each.order is None for each in weights)
        return replace(whole, parts=tuple(zip(weights, rows, strict=True))) if can_stay else whole
    if len({each._with_rows(0).shape for each in weights}) > 1:
        raise ValueError("tensors that belong together have different shapes")
    return replace(
        first._with_rows(sum(each.rows for each in weights)),
        read=partial(_joined, weights, axis),
        scales=joined(*scales) if scales else None,
    )


def computed(function: Callable[..., Tensor], *weights: Weight) -> Weight:
    """A function of these weights in float32. It is first called on the meta device, for the result's shape."""

    def read(expert: int | None, region: Region | None = None) -> Tensor:
        result = function(*(each.floats() for each in weights))
        return within(result if expert is None else result[expert], region).contiguous()

    shape = function(*(torch.empty(each.shape, dtype=torch.float32, device="meta") for each in weights)).shape
    types = (name for each in weights for name in ((each.type.name,) if each.is_quantized else each.expanded_from))
    return Weight(tuple(shape), GGMLQuantizationType.F32, read, expanded_from=tuple(dict.fromkeys(types)))


def within(tensor: Tensor, region: Region | None) -> Tensor:
    return tensor if region is None else take(tensor, *region)


def _picked(read: Reader, picked: Region, expert: int | None, region: Region | None = None) -> Tensor:
    if region and region.axis == picked.axis:
        return read(expert, Region(region.axis, picked.indices[region.indices]))
    return read(expert, region).index_select(*picked)


def _joined(weights: tuple[Weight, ...], axis: int, expert: int | None, region: Region | None = None) -> Tensor:
    if not region or region.axis != axis:
        return torch.cat([each.read(expert, region) for each in weights], axis)
    (rows, places), pieces = region.indices.sort(), []
    for each in weights:
        pieces.append(each.read(expert, Region(axis, rows[rows < each.rows])))
        rows = rows[rows >= each.rows] - each.rows
    return take(torch.cat(pieces, axis), axis, places.argsort())


def _read(source: Source, tensor: TensorInfo, expert: int | None, region: Region | None = None) -> Tensor:
    """Only the tensor in hand takes memory. It is mapped only for as long as a region is copied from it."""
    shape = tensor.shape if expert is None else tensor.shape[1:]
    size = tensor.size if expert is None else tensor.size // tensor.shape[0]
    offset, path = tensor.offset + (expert or 0) * size, source.file(tensor.file)
    if path is None:
        raise FileNotFoundError(tensor.file)
    if path.stat().st_size < offset + size:
        raise OSError(f"{tensor.file} ends inside {tensor.name}")
    if region:
        data = torch.from_numpy(np.memmap(path, np.uint8, "c", offset, size))
    else:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.numpy().data) < size:
                raise OSError(f"{tensor.file} ends inside {tensor.name}")
    data = data.view(DTYPES[tensor.type]).view(shape) if tensor.type in DTYPES else data.view(*shape[:-1], -1)
    if region and region.axis == -1:
        common = math.gcd(shape[-1], data.shape[-1])
        region = Region(-1, rescaled(region.indices, shape[-1] // common, data.shape[-1] // common))
    return within(data, region).clone(memory_format=torch.contiguous_format) if region else data
