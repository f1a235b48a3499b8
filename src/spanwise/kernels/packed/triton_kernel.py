"""One Triton kernel for every packing, and for experts. It expands a tile of weights, and multiplies on tensor cores.

The weights are the product's tall operand, so that few inputs waste little.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise.kernels.alignment import aligned
from spanwise.kernels.packed.fast import Stack
from spanwise.kernels.packed.layout import PLANES, Packed, Packing
from spanwise.kernels.packed.routing import ByExpert
from spanwise.kernels.packed.tiling import MOST_EXPERTS, Tiling, run_of
from spanwise.kernels.packed.triton_decoding import decode, load_runs

Routed = ByExpert | Tensor | None  # for experts: the sorted pairs, or else each pair's expert
_EXPERTS = tl.constexpr(MOST_EXPERTS)
_SUMS_AT_ONCE = 512


def launch(inputs: Tensor, matrix: Stack, routed: Routed, tiling: Tiling, output: Tensor) -> None:
    """The inputs are contiguous, and in the order of the matrix's columns. A split product's output is in float32."""
    with torch.cuda.device_of(inputs):
        packed_product[tiling.grid](**arguments(aligned(inputs), matrix, routed, tiling, output))


def launch_sum(sums: Tensor, output: Tensor) -> None:
    with torch.cuda.device_of(sums):
        add_splits[(triton.cdiv(output.numel(), _SUMS_AT_ONCE),)](
            sums, output, output.numel(), len(sums), _SUMS_AT_ONCE
        )


def arguments(inputs: Tensor, matrix: Stack, routed: Routed, tiling: Tiling, output: Tensor) -> dict[str, Any]:
    """Sizes aren't constants, so that a model's matrices share one compiled kernel for each tile."""
    tile, columns = tiling.tile, inputs.shape[1]
    stored: dict[str, Any]
    if isinstance(matrix, Packed):
        codes, packing, code = aligned(matrix.codes), matrix.packing, str(matrix.packing.code)
        stored = dict(zip(PLANES, matrix.planes, strict=True))
    else:
        codes, packing, code, stored = matrix, Packing("int8"), "full-size", dict.fromkeys(PLANES)
    count, rows = output.shape[-2:]
    pairs, starts = routed if isinstance(routed, ByExpert) else (None, None)
    return stored | {
        "inputs": inputs,
        "codes": codes,
        "ids": routed if pairs is None else None,
        "pairs": pairs,
        "starts": starts,
        "output": output.view(inputs.dtype),
        "count": count,
        "pairs_per_input": count // len(inputs),
        "experts": 1 if routed is None else len(codes),
        "steps": tiling.steps,
        "rows": rows,
        "columns": columns,
        "expert_stride": 0 if routed is None else codes.stride(0),
        "row_stride": codes.stride(-2),
        "column_stride": codes.stride(-1),
        "CODE": code,
        "PER_PLACE": 8 // packing.bits,
        "HIGH_BITS": packing.high_bits,
        "GROUP": packing.group,
        "SUPER_GROUP": packing.super_group,
        "BLOCK_ROWS": packing.block_rows,
        "MINS": int(packing.mins),
        "HAS_FP8_SCALES": packing.scale_dtype == torch.float8_e4m3fn,
        "RUN": run_of(packing, columns),
        "IS_RAGGED": columns % tile.columns > 0,
        "FOLDS": tile.folds,
        "TILE_INPUTS": tile.inputs,
        "TILE_ROWS": tile.rows,
        "TILE_COLUMNS": tile.columns,
        "IN_REGISTERS": tile.warps == 2 and isinstance(matrix, Packed),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": 255,  # without a limit, ptxas may spill a few registers to reach a round number
    }


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["count", "pairs_per_input", "experts", "steps"],
    do_not_specialize_on_alignment=["scales", "zeros", "high", "super_scales", "ids", "pairs", "starts"],
)
def packed_product(  # type: ignore[no-untyped-def]
    inputs,
    codes,
    scales,
    zeros,
    high,
    super_scales,
    ids,
    pairs,
    starts,
    output,
    count,
    pairs_per_input,
    experts,
    steps,
    rows,
    columns,
    expert_stride,
    row_stride,
    column_stride,
    CODE: tl.constexpr,
    PER_PLACE: tl.constexpr,  # codes in an element of `codes`
    HIGH_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SUPER_GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    MINS: tl.constexpr,
    HAS_FP8_SCALES: tl.constexpr,
    RUN: tl.constexpr,  # see `run_of`
    IS_RAGGED: tl.constexpr,  # the last step has fewer columns
    IN_REGISTERS: tl.constexpr,  # expanded weights don't go through shared memory
    FOLDS: tl.constexpr,  # rows of a tile that hold consecutive columns of one row of the matrix, and so for inputs
    TILE_INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    WIDTH: tl.constexpr = 4 * PER_PLACE  # neighbouring columns that Triton gives each thread for the tensor cores
    STEP: tl.constexpr = FOLDS * TILE_COLUMNS

    if ids is not None:  # a tile for each pair
        expert, targets = tl.load(ids + tl.program_id(0)).to(tl.int32), tl.program_id(0) + tl.arange(0, TILE_INPUTS)
        if (expert < 0) | (expert >= experts):
            return
        is_input = targets == tl.program_id(0)
    elif pairs is not None:
        expert, first, end = _find_tile(starts, experts, TILE_INPUTS)
        if first >= end:
            return
        is_input = first + tl.arange(0, TILE_INPUTS) < end
        targets = tl.load(pairs + first + tl.arange(0, TILE_INPUTS), is_input, 0).to(tl.int32)
    else:
        expert, targets = tl.zeros((), tl.int32), (tl.program_id(0) * TILE_INPUTS + tl.arange(0, TILE_INPUTS)) // FOLDS
        is_input = targets < count
    codes += expert.to(tl.int64) * expert_stride

    own_rows, own_columns = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_COLUMNS)
    if IN_REGISTERS:
        own_rows, own_columns = _as_loaded(own_rows, own_columns, WIDTH)
    row_folds, input_folds = own_rows[:, None] % FOLDS, tl.arange(0, TILE_INPUTS)[None, :] % FOLDS
    own_rows = (tl.program_id(1) * TILE_ROWS + own_rows) // FOLDS
    if scales is not None:  # reading the last row again takes fewer instructions than a mask
        own_rows = tl.minimum(own_rows, rows - 1)
    places = tl.arange(0, TILE_COLUMNS // PER_PLACE)
    codes += own_rows.to(tl.int64)[:, None] * row_stride + places[None, :] * column_stride
    inputs += (targets // pairs_per_input).to(tl.int64)[None, :] * columns + own_columns[:, None]
    runs = tl.arange(0, TILE_COLUMNS // RUN)[None, :] * RUN
    if FOLDS > 1:
        codes += row_folds * (TILE_COLUMNS // PER_PLACE)
        inputs += input_folds * TILE_COLUMNS
        runs += row_folds * TILE_COLUMNS
    first_step = tl.program_id(2) * steps
    if scales is not None:
        blocks = (expert * tl.cdiv(rows, BLOCK_ROWS) + own_rows // BLOCK_ROWS)[:, None]
        stored = load_runs(
            scales,
            zeros,
            high,
            super_scales,
            blocks,
            first_step * STEP + runs,
            columns,
            RUN,
            GROUP,
            SUPER_GROUP,
            MINS,
            HIGH_BITS,
        )

    total = tl.zeros((TILE_ROWS, TILE_INPUTS), tl.float32)
    for step in range(first_step, tl.minimum(first_step + steps, tl.cdiv(columns, STEP))):
        # What is masked of rows and inputs reaches no stored result, so it may be anything. Columns must be zero.
        is_stored, is_given = (own_rows < rows)[:, None] | (scales is not None), is_input[None, :]
        if IS_RAGGED:
            is_stored &= places[None, :] < (columns - step * STEP) // PER_PLACE
            is_given &= own_columns[:, None] < columns - step * STEP
        weights = tl.load(codes + step * (STEP // PER_PLACE) * column_stride, is_stored, 0 if IS_RAGGED else None)
        given = tl.load(inputs + step * STEP, is_given, 0 if IS_RAGGED else None)
        if scales is not None:
            # Triton loads only wide elements ahead by itself.
            ahead = load_runs(
                scales,
                zeros,
                high,
                super_scales,
                blocks,
                (step + 1) * STEP + runs,
                columns,
                RUN,
                GROUP,
                SUPER_GROUP,
                MINS,
                HIGH_BITS,
            )
            weights = decode(weights, stored, CODE, MINS, HAS_FP8_SCALES, DTYPE)
            weights = tl.reshape(weights, (TILE_ROWS, TILE_COLUMNS))
            stored = ahead
            if IN_REGISTERS:
                weights = _as_multiplied(weights, WIDTH)
            elif tl.float32 != DTYPE:  # hiding their origin makes Triton fetch both operands with `ldmatrix`
                weights = tl.inline_asm_elementwise(
                    "mov.b32 $0, $1;", "=r,r", [weights], weights.dtype, is_pure=False, pack=2
                )
        total = tl.dot(weights, given, total, input_precision="ieee")

    if FOLDS > 1:  # only the products of a row's fold with the same fold of an input count
        total = tl.where(tl.arange(0, TILE_ROWS)[:, None] % FOLDS == input_folds, total, 0.0)
        total = tl.sum(tl.sum(tl.reshape(total, (TILE_ROWS // FOLDS, FOLDS, TILE_INPUTS // FOLDS, FOLDS)), 3), 1)
        targets = tl.arange(0, TILE_INPUTS // FOLDS)
        is_input = targets < count
    own_rows = tl.program_id(1) * (TILE_ROWS // FOLDS) + tl.arange(0, TILE_ROWS // FOLDS)
    results = (tl.program_id(2) * count + targets).to(tl.int64)[None, :] * rows + own_rows[:, None]
    is_result = (own_rows < rows)[:, None] & is_input[None, :]
    if tl.num_programs(2) > 1:
        tl.store(output.to(tl.pointer_type(tl.float32)) + results, total, is_result)
    else:
        tl.store(output + results, total.to(DTYPE), is_result)


@triton.jit  # type: ignore[untyped-decorator]
def _find_tile(starts, experts, TILE_INPUTS: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's expert, its first sorted pair, and the end of that expert's. A spare program gets none."""
    each = tl.arange(0, _EXPERTS)
    firsts = tl.load(starts + each, each < experts, 0).to(tl.int32)
    tiles = tl.cdiv(tl.load(starts + each + 1, each < experts, 0).to(tl.int32) - firsts, TILE_INPUTS)
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.minimum(tl.sum(is_before.to(tl.int32), 0), experts)
    first = tl.load(starts + expert) + (tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0), 0)) * TILE_INPUTS
    return expert, first, tl.load(starts + expert + 1, expert < experts, 0)


@triton.jit  # type: ignore[untyped-decorator]
def _as_loaded(rows, columns, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """The order in which to load a tile's rows, and its inputs' columns, so that no weight has to change threads.

    A thread loads 16 bytes from every 16th row. The tensor cores want `WIDTH` columns in each `4 * WIDTH`, from rows
    8 apart. A product doesn't depend on the order of either, so those that a thread has are taken to be those it needs.
    """
    rows = rows // 32 * 32 + rows // 8 % 2 * 16 + rows // 16 % 2 * 8 + rows % 8
    columns = (columns // WIDTH % 4 * 4 + columns // (4 * WIDTH)) * WIDTH + columns % WIDTH
    return rows, tl.max_contiguous(tl.multiple_of(columns, WIDTH), WIDTH)


@triton.jit  # type: ignore[untyped-decorator]
def _as_multiplied(weights, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile that was loaded that way, with its rows in their true order and its columns in the inputs'."""
    digits = tl.reshape(weights, (weights.shape[0] // 32, 2, 2, 8, 4, 4, WIDTH))
    return tl.reshape(tl.permute(digits, (0, 2, 1, 3, 5, 4, 6)), weights.shape)


@triton.jit(do_not_specialize=["size", "splits"])  # type: ignore[untyped-decorator]
def add_splits(sums, output, size, splits, AT_ONCE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Always in the same order, so that a product gives the same bits each time."""
    places = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    total = tl.zeros((AT_ONCE,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(sums + split * size + places, places < size, 0)
    tl.store(output + places, total.to(output.dtype.element_ty), places < size)
