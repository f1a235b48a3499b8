"""Paged attention as a PyTorch op: a Triton kernel on a GPU, and its plain version on the CPU."""

import math
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.hardware.attention import AMPERE

MOST_SPLITS = 32
KEYS_IN_A_SPLIT = 64  # at the least
FEW_QUERIES = 32  # for one key head. More are taken in large tiles
_PROGRAMS = 256  # enough to fill a card
_LARGEST_HEAD = 512


class PagedCall(NamedTuple):
    """All tensors are contiguous. A row's keys are the last `width` of its cached and its new tokens."""

    query: Tensor  # (rows, new tokens, heads, size)
    keys: Tensor  # (pages, tokens in a page, key heads, size)
    values: Tensor
    tables: Tensor  # (rows, pages)
    starts: Tensor  # how many tokens each row had before
    mask: Tensor | None  # (rows or 1, heads or 1, new tokens, width), boolean or additive. None is causal
    sinks: Tensor | None  # for each head, a score that has no value
    width: int
    window: int  # without a mask, how many keys a query sees. 0 for all
    scale: float
    softcap: float  # or 0

    def run(self) -> Tensor:
        """(rows, new tokens, heads, a value's size)."""
        return torch.ops.spanwise.paged_attention(*self)

    @property
    def tile_queries(self) -> int:
        """How many queries the kernel takes together. Each number is compiled apart."""
        _, count, heads, size = self.query.shape
        is_many = count * heads // self.keys.shape[2] > FEW_QUERIES
        return 64 if is_many and size * self.query.element_size() <= 512 else 16

    @property
    def tiles(self) -> int:
        """Of queries, for each row and key head."""
        return -(-self.query.shape[1] * self.query.shape[2] // self.keys.shape[2] // self.tile_queries)

    @property
    def splits(self) -> int:
        """How many programs share a row's keys. It is a power of two, so that there are few numbers to prove."""
        programs = len(self.query) * self.tiles * self.keys.shape[2]
        most = min(_PROGRAMS // programs, self.width // KEYS_IN_A_SPLIT, MOST_SPLITS)
        return 1 << max(most.bit_length() - 1, 0)

    def to(self, device: torch.device) -> "PagedCall":
        moved: list[Any] = [each.to(device) if isinstance(each, Tensor) else each for each in self]
        return PagedCall(*moved)


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= AMPERE and bool(find_spec("triton"))


def suits(query: Tensor, keys: Tensor, values: Tensor) -> bool:
    alike = query.dtype == keys.dtype == values.dtype != torch.float64 and keys.shape[:3] == values.shape[:3]
    fits = query.shape[3] == keys.shape[3] and max(keys.shape[3], values.shape[3]) <= _LARGEST_HEAD
    return alike and fits and not query.shape[2] % keys.shape[2]


def plain(call: PagedCall) -> Tensor:
    """The reference. It gathers one row at a time, and computes in float32."""
    (rows, count, heads, _), (_, page, key_heads, _) = call.query.shape, call.keys.shape
    output = call.query.new_empty(rows, count, heads, call.values.shape[3])
    for row, start in enumerate(call.starts.tolist()):
        positions = torch.arange(max(start + count - call.width, 0), start + count, device=output.device)
        keys, values = (
            pages[call.tables[row, positions // page], positions % page].float().transpose(0, 1)[:, None]
            for pages in (call.keys, call.values)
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


_library = torch.library.Library("spanwise", "FRAGMENT")
_library.define(
    "paged_attention(Tensor query, Tensor keys, Tensor values, Tensor tables, Tensor starts, Tensor? mask, "
    "Tensor? sinks, int width, int window, float scale, float softcap) -> Tensor"
)
_library.impl("paged_attention", with_triton, "CUDA")
_library.impl("paged_attention", lambda *call: plain(PagedCall(*call)), "CPU")
_library.impl(
    "paged_attention", lambda query, _, values, *__: query.new_empty(*query.shape[:3], values.shape[3]), "Meta"
)
