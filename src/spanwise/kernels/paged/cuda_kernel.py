"""Paged attention for cards without Triton, as a PyTorch op. Its kernels are in decode.cu and merge.cu."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels import nvrtc
from spanwise.kernels.alignment import aligned
from spanwise.kernels.ops import define_cuda_op
from spanwise.kernels.paged import op
from spanwise.kernels.paged.call import SMALL_TILE, PagedCall

_HERE = Path(__file__).parent
_THREADS, _CHUNK = 128, 8  # as in those files
_FEWEST_DRAFTED = 4  # tokens in a row that has drafts


def takes(call: PagedCall) -> bool:
    return not (call.query.shape[3] % _CHUNK or call.value_size % _CHUNK)


def tile_queries(call: PagedCall) -> int:
    """How many queries a block takes. A model has two such numbers: with one token a row, and with more."""
    queries = call.group * (1 if call.query.shape[1] == 1 else _FEWEST_DRAFTED)
    return -(-queries // -(-queries // SMALL_TILE))  # tiles of one size


def kernel_for(call: PagedCall) -> nvrtc.Kernel:
    return nvrtc.kernel(
        _HERE / "decode.cu",
        "attend",
        T=call.query.dtype,
        MASK=getattr(call.mask_numbers, "dtype", torch.uint8),
        SINK=getattr(call.sinks, "dtype", call.query.dtype),
        SIZE=call.query.shape[3],
        VALUE_SIZE=call.value_size,
        IS_8BIT=call.is_8bit,
        IS_MASKED=call.mask is not None,
        PAGE=call.keys.shape[1],
        GROUP=call.group,
        QUERIES=tile_queries(call),
    )


def _launch(*arguments: Any) -> Tensor:
    call = PagedCall(*arguments)
    grid, size = call.grid(tile_queries(call)), call.value_size
    parts, log_sums, output = call.new_results(splits := grid[2])
    inputs = aligned(call.query), call.keys, call.values, call.tables, call.starts, call.mask_numbers, call.sinks
    sizes = call.query.shape[1], call.width, call.reach, call.tables.shape[1], *call.mask_steps
    kernel_for(call).launch(grid, _THREADS, *inputs, parts, log_sums, output, *sizes, call.scale, call.softcap)
    merge = nvrtc.kernel(_HERE / "merge.cu", "merge", T=output.dtype)
    if splits > 1:
        merge.launch((len(parts), -(-size // _THREADS)), _THREADS, parts, log_sums, output, splits, size)
    return output


_op = define_cuda_op(f"paged_decode{op.SIGNATURE}", _launch, op.meta, flops=op.flops)


def launch(call: PagedCall) -> Tensor:
    return _op(*call)
