"""Paged attention in Triton. If a row's keys are split among programs, a second kernel merges their results."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise.kernels.alignment import aligned
from spanwise.kernels.kv_quantization import GROUP
from spanwise.kernels.paged.call import MOST_SPLITS, SMALL_TILE, PagedCall

_TILE_BYTES = 16384  # of keys, for four warps
_SCALED_TOGETHER = tl.constexpr(GROUP)
_LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept times this, since the cards have powers of 2
_LOWEST = tl.constexpr(-1e30)  # finite, so that a query that has seen no key yet makes no NaN
_SPLITS_AT_ONCE = tl.constexpr(16)


def launch(call: PagedCall) -> Tensor:
    grid, size = call.grid(call.tile_queries), call.value_size
    parts, log_sums, output = call.new_results(splits := grid[2])
    inputs = aligned(call.query), call.keys, call.values, call.tables, call.starts, call.mask_numbers, call.sinks
    sizes = call.query.shape[1], call.width, call.reach, call.tables.shape[1], *call.mask_steps
    with torch.cuda.device_of(call.query):
        attend[grid](*inputs, parts, log_sums, output, *sizes, call.scale, call.softcap, **settings(call))
        if splits > 1:
            merge[(len(parts),)](parts, log_sums, output, splits, size, _padded(size), MOST_SPLITS)
    return output


def settings(call: PagedCall) -> dict[str, Any]:
    """The constants of `attend`, and the compiler's options."""
    (_, page, key_heads, _), size = call.keys.shape, call.query.shape[3]
    return {
        "PAGE": page,
        "KEY_HEADS": key_heads,
        "GROUP": call.group,
        "SIZE": size,
        "VALUE_SIZE": call.value_size,
        "KEY_STEP": call.keys.shape[3],
        "VALUE_STEP": call.values.shape[3],
        "CAPPED": bool(call.softcap),
        "TILE_QUERIES": call.tile_queries,
        "TILE_SIZE": _padded(size),
        "TILE_VALUE": _padded(call.value_size),
        **_tuning(call),
    }


def _tuning(call: PagedCall) -> dict[str, int]:
    """Tiles that spill no registers in 16 bits, and that fit in a consumer card's 99 KiB of shared memory."""
    entry = call.padded_entry_bytes
    keys, warps, buffers = max(min(_TILE_BYTES // entry, 64), 16), 4, 1
    if call.query.element_size() == 2:
        is_large, is_bare = call.tile_queries > SMALL_TILE, call.mask is None and not (call.is_8bit or call.softcap)
        if entry > 512 or (is_large and (entry == 256 or (entry == 512 and not is_bare))):
            keys, warps = min(2 * keys, 64), 8
        elif is_large and call.is_8bit:  # each warp dequantizes the whole tile
            keys //= 2
        if is_large and not call.is_8bit and keys * entry <= _TILE_BYTES:
            buffers = 2  # the next tile is loaded while this one is multiplied
    tuning = {"TILE_KEYS": keys, "num_warps": warps, "num_stages": 1 + 2 * buffers}  # each for pages and for entries
    # Unless it is told how many registers it may use, ptxas spills a few here to fit in another program.
    return tuning | ({"maxnreg": 255} if entry >= 512 and call.tile_queries == SMALL_TILE else {})


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["count", "width", "window", "table_step", "mask_row_step", "mask_head_step"],
    do_not_specialize_on_alignment=["tables", "starts", "mask", "sinks"],
)
def attend(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    tables,
    starts,
    mask,
    sinks,
    parts,
    log_sums,
    output,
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
    """The heads that share keys are queries of one tile, so those keys are read once for all of them.

    A tile that isn't full repeats its last query or key, which takes fewer registers than masking the loads.
    """
    tiles, key_head = tl.cdiv(count * GROUP, TILE_QUERIES), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    row, first_query = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE_QUERIES
    last_query = tl.minimum(first_query + TILE_QUERIES, count * GROUP) - 1
    queries = tl.minimum(first_query + tl.arange(0, TILE_QUERIES), last_query)
    tokens, heads = queries // GROUP, key_head * GROUP + queries % GROUP
    places = tokens * (KEY_HEADS * GROUP) + heads  # in the row
    place = row * count * (KEY_HEADS * GROUP)
    query, output = query + place * SIZE, output + place * VALUE_SIZE
    parts, log_sums = parts + (place * splits + split) * VALUE_SIZE, log_sums + place * splits + split

    start = tl.load(starts + row).to(tl.int32)
    first, stop = tl.maximum(start + count - width, 0), start + count
    if mask is None:  # only the keys that some query of this tile sees
        first, stop = tl.maximum(first, start + first_query // GROUP - window + 1), start + last_query // GROUP + 1
    else:
        mask += row * mask_row_step + (width - stop)
        lines = heads * mask_head_step + tokens * width
    share = tl.cdiv(tl.cdiv(stop - first, splits), TILE_KEYS) * TILE_KEYS
    low = first + split * share
    high = tl.minimum(low + share, stop)
    if low >= high:
        tl.store(log_sums + places * splits, -float("inf"))
        return

    along, along_value = tl.arange(0, TILE_SIZE)[None, :], tl.arange(0, TILE_VALUE)[None, :]
    asking = tl.load(query + places[:, None] * SIZE + along, along < SIZE, 0)
    highest, total = tl.full((TILE_QUERIES,), _LOWEST, tl.float32), tl.zeros((TILE_QUERIES,), tl.float32)
    if sinks is not None:
        highest = tl.maximum(highest, tl.load(sinks + heads).to(tl.float32) * _LOG2_E)
        total += (split == 0).to(tl.float32)
    result = tl.zeros((TILE_QUERIES, TILE_VALUE), tl.float32)
    tables += row * table_step
    for at in range(low, high, TILE_KEYS):
        wanted = at + tl.arange(0, TILE_KEYS)
        positions = tl.minimum(wanted, high - 1).to(tl.uint32)
        slots = tl.load(tables + positions // PAGE).to(tl.uint32) * PAGE + positions % PAGE
        entries = slots.to(tl.int64) * KEY_HEADS + key_head
        tile = _entries(keys, entries * KEY_STEP, asking.dtype, SIZE, TILE_KEYS, TILE_SIZE)
        scores = tl.dot(asking, tl.trans(tile), input_precision="ieee")
        if CAPPED:
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        if mask is None:
            seen = ((start + tokens)[:, None] - wanted[None, :]).to(tl.uint32) < window.to(tl.uint32)
        else:
            scores += _bias(mask + (lines[:, None] + positions.to(tl.int32)[None, :]), TILE_QUERIES, TILE_KEYS)
            seen = wanted[None, :] < high
        scores = tl.where(seen, scores, -float("inf"))

        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        contents = _entries(values, entries * VALUE_STEP, asking.dtype, VALUE_SIZE, TILE_KEYS, TILE_VALUE)
        result = tl.dot(weights.to(contents.dtype), contents, result * fading[:, None], input_precision="ieee")
        total, highest = total * fading + tl.sum(weights, 1), higher

    total = tl.where(total < 1e-30, 1e-30, total)
    result *= (1 / total)[:, None]
    is_query = first_query + tl.arange(0, TILE_QUERIES) <= last_query
    is_result = is_query[:, None] & (along_value < VALUE_SIZE)
    if splits == 1:
        tl.store(output + places[:, None] * VALUE_SIZE + along_value, result.to(asking.dtype), is_result)
    else:
        tl.store(parts + (places * splits)[:, None] * VALUE_SIZE + along_value, result, is_result)
        tl.store(log_sums + places * splits, highest + tl.log2(total), is_query)


@triton.jit  # type: ignore[untyped-decorator]
def _bias(pointers, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr):  # type: ignore[no-untyped-def]
    """What a tile of the mask adds to the scores.

    Adding it to a product of zeros puts it in the tensor cores' layout. Otherwise the compiler computes the softmax
    twice, in that layout and in the one in which the mask is loaded, and runs out of registers.
    """
    given = tl.load(pointers)
    bias = tl.where(given != 0, 0.0, -float("inf")) if given.dtype == tl.uint8 else given.to(tl.float32) * _LOG2_E
    return tl.dot(tl.zeros((TILE_QUERIES, 16), tl.float16), tl.zeros((16, TILE_KEYS), tl.float16), bias)


@triton.jit  # type: ignore[untyped-decorator]
def _entries(  # type: ignore[no-untyped-def]
    pages, offsets, DTYPE: tl.constexpr, SIZE: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_SIZE: tl.constexpr
):
    """A tile of keys or values. From an 8-bit cache, they have the very numbers that `dequantize` gives."""
    along = tl.arange(0, TILE_SIZE)[None, :]
    if pages.dtype.element_ty == DTYPE:
        tile = tl.load(pages + offsets[:, None] + along, along < SIZE, 0)
    else:
        WORD: tl.constexpr = DTYPE.primitive_bitwidth // 8
        TOGETHER: tl.constexpr = min(_SCALED_TOGETHER, TILE_SIZE)
        groups = tl.arange(0, TILE_SIZE // TOGETHER)[None, :]
        codes = tl.load(pages.to(tl.pointer_type(tl.int8)) + offsets[:, None] * WORD + along, along < SIZE, 0)
        scales = tl.load(pages + offsets[:, None] + SIZE // WORD + groups, groups * TOGETHER < SIZE, 0)
        grouped = codes.to(tl.float32).reshape(TILE_KEYS, TILE_SIZE // TOGETHER, TOGETHER)
        scaled = grouped * scales.to(DTYPE, bitcast=True).to(tl.float32)[:, :, None]
        tile = scaled.reshape(TILE_KEYS, TILE_SIZE).to(DTYPE)
    return tile


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def merge(  # type: ignore[no-untyped-def]
    parts, log_sums, output, splits, SIZE: tl.constexpr, TILE_SIZE: tl.constexpr, MOST_SPLITS: tl.constexpr
):
    """A program for each query. Splits that had no keys come last, and have written only their `log_sums`."""
    place, along, every = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_SIZE), tl.arange(0, MOST_SPLITS)
    sums = tl.load(log_sums + place * splits + every, every < splits, -float("inf"))
    highest, used = tl.max(sums, 0), tl.sum((sums != -float("inf")).to(tl.int32), 0)
    merged = tl.zeros((_SPLITS_AT_ONCE, TILE_SIZE), tl.float32)
    for at in range(0, used, _SPLITS_AT_ONCE):
        split = at + tl.arange(0, _SPLITS_AT_ONCE)[:, None]
        weights = tl.exp2(tl.load(log_sums + place * splits + split, split < used, -float("inf")) - highest)
        is_part = (split < used) & (along < SIZE)[None, :]
        merged += weights * tl.load(parts + (place * splits + split) * SIZE + along[None, :], is_part, 0)
    result = tl.sum(merged, 0) / tl.sum(tl.exp2(sums - highest), 0)
    tl.store(output + place * SIZE + along, result.to(output.dtype.element_ty), along < SIZE)
