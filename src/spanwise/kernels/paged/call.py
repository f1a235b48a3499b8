"""The arguments of one call of paged attention, and how a GPU's kernel tiles it. `op` registers what `run` calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.kernels.kv_quantization import entry_size, is_quantized

MOST_SPLITS = 128
KEYS_IN_A_SPLIT = 64  # at the least
SMALL_TILE, _LARGEST_TILE = 16, 64  # queries
_TILE_BYTES = 16384  # of queries. The sums of more would spill out of the registers
FEW_QUERIES = 32  # for one key head. More are taken in large tiles
PROGRAMS = 512  # of small tiles: three for each multiprocessor of the largest card. Half as many large ones fill it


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
        """With the Triton kernel. The result is (rows, new tokens, heads, a value's size)."""
        return torch.ops.spanwise.paged_attention(*self)

    @property
    def value_size(self) -> int:
        return entry_size(self.values)

    @property
    def group(self) -> int:
        """How many heads share a key head."""
        return self.query.shape[2] // self.keys.shape[2]

    @property
    def is_8bit(self) -> bool:
        return is_quantized(self.keys)

    @property
    def reach(self) -> int:
        """Without a mask, the most keys that a query sees."""
        return min(self.window or self.width, self.width)

    @property
    def mask_numbers(self) -> Tensor | None:
        """The mask, as bytes if it is boolean."""
        return self.mask.view(torch.uint8) if self.mask is not None and self.mask.dtype == torch.bool else self.mask

    @property
    def mask_steps(self) -> tuple[int, int]:
        """The mask's strides from row to row and from head to head, with 0 where it is the same for all."""
        mask = self.mask
        return (0, 0) if mask is None else (mask.stride(0) * (len(mask) > 1), mask.stride(1) * (mask.shape[1] > 1))

    @property
    def padded_entry_bytes(self) -> int:
        """The larger of a key and a value in the query's dtype, as a power of two."""
        return self.query.element_size() << (max(self.query.shape[3], self.value_size) - 1).bit_length()

    @property
    def tile_queries(self) -> int:
        """How many queries the Triton kernel takes together. Each number is compiled apart."""
        if self.query.shape[1] * self.group <= FEW_QUERIES:
            return SMALL_TILE
        return max(min(_TILE_BYTES // self.padded_entry_bytes, _LARGEST_TILE), SMALL_TILE)

    def grid(self, tile_queries: int) -> tuple[int, int, int]:
        """The rows' tiles of queries, the key heads, and the splits of a row's keys that it takes to fill a card.

        The last is a power of two, so that there are few numbers to prove.
        """
        (rows, count, _, _), key_heads = self.query.shape, self.keys.shape[2]
        tiles = rows * -(-count * self.group // tile_queries)
        programs = PROGRAMS if tile_queries <= SMALL_TILE else PROGRAMS // 2
        most = min(programs // (tiles * key_heads), self.width // KEYS_IN_A_SPLIT, MOST_SPLITS)
        return tiles, key_heads, 1 << max(most.bit_length() - 1, 0)

    def new_results(self, splits: int) -> tuple[Tensor, Tensor, Tensor]:
        """Room for each split's result and the log of its total weight, unless there is only one, and the output."""
        output = self.query.new_empty(*self.query.shape[:3], self.value_size)
        places = output.shape[:3].numel() if splits > 1 else 1
        parts = output.new_empty(places, splits, self.value_size, dtype=torch.float32)
        return parts, parts.new_empty(places, splits), output

    def to(self, device: torch.device) -> "PagedCall":
        moved: list[Any] = [each.to(device) if isinstance(each, Tensor) else each for each in self]
        return PagedCall(*moved)
