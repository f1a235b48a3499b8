"""Random calls on which the kernel is compared with its plain version."""

from collections.abc import Iterator

import torch
from torch import Tensor

from spanwise.kernels.kv_quantization import entry_size, is_quantized, quantize
from spanwise.kernels.paged.call import FEW_QUERIES, KEYS_IN_A_SPLIT, MOST_SPLITS, PROGRAMS, PagedCall

_STARTS = (5, 203)  # a row within one tile of keys, and one that is split
_SCORES = 4  # their spread, so that a few keys count for much
_FLAT_SCORES = 1  # in a long row, so that every split counts
_PAGES = 16  # a longer row repeats each several times in turn, to save memory
_SHORT_OF_A_TILE = 6  # keys
_MOST_TOKENS = 33


def examples_like(call: PagedCall, longest: int) -> Iterator[PagedCall]:
    """Calls on the CPU that are compiled as `call` is, with their pages out of order.

    The first has rows of unequal lengths. Then comes a row for each number of splits that `longest` keys can have, with
    two tiles of keys or more in each split.
    """
    count = call.query.shape[1]
    yield _example(call, _STARTS, min(count, _MOST_TOKENS), _SCORES)
    fewest = min(count, FEW_QUERIES // call.group + 1)  # tokens that have the same tiles, for the most splits
    most_splits = max(min(PROGRAMS // call.keys.shape[2], MOST_SPLITS), 1)
    lengths = (2 * KEYS_IN_A_SPLIT * 2**power - _SHORT_OF_A_TILE for power in range(most_splits.bit_length()))
    for length in sorted({min(length, max(longest, fewest)) for length in lengths}):
        yield _example(call, (length - fewest,), fewest, _FLAT_SCORES)


def _example(call: PagedCall, starts: tuple[int, ...], count: int, spread: float) -> PagedCall:
    chance = torch.Generator().manual_seed(0)
    rows, (_, _, heads, size), width = len(starts), call.query.shape, max(starts) + count
    entries = -(-width // call.keys.shape[1])  # in a row's table
    pages = min(entries, _PAGES)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=chance, device="cpu").to(call.query.dtype)

    def pages_like(given: Tensor) -> Tensor:
        values = noise(pages, *given.shape[1:3], entry_size(given))
        return quantize(values) if is_quantized(given) else values

    mask = None
    if call.mask is not None:
        mask = torch.rand(rows, call.mask.shape[1], count, width, generator=chance, device="cpu") < 0.7
        mask[..., -count] = True
        if (dtype := call.mask.dtype) != torch.bool:
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
    orders = torch.stack([torch.randperm(pages, generator=chance, device="cpu") for _ in starts])
    return PagedCall(
        query=noise(rows, count, heads, size),
        keys=pages_like(call.keys),
        values=pages_like(call.values),
        tables=orders[:, torch.arange(entries, device="cpu") * pages // entries].to(call.tables.dtype),
        starts=torch.tensor(starts, dtype=call.starts.dtype, device="cpu"),
        mask=mask,
        sinks=None if call.sinks is None else call.sinks.cpu(),
        width=width,
        window=call.window and max(width * 5 // 7, 1),
        scale=spread * size**-0.5,
        softcap=call.softcap and float(spread),
    )
