"""Launches the CPU's paged attention, which is in decode.c."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels import cc
from spanwise.kernels.paged.call import PagedCall

_DTYPES = cc.DTYPES | {torch.bool: -1}
_SHARES = 2  # of a step's keys, for each thread. With more than one, a thread that is held up delays the others less
_WIDEST_VECTOR = 16  # floats


def launch(call: PagedCall) -> Tensor:
    query, keys, values = call[:3]
    (rows, count, heads, size), (_, page, key_heads, _), value_size = query.shape, keys.shape, call.value_size
    threads = torch.get_num_threads()
    shares = _SHARES * threads if threads > 1 else 1
    softmax_floats = size + value_size + 4 * _WIDEST_VECTOR  # two vectors more, and both sizes rounded up
    scratch = query.new_empty(rows + shares, count * heads, softmax_floats, dtype=torch.float32)
    output = query.new_empty(rows, count, heads, value_size)
    word, dtypes = keys.element_size(), (query, call.mask, call.sinks)
    _library().decode(
        *(query, keys, values, call.tables, call.starts, call.mask, call.sinks, scratch, output),
        *(rows, count, heads, key_heads, page, size, keys.shape[3] * word, value_size, values.shape[3] * word),
        *(call.tables.shape[1], *call.mask_steps, call.width, call.reach, call.scale, call.softcap),
        *(0 if each is None else _DTYPES[each.dtype] for each in dtypes),
        *(call.is_8bit, shares, threads),
    )
    return output


@cache
def _library() -> Any:
    return cc.load(Path(__file__).with_name("decode.c"))
