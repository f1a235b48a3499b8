"""Paged attention in Triton. A row's keys are split among programs, and a second kernel merges their results."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise.kernels.alignment import aligned
from spanwise.kernels.kv_quantization import GROUP
from spanwise.kernels.paged.call import MOST_SPLITS, PagedCall

OPTIONS = {"num_stages": 2}  # more would not fit in a consumer card's shared memory
_TILE_BYTES = 16384  # of keys
_SCALED_TOGETHER = tl.constexpr(GROUP)


def launch(call: PagedCall) -> Tensor:
    (rows, count, heads, _), key_heads, size = call.query.shape, call.keys.shape[2], call.value_size
    tiles, splits = call.tiles, call.splits
    parts = call.query.new_empty(rows * count * heads, splits, size, dtype=torch.float32)
    log_sums, output = parts.new_empty(parts.shape[:2]), call.query.new_empty(rows, count, heads, size)
    mask, steps = call.mask, (0, 0)
    if mask is not None:
        steps = mask.stride(0) * (mask.shape[0] > 1), mask.stride(1) * (mask.shape[1] > 1)
        mask = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    pointers = aligned(call.query), call.keys, call.values, call.tables, call.starts, mask, parts, log_sums
    numbers = count, call.width, call.window or call.width, call.tables.shape[1], *steps, call.scale, call.softcap
    with torch.cuda.device_of(call.query):
        attend[rows * tiles, key_heads, splits](*pointers, *numbers, **constants(call), **OPTIONS)
        merge[(len(parts),)](parts, log_sums, call.sinks, output, splits, heads, size, _padded(size), MOST_SPLITS)
    return output


def constants(call: PagedCall) -> dict[str, Any]:
    (_, page, key_heads, _), size = call.keys.shape, call.query.shape[3]
    widest = _padded(max(size, call.value_size))
    return {
        "PAGE": page,
        "KEY_HEADS": key_heads,
        "GROUP": call.query.shape[2] // key_heads,
        "SIZE": size,
        "VALUE_SIZE": call.value_size,
        "KEY_STEP": call.keys.shape[3],
        "VALUE_STEP": call.values.shape[3],
        "CAPPED": bool(call.softcap),
        "TILE_QUERIES": call.tile_queries,
        "TILE_KEYS": max(min(_TILE_BYTES // (widest * call.keys.element_size()), 64), 16),
        "TILE_SIZE": _padded(size),
        "TILE_VALUE": _padded(call.value_size),
    }


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["count", "width", "window", "table_step", "mask_row_step", "mask_head_step"],
    do_not_specialize_on_alignment=["tables", "starts", "mask"],
)
def attend(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    tables,
    starts,
    mask,
    parts,
    log_sums,
    count,
    width,
    window,
    table_step,
    mask_row_step,
    mask_head_step,
    scale,
    softcap,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_STEP: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE_VALUE: tl.constexpr,
):
    """The heads that share keys are queries of one tile, so those keys are read once for all of them."""
    tiles, key_head = tl.cdiv(count * GROUP, TILE_QUERIES), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    queries = tl.program_id(0) % tiles * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    tokens, heads = queries // GROUP, key_head * GROUP + queries % GROUP
    is_query, places = tokens < count, (row * count + tokens) * (KEY_HEADS * GROUP) + heads
    along, along_value = tl.arange(0, TILE_SIZE)[None, :], tl.arange(0, TILE_VALUE)[None, :]
    asking = tl.load(query + places[:, None] * SIZE + along, is_query[:, None] & (along < SIZE), 0)

    start = tl.load(starts + row).to(tl.int32)
    stop = start + count
    first = tl.maximum(stop - width, 0)
    share = tl.cdiv(tl.cdiv(stop - first, splits), TILE_KEYS) * TILE_KEYS
    low = first + split * share
    high = tl.minimum(low + share, stop)

    highest = tl.full((TILE_QUERIES,), -1e30, tl.float32)
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    result = tl.zeros((TILE_QUERIES, TILE_VALUE), tl.float32)
    for at in range(low, high, TILE_KEYS):
        positions = at + tl.arange(0, TILE_KEYS)
        is_key = positions < high
        pages = tl.load(tables + row * table_step + positions // PAGE, is_key, 0).to(tl.int64)
        slots = (pages * PAGE + positions % PAGE) * KEY_HEADS + key_head
        tile = _entries(keys, slots * KEY_STEP, is_key, asking.dtype, SIZE, TILE_KEYS, TILE_SIZE)
        scores = tl.dot(asking, tl.trans(tile), input_precision="ieee") * scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        seen = is_query[:, None] & is_key[None, :]
        if mask is None:
            behind = start + tokens[:, None] - positions[None, :]
            seen = seen & (behind >= 0) & (behind < window)
        else:
            lines = row * mask_row_step + heads.to(tl.int64) * mask_head_step + tokens.to(tl.int64) * width
            given = tl.load(mask + lines[:, None] + (positions - stop + width)[None, :], seen, 0)
            if given.dtype == tl.uint8:
                seen = seen & (given != 0)
            else:
                scores += given.to(tl.float32)
        scores = tl.where(seen, scores, -float("inf"))

        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        contents = _entries(values, slots * VALUE_STEP, is_key, asking.dtype, VALUE_SIZE, TILE_KEYS, TILE_VALUE)
        result = tl.dot(weights.to(contents.dtype), contents, result * fading[:, None], input_precision="ieee")
        total, highest = total * fading + tl.sum(weights, 1), higher

    places, total = places * splits + split, tl.maximum(total, 1e-30)
    is_result = is_query[:, None] & (along_value < VALUE_SIZE)
    tl.store(parts + places[:, None] * VALUE_SIZE + along_value, result / total[:, None], is_result)
    tl.store(log_sums + places, highest + tl.log(total), is_query)


@triton.jit  # type: ignore[untyped-decorator]
def _entries(  # type: ignore[no-untyped-def]
    pages, offsets, is_key, DTYPE: tl.constexpr, SIZE: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_SIZE: tl.constexpr
):
    """A tile of keys or values. From an 8-bit cache, they have the very numbers that `dequantize` gives."""
    along = tl.arange(0, TILE_SIZE)[None, :]
    is_value = is_key[:, None] & (along < SIZE)
    if pages.dtype.element_ty == DTYPE:
        tile = tl.load(pages + offsets[:, None] + along, is_value, 0)
    else:
        WORD: tl.constexpr = DTYPE.primitive_bitwidth // 8
        TOGETHER: tl.constexpr = min(_SCALED_TOGETHER, TILE_SIZE)
        groups = tl.arange(0, TILE_SIZE // TOGETHER)[None, :]
        codes = tl.load(pages.to(tl.pointer_type(tl.int8)) + offsets[:, None] * WORD + along, is_value, 0)
        is_scale = is_key[:, None] & (groups * TOGETHER < SIZE)
        scales = tl.load(pages + offsets[:, None] + SIZE // WORD + groups, is_scale, 0).to(DTYPE, bitcast=True)
        grouped = codes.to(tl.float32).reshape(TILE_KEYS, TILE_SIZE // TOGETHER, TOGETHER)
        tile = (grouped * scales.to(tl.float32)[:, :, None]).reshape(TILE_KEYS, TILE_SIZE).to(DTYPE)
    return tile


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["sinks"])  # type: ignore[untyped-decorator]
def merge(  # type: ignore[no-untyped-def]
    parts,
    log_sums,
    sinks,
    output,
    splits,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
):
    place, split, along = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_SPLITS), tl.arange(0, TILE_SIZE)
    sums = tl.load(log_sums + place * splits + split, split < splits, -float("inf"))
    highest = tl.max(sums, 0)
    weights = tl.exp(sums - highest)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + place % HEADS).to(tl.float32) - highest)
    is_part = (split < splits)[:, None] & (along < SIZE)[None, :]
    results = tl.load(parts + (place * splits + split)[:, None] * SIZE + along[None, :], is_part, 0)
    merged = tl.sum(results * weights[:, None], 0) / total
    tl.store(output + place * SIZE + along, merged.to(output.dtype.element_ty), along < SIZE)
