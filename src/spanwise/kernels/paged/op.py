"""Paged attention as a PyTorch op: the Triton kernel, its plain version, and what it costs."""

import math
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from spanwise.hardware.attention import AMPERE
from spanwise.kernels.kv_quantization import dequantize, entry_size, is_quantized
from spanwise.kernels.ops import define_triton_op
from spanwise.kernels.paged.call import PagedCall

SIGNATURE = (
    "(Tensor query, Tensor keys, Tensor values, Tensor tables, Tensor starts, Tensor? mask, Tensor? sinks, int width, "
    "int window, float scale, float softcap) -> Tensor"
)
_LARGEST_HEAD = 512


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= AMPERE and bool(find_spec("triton"))


def suits(query: Tensor, keys: Tensor, values: Tensor) -> bool:
    """`keys` and `values` are pages, of entries that had the query's dtype."""
    alike = keys.dtype == values.dtype != torch.float64 and keys.shape[:3] == values.shape[:3]
    fits = query.shape[3] == entry_size(keys) and max(entry_size(keys), entry_size(values)) <= _LARGEST_HEAD
    return alike and fits and bool(values.numel()) and not query.shape[2] % keys.shape[2]


def takes(call: PagedCall) -> bool:
    """The Triton kernel indexes within a row's queries, results and mask with 32 bits."""
    results = call.query.shape[1:3].numel() * max(call.query.shape[3], call.value_size)
    return max(results, 0 if call.mask is None else call.mask.shape[1:].numel()) < 2**31


def plain(call: PagedCall) -> Tensor:
    """The reference. It gathers one row at a time, and computes in float32."""
    (rows, count, heads, _), (_, page, key_heads, _) = call.query.shape, call.keys.shape
    output = call.query.new_empty(rows, count, heads, call.value_size)
    for row, start in enumerate(call.starts.tolist()):
        positions = torch.arange(max(start + count - call.width, 0), start + count, device=output.device)
        entries = (pages[call.tables[row, positions // page], positions % page] for pages in (call.keys, call.values))
        keys, values = (
            (dequantize(each, output.dtype) if is_quantized(each) else each).float().transpose(0, 1)[:, None]
            for each in entries
        )
        query = call.query[row].float().transpose(0, 1).unflatten(0, (key_heads, -1))
        scores = (query @ keys.mT).flatten(0, 1) * call.scale
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        if call.mask is None:
            behind = positions[-count:, None] - positions
            mask = (behind >= 0) & (behind < (call.window or call.width))
        else:
            mask = call.mask[row % len(call.mask), :, :, -len(positions) :]
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if call.sinks is not None:
            scores = torch.cat([scores, call.sinks.float()[:, None, None].expand(heads, count, 1)], -1)
        weights = scores.softmax(-1)[..., : len(positions)].unflatten(0, (key_heads, -1))
        output[row] = (weights @ values).flatten(0, 1).transpose(0, 1)
    return output


def with_triton(*call: Any) -> Tensor:
    from spanwise.kernels.paged.triton_kernel import launch

    return launch(PagedCall(*call))


def meta(query: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:3], entry_size(values))


def flops(*arguments: Any) -> int:
    call = PagedCall(*arguments)
    _, count, heads, size = call.query.shape
    pairs = sum(causal_pairs(start, count, call.reach) for start in call.starts.tolist())
    return 2 * heads * pairs * (size + call.value_size)


def bytes_read(*arguments: Any) -> int:
    """A row reads its keys and values once, as far back as its window: its tiles of queries share the GPU's cache."""
    call = PagedCall(*arguments)
    count, (pages, page, _, _) = call.query.shape[1], call.keys.shape
    most = call.width if call.mask is not None else min(call.reach + count - 1, call.width)
    tokens = sum(min(start + count, most) for start in call.starts.tolist())
    entries = tokens * (call.keys.nbytes + call.values.nbytes) // (pages * page)
    return call.query.nbytes + entries + (0 if call.mask is None else call.mask.nbytes)


def causal_pairs(start: int, count: int, reach: int) -> int:
    """The keys that `count` queries after `start` tokens see, all together. Each sees at most `reach`."""
    growing = min(max(reach - start, 0), count)
    return growing * start + growing * (growing + 1) // 2 + (count - growing) * reach


define_triton_op(
    f"paged_attention{SIGNATURE}",
    with_triton,
    meta,
    plain=lambda *call: plain(PagedCall(*call)),
    flops=flops,
    bytes_moved=bytes_read,
)
