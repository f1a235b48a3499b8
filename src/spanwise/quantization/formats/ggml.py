"""The blocks of GGUF's quantized types, as packed matrices. Nothing is rounded: bits are only moved.

Types of four bits and more are sorted into planes, which the fused kernels read. The others stay as they are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.kernels.packed.blocks_decoders import BLOCK_TYPES
from spanwise.kernels.packed.layout import Packed, Packing, split_nibbles
from spanwise.quantization.formats.mxfp4 import MXFP4

Planes = dict[str, Tensor]  # by their names in `Packed`. Each has the bytes of one block after another
_PIECE = 2**20  # bytes, which stay in a core's cache


class _Reader(NamedTuple):
    packing: Packing
    columns: int  # of a block
    fields: tuple[int, ...]  # the bytes in each part of a block
    read: Callable[..., Planes]  # takes those parts of many blocks


def read_blocks(kind: str, data: Tensor) -> Packed:
    """A matrix or a stack from the bytes of its rows, as (..., rows, bytes). `kind` is one of `PACKINGS`.

    NVFP4's super-scales and F8_E4M3's scales are ones, since a file has those in a tensor of their own.
    """
    if kind in BLOCK_TYPES:
        return Packed(PACKINGS[kind], data, data.new_empty(*data.shape[:-1], 0, dtype=PACKINGS[kind].scale_dtype))
    if kind == "F8_E4M3":
        return Packed(PACKINGS[kind], data, data.new_ones(*data.shape[:-1], 1, dtype=torch.float32))
    packing, columns, fields, read = _READERS[kind]
    size = sum(fields)
    matrix = packing.empty((*data.shape[:-1], data.shape[-1] // size * columns), data.device)
    if matrix.super_scales is not None:
        matrix.super_scales.fill_(1)
    blocks, step = data.reshape(-1, size), _PIECE // size
    for start in range(0, len(blocks), step):
        for name, piece in read(*blocks[start : start + step].split(list(fields), 1)).items():
            room = getattr(matrix, name).view(torch.uint8).view(len(blocks), -1)[start : start + step]
            room.copy_(piece.view(torch.uint8).view(room.shape))
    return matrix


def _as(field: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of a field's bytes as wider numbers, which they may not be aligned for."""
    return field.clone(memory_format=torch.contiguous_format).view(dtype)


def _in_order(field: Tensor, run: int) -> Tensor:
    """Nibbles with neighbours in one byte. Each run of bytes has so many columns in its low halves, and then as many
    in its high halves."""
    pairs = _as(field, torch.int16).view(-1)
    swapped = (pairs >> 4).bitwise_xor_(pairs).bitwise_and_(0xF0)  # the two nibbles in the middle of a pair
    pairs.bitwise_xor_(swapped.mul_(17))
    word = torch.int64 if run >= 16 else torch.int32
    halves = (half.to(torch.uint8).view(-1, run // 2).view(word) for half in (pairs, pairs >> 8))
    return torch.stack(tuple(halves), 1)


def _high_bits(field: Tensor, bits: int) -> Tensor:
    """For K-quants, in which each of 32 bytes has the high bits of every 32nd column."""
    served = 4 // bits
    words = _in_order(field, 32).view(torch.int32).view(-1, served).T.contiguous()
    shifts = bits * torch.arange(served, dtype=torch.int32, device=field.device)[:, None]
    high = torch.zeros_like(words)
    for number, word in enumerate(words):
        high |= (word >> shifts).bitwise_and_(0x11111111 * (2**bits - 1)).bitwise_left_shift_(number * bits)
    return torch.stack(high.view(served, -1, bits).unbind(), 1)


def _fifth_bits(field: Tensor) -> Tensor:
    """For Q5_0 and Q5_1, which have column n's in bit n of a word. Bit 8a + b goes to 4b + a, in four swaps."""
    words = _as(field, torch.int32)
    for distance, mask in ((7, 0x00AA00AA), (14, 0x0000CCCC), (4, 0x00F000F0), (8, 0x0000FF00)):
        swapped = (words >> distance).bitwise_xor_(words).bitwise_and_(mask)
        words.bitwise_xor_(swapped).bitwise_xor_(swapped << distance)
    return words


def _scales_and_mins(field: Tensor) -> Tensor:
    """Eight pairs of six bits. The last four have their low bits together, and their high bits above the others."""
    scales, mins, low = _as(field, torch.int32).unbind(1)
    both = (
        torch.stack((first & 0x3F3F3F3F, last & 0x0F0F0F0F | first >> 2 & 0x30303030), 1).view(torch.uint8)
        for first, last in ((scales, low), (mins, low >> 4))
    )
    return next(both).short().bitwise_or_(next(both).short() << 8)


def _negated_min(field: Tensor) -> Tensor:
    """Q4_1 and Q5_1 add the second of two float16 numbers."""
    return _as(field, torch.int32).bitwise_xor_(-(2**31))


def _q4_0(scale: Tensor, codes: Tensor) -> Planes:
    return {"scales": scale, "codes": _in_order(codes, 16)}


def _q4_1(pair: Tensor, codes: Tensor) -> Planes:
    return _q4_0(_negated_min(pair), codes)


def _q5_0(scale: Tensor, high: Tensor, codes: Tensor) -> Planes:
    return _q4_0(scale, codes) | {"high": _fifth_bits(high)}


def _q5_1(pair: Tensor, high: Tensor, codes: Tensor) -> Planes:
    return _q5_0(_negated_min(pair), high, codes)


def _q8_0(scale: Tensor, codes: Tensor) -> Planes:
    return {"scales": scale, "codes": codes}


def _q4_k(pair: Tensor, scales: Tensor, codes: Tensor) -> Planes:
    return {"super_scales": pair, "scales": _scales_and_mins(scales), "codes": _in_order(codes, 32)}


def _q5_k(pair: Tensor, scales: Tensor, high: Tensor, codes: Tensor) -> Planes:
    return _q4_k(pair, scales, codes) | {"high": _high_bits(high, 1)}


def _q6_k(codes: Tensor, high: Tensor, scales: Tensor, scale: Tensor) -> Planes:
    return {"super_scales": scale, "scales": scales, "codes": _in_order(codes, 64), "high": _high_bits(high, 2)}


def _iq4_xs(scale: Tensor, high: Tensor, low: Tensor, codes: Tensor) -> Planes:
    tops = torch.stack([high >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1)
    scales = split_nibbles(low).bitwise_or_(tops << 4).sub_(32)
    return {"super_scales": scale, "scales": scales, "codes": _in_order(codes, 16)}


def _nvfp4(scales: Tensor, codes: Tensor) -> Planes:
    """Its scales have no sign, and what would be NaN is 0."""
    return {"scales": (scales & 127).masked_fill_(scales == 127, 0), "codes": _in_order(codes, 8)}


_K: dict[str, Any] = {"scale_dtype": torch.int8, "super_dtype": torch.float16, "super_group": 256}
_READERS = {
    "Q4_0": _Reader(Packing("uint4", 32, torch.float16), 32, (2, 16), _q4_0),
    "Q4_1": _Reader(Packing("uint4", 32, torch.float16, mins=True), 32, (4, 16), _q4_1),
    "Q5_0": _Reader(Packing("uint5", 32, torch.float16), 32, (2, 4, 16), _q5_0),
    "Q5_1": _Reader(Packing("uint5", 32, torch.float16, mins=True), 32, (4, 4, 16), _q5_1),
    "Q8_0": _Reader(Packing("int8", 32, torch.float16), 32, (2, 32), _q8_0),
    "Q4_K": _Reader(Packing("uint4", 32, mins=True, **_K), 256, (4, 12, 128), _q4_k),
    "Q5_K": _Reader(Packing("uint5", 32, mins=True, **_K), 256, (4, 12, 32, 128), _q5_k),
    "Q6_K": _Reader(Packing("uint6", 16, **_K), 256, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": _Reader(Packing("iq4", 32, torch.float16), 32, (2, 16), _q4_0),
    "IQ4_XS": _Reader(Packing("iq4", 32, **_K), 256, (2, 2, 4, 128), _iq4_xs),
    "MXFP4": _Reader(MXFP4, 32, (1, 16), _q4_0),
    "NVFP4": _Reader(Packing("fp4", 16, torch.float8_e4m3fn, super_dtype=torch.float32), 64, (4, 32), _nvfp4),
}
PACKINGS = {
    **{kind: reader.packing for kind, reader in _READERS.items()},
    **{kind: Packing("blocks", block_type=kind) for kind in BLOCK_TYPES},
    "F8_E4M3": Packing("fp8", 0, torch.float32),
}
