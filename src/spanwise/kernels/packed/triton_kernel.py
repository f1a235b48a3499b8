"""One Triton kernel for every packing. It expands a tile in registers, and multiplies it on the tensor cores."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise.kernels.alignment import aligned
from spanwise.kernels.packed.layout import Packed

TILES = {"TILE_INPUTS": 16, "TILE_ROWS": 32, "TILE_COLUMNS": 128}  # `tl.dot` takes no fewer inputs


def launch(inputs: Tensor, matrix: Packed, experts: Tensor | None) -> Tensor:
    """All tensors are contiguous, and the inputs are in the order of the matrix's columns."""
    output = inputs.new_empty(len(inputs), matrix.rows)
    tiles_of_inputs = triton.cdiv(len(inputs), TILES["TILE_INPUTS"]) if experts is None else len(inputs)
    grid = triton.cdiv(matrix.rows, TILES["TILE_ROWS"]), tiles_of_inputs
    with torch.cuda.device_of(inputs):
        pointers = aligned(inputs), aligned(matrix.codes), matrix.scales, matrix.zeros, experts, output
        packed_product[grid](*pointers, len(inputs), **constants(matrix))
    return output


def constants(matrix: Packed) -> dict[str, Any]:
    columns = TILES["TILE_COLUMNS"]
    return TILES | {
        "ROWS": matrix.rows,
        "COLUMNS": matrix.columns,
        "CODE": matrix.packing.code,
        "GROUP": matrix.group,
        "BLOCK_ROWS": matrix.packing.block_rows,
        "RUN": columns if matrix.group >= matrix.columns else math.gcd(matrix.group, columns),
    }


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["count"], do_not_specialize_on_alignment=["scales", "zeros", "experts"]
)
def packed_product(  # type: ignore[no-untyped-def]
    inputs,
    codes,
    scales,
    zeros,
    experts,
    output,
    count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    RUN: tl.constexpr,  # columns of a tile that are sure to share a scale
    TILE_INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    PER_BYTE: tl.constexpr = 2 if CODE == "uint4" or CODE == "fp4" else 1
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    if experts is None:
        expert = 0
        tokens = tl.program_id(1) * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
        is_token = tokens < count
    else:  # a program has one input, since each has a matrix of its own
        expert = tl.load(experts + tl.program_id(1))
        tokens = tl.program_id(1) + tl.arange(0, TILE_INPUTS)
        is_token = tokens == tl.program_id(1)
    is_row = (rows < ROWS)[:, None]
    first_byte = (expert * ROWS + rows.to(tl.int64))[:, None] * (COLUMNS // PER_BYTE)
    first_group = (expert * ((ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS) + rows // BLOCK_ROWS)[:, None] * GROUPS

    total = tl.zeros((TILE_INPUTS, TILE_ROWS), tl.float32)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        places = start // PER_BYTE + tl.arange(0, TILE_COLUMNS // PER_BYTE)[None, :]
        data = tl.load(codes + first_byte + places, is_row & (places < COLUMNS // PER_BYTE), 0)
        values = tl.reshape(_values(data, CODE), (TILE_ROWS, TILE_COLUMNS // RUN, RUN))

        runs = start + tl.arange(0, TILE_COLUMNS // RUN)[None, :] * RUN
        groups, is_group = first_group + runs // GROUP, is_row & (runs < COLUMNS)
        if zeros is not None:
            values -= tl.load(zeros + groups, is_group, 0).to(tl.float32)[:, :, None]
        elif CODE == "uint4":
            values -= 8.0
        scale = tl.load(scales + groups, is_group, 0)
        if scale.dtype == tl.uint8:
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        weights = tl.reshape(values * scale.to(tl.float32)[:, :, None], (TILE_ROWS, TILE_COLUMNS))

        columns = start + tl.arange(0, TILE_COLUMNS)[None, :]
        given = tl.load(inputs + tokens[:, None] * COLUMNS + columns, is_token[:, None] & (columns < COLUMNS), 0)
        total = tl.dot(given, tl.trans(weights.to(given.dtype)), total, input_precision="ieee")
    is_result = is_token[:, None] & (rows < ROWS)[None, :]
    tl.store(output + tokens[:, None] * ROWS + rows[None, :], total.to(output.dtype.element_ty), is_result)


@triton.jit  # type: ignore[untyped-decorator]
def _values(data, CODE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The codes as numbers. Small floats are put into float16's bits, since Ampere can't convert them."""
    if CODE == "int8":
        values = data.to(tl.int8, bitcast=True).to(tl.float32)
    elif CODE == "fp8":
        bits = data.to(tl.uint16)
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif CODE == "fp4":
        bits = tl.interleave(data & 15, data >> 4).to(tl.uint16)
        values = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        values = tl.interleave(data & 15, data >> 4).to(tl.float32)
    return values
