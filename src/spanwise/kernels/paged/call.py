"""The arguments of one call of paged attention, and how the kernel tiles it. `op` registers what `run` calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.kernels.kv_quantization import entry_size

MOST_SPLITS = 32
KEYS_IN_A_SPLIT = 64  # at the least
FEW_QUERIES = 32  # for one key head. More are taken in large tiles
_PROGRAMS = 256  # enough to fill a card


class PagedCall(NamedTuple):
    """All tensors are contiguous. A row's keys are the last `width` of its cached and its new tokens."""

    query: Tensor  # (rows, new tokens, heads, size)
    keys: Tensor  # (pages, tokens in a page, key heads, size). Integers hold the entries of an 8-bit cache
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
    def value_size(self) -> int:
        return entry_size(self.values)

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
