"""How a quantized matrix is held in memory, whatever format it came from: as a few tensors, called planes.

A weight is `(code - zero point) * scale - min`. Its scale and min may in turn be multiples of a super-block's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from spanwise.kernels.packed.blocks_decoders import BLOCK_TYPES

# The floats are E4M3 and E2M1. "iq4" numbers one of IQ4_VALUES. With "blocks", rows are as a GGUF file has them.
Code = Literal["uint4", "uint5", "uint6", "int8", "fp8", "fp4", "iq4", "blocks"]
PLANES = ("codes", "scales", "zeros", "high", "super_scales")  # those of `Packed`'s tensors that have rows
UINT4_ZERO = 8  # the zero point where none is stored
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Small floats are decoded by putting their bits into a float16's, which on a CPU is ten times as fast as PyTorch's own
# conversion. For each: the shift from a signed byte, the bits to keep, and how many times too small the result is.
_AS_FLOAT16 = {"fp8": (7, ~0x4000, 2**8), "fp4": (5, ~0x7000, 2**14)}


@dataclass(frozen=True)
class Packing:
    code: Code
    group: int = 0  # the columns that share a scale; 0 for a whole row. The last group may be shorter
    # Beside the floats of 16 and 32 bits: uint8 for powers of two, as float32's exponent; and under super-scales, int8
    # for integers, or float8_e4m3fn, which is held as uint8.
    scale_dtype: torch.dtype = torch.bfloat16
    block_rows: int = 1  # the rows that share a scale
    zeros: bool = False  # each scale has a zero point
    reordered: bool = False  # the columns are not in the inputs' order, as with GPTQ's act-order
    mins: bool = False  # each scale is followed by a min, and so is each super-scale
    super_dtype: torch.dtype | None = None  # of the super-scales, if there are any. They multiply the scales
    super_group: int = 0  # the columns that share a super-scale; 0 for a whole row
    block_type: str = ""  # for "blocks", one of BLOCK_TYPES. Those have their scales in them, so `scales` is empty

    @property
    def bits(self) -> int:
        """Of a weight in the plane `codes`."""
        return 8 if self.code in ("int8", "fp8") else 4

    @property
    def high_bits(self) -> int:
        """Of a weight in the plane `high`."""
        return {"uint5": 1, "uint6": 2}.get(self.code, 0)

    @property
    def zero(self) -> int:
        """The zero point where none is stored."""
        return UINT4_ZERO << self.high_bits if self.code.startswith("uint") and not self.mins else 0

    @cached_property
    def name(self) -> str:
        """All its fields in a string, which a PyTorch op can take. `named` reads it."""
        return ",".join(str(getattr(self, field)) for field in self.__dataclass_fields__)

    @staticmethod
    @cache
    def named(name: str) -> "Packing":
        def value(word: str) -> Any:
            if word.startswith("torch."):
                return getattr(torch, word.removeprefix("torch."))
            return int(word) if word.isdigit() else {"True": True, "False": False, "None": None}.get(word, word)

        return Packing(*map(value, name.split(",")))

    def empty(self, shape: tuple[int, ...], device: torch.device) -> "Packed":
        """Room for a matrix of (outputs, inputs), or for a stack of (experts, outputs, inputs)."""
        *stack, rows, columns = shape

        def new(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty(*stack, *shape, dtype=dtype, device=device)

        def for_groups(group: int, dtype: torch.dtype) -> Tensor:
            groups = -(-rows // self.block_rows), -(-columns // (group or columns)) * (1 + self.mins)
            return new(groups, torch.uint8 if dtype == torch.float8_e4m3fn else dtype)

        order = new((columns,), torch.int32) if self.reordered else None
        if kind := BLOCK_TYPES.get(self.block_type):
            blocks = new((rows, columns // kind.columns * kind.size), torch.uint8)
            return Packed(self, blocks, new((rows, 0), self.scale_dtype), order=order)
        return Packed(
            self,
            new((rows, columns * self.bits // 8), torch.uint8),
            for_groups(self.group, self.scale_dtype),
            for_groups(self.group, torch.int8) if self.zeros else None,
            order,
            high=new((rows, columns * self.high_bits // 8), torch.uint8) if self.high_bits else None,
            super_scales=for_groups(self.super_group, self.super_dtype) if self.super_dtype else None,
        )


class Packed(NamedTuple):
    """A quantized matrix, or a stack of them."""

    packing: Packing
    # Bytes, as (rows, columns), with the first of two 4-bit codes in the low half. `in_tiles` has another layout.
    codes: Tensor
    scales: Tensor  # (blocks of rows, groups)
    zeros: Tensor | None = None
    order: Tensor | None = None  # the input that each column belongs to
    table: Tensor | None = None  # the scales as a fast kernel wants them
    # The bits above the fourth. A 32-bit word of them serves four words of codes that have 5 bits, or two that have 6,
    # nibble by nibble: `word >> n * high_bits` has those of the nth word of codes at the bottom of its nibbles.
    high: Tensor | None = None
    super_scales: Tensor | None = None  # (rows, super-groups)

    @classmethod
    def of(cls, packing: Packing, planes: Sequence[Any], order: Tensor | None = None) -> "Packed":
        return cls(packing, **dict(zip(PLANES, planes, strict=True)), order=order)

    @property
    def planes(self) -> list[Tensor | None]:
        return [self.codes, self.scales, self.zeros, self.high, self.super_scales]

    @property
    def tile_rows(self) -> int:
        """0 unless the codes are in tiles."""
        return 2 * self.codes.shape[-1] if self.codes.dim() > self.scales.dim() else 0

    @property
    def rows(self) -> int:
        return self.codes.shape[-3] * self.tile_rows if self.tile_rows else self.codes.shape[-2]

    @property
    def columns(self) -> int:
        if kind := BLOCK_TYPES.get(self.packing.block_type):
            return self.codes.shape[-1] // kind.size * kind.columns
        return self.codes.shape[-2] if self.tile_rows else self.codes.shape[-1] * 8 // self.packing.bits

    @property
    def group(self) -> int:
        return self.packing.group or self.columns

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        optional = (None if tensor is None else change(tensor) for tensor in self[3:])
        return Packed(self.packing, change(self.codes), change(self.scales), *optional)

    def select(self, experts: int | Tensor) -> "Packed":
        """One matrix of a stack, as a view, or copies of several."""
        return self.map(lambda tensor: tensor[experts])

    def narrow(self, start: int, stop: int) -> "Packed":
        """Some rows. They must begin and end with a block of scales, and with a tile."""
        tile, block = self.tile_rows, self.packing.block_rows
        codes = self.codes[..., start // tile : stop // tile, :, :] if tile else self.codes[..., start:stop, :]
        blocks = ..., slice(start // block, -(-stop // block)), slice(None)
        others = (None if plane is None else plane[blocks] for plane in self.planes[1:])
        return Packed.of(self.packing, [codes, *others], self.order)

    def take(self, rows: Tensor) -> "Packed":
        """Copies of some rows of one matrix, each with scales of its own."""
        if tile := self.tile_rows:
            both = self.codes[rows // tile, :, rows % (tile // 2)]
            codes = join_nibbles(torch.where(rows[:, None] % tile < tile // 2, both & 15, both >> 4))
        else:
            codes = self.codes.index_select(0, rows)
        packing, blocks = self.packing, rows
        if packing.block_rows > 1:
            packing, blocks = replace(packing, block_rows=1), rows // packing.block_rows
        others = (None if plane is None else plane.index_select(0, blocks) for plane in self.planes[1:])
        return Packed.of(packing, [codes, *others], self.order)

    def unpacked_codes(self) -> Tensor:
        """One byte for each weight."""
        if self.tile_rows:
            return torch.cat((self.codes & 15, self.codes >> 4), -1).mT.flatten(-3, -2)
        codes = split_nibbles(self.codes) if self.packing.bits == 4 else self.codes
        if self.high is not None:
            bits, nibbles = self.packing.high_bits, split_nibbles(self.high).view(torch.int64)
            for word, octets in enumerate(codes.view(torch.int64).unflatten(-1, (-1, 4 // bits)).unbind(-1)):
                octets |= nibbles << 4 - word * bits & 0x1010101010101010 * (2**bits - 1)
        return codes

    def in_rows(self) -> "Packed":
        """Without tiles."""
        return self._replace(codes=join_nibbles(self.unpacked_codes()).contiguous()) if self.tile_rows else self

    def in_column_order(self, inputs: Tensor) -> Tensor:
        return inputs if self.order is None else inputs.index_select(-1, self.order)

    def expand(self, dtype: torch.dtype) -> Tensor:
        """The weights, with their columns still in `order`. Each is rounded only once."""
        if kind := BLOCK_TYPES.get(self.packing.block_type):
            return kind.expand(self.codes, dtype)
        values, (scales, mins), zeros = self._values(dtype), self.scales_and_mins(), self.zeros
        if self.packing.code in _AS_FLOAT16:
            scales = (scales.float() if scales.dtype == torch.float16 else scales) * _AS_FLOAT16[self.packing.code][2]
        if (block := self.packing.block_rows) > 1:
            scales = scales.repeat_interleave(block, -2)[..., : self.rows, :]
        whole = self.columns // self.group
        parts = [(values[..., : whole * self.group].unflatten(-1, (whole, self.group)), slice(whole))]
        if self.columns % self.group:
            parts.append((values[..., None, whole * self.group :], slice(whole, None)))
        for part, groups in parts:
            if zeros is not None or self.packing.zero:
                part.sub_(self.packing.zero if zeros is None else zeros[..., groups, None])
            if mins is None:
                part.mul_(scales[..., groups, None])
            else:
                torch.addcmul(-mins[..., groups, None], part, scales[..., groups, None], out=part)
        return values

    def scales_and_mins(self) -> tuple[Tensor, Tensor | None]:
        """Those of each group, as floats."""
        scales, each = self.scales, 1 + self.packing.mins
        if scales.dtype == torch.uint8 and self.packing.scale_dtype == torch.float8_e4m3fn:
            scales = _too_small(scales.view(torch.int8), "fp8") * _AS_FLOAT16["fp8"][2]
        elif scales.dtype == torch.uint8:
            scales = (scales.short() << 7).view(torch.bfloat16)
        if self.super_scales is not None:
            supers = self.super_scales.float().unflatten(-1, (-1, 1, each))
            scales = (scales.unflatten(-1, (supers.shape[-3], -1, each)) * supers).flatten(-3)
        return (scales[..., ::2].float(), scales[..., 1::2].float()) if self.packing.mins else (scales, None)

    def _values(self, dtype: torch.dtype) -> Tensor:
        code = self.packing.code
        if code == "iq4":
            pairs = _iq4_pairs(self.codes.device).index_select(0, self.codes.int().flatten())
            return pairs.view(torch.int8).view(*self.codes.shape[:-1], self.columns).to(dtype)
        codes = self.unpacked_codes().view(torch.int8)
        return (_too_small(codes, code) if code in _AS_FLOAT16 else codes).to(dtype)


def _too_small(codes: Tensor, code: str) -> Tensor:
    """Small floats as float16, see `_AS_FLOAT16`. Those of 4 bits are overwritten."""
    shift, kept, _ = _AS_FLOAT16[code]
    codes = (codes.bitwise_left_shift_(4) if code == "fp4" else codes).short()
    return codes.bitwise_left_shift_(shift).bitwise_and_(kept).view(torch.float16)


def _iq4_pairs(device: torch.device) -> Tensor:
    """For each byte of codes, its two values in an int16. Nothing is copied from the host, which a graph forbids."""
    halves = (int.from_bytes(bytes(v & 255 for v in IQ4_VALUES[n : n + 8]), "little", signed=True) for n in (0, 8))
    values = torch.cat([torch.full((1,), half, device=device) for half in halves]).view(torch.int8)
    return torch.stack((values.expand(16, 16), values[:, None].expand(16, 16)), -1).view(torch.int16).flatten()


def split_nibbles(data: Tensor) -> Tensor:
    pairs = data.to(torch.int16, memory_format=torch.contiguous_format).flatten()
    return (
        pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8).view(*data.shape[:-1], 2 * data.shape[-1])
    )


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def in_tiles(codes: Tensor, tile_rows: int) -> Tensor:
    """4-bit codes as (tiles, columns, tile_rows / 2). A byte has a row from each half of its tile."""
    low, high = codes.unflatten(-2, (-1, 2, tile_rows // 2)).unbind(-3)
    return torch.stack((low & 15 | high << 4, low >> 4 | high & 240), -1).flatten(-2).mT.contiguous()
