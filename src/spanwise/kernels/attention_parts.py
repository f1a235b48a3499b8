"""Bounds the memory of plain attention at long contexts, by cutting a call of the model's attention function in parts.

Heads and queries don't depend on each other, so the function is called for some key heads and some queries at a time.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from spanwise.hardware.attention import sdpa_is_fused
from spanwise.kernels.paged.entries import PagedEntries
from spanwise.utils.units import MiB

PART_BYTES = 256 * MiB  # a call that takes no more isn't cut
_MATH_SCORE = 9  # bytes: SDPA's math kernel holds the scores, their softmax and a flag for each
_INDICES = 32  # bytes, while a key is looked up in its block table

# SDPA with a fused kernel, SDPA without one, or the model's own code, as for sinks.
Kernel = Literal["fused", "math", "eager"]


def is_long(elements: int) -> bool:
    """Whether so many keys or values should stay in their pages until attention asks. Fewer aren't worth the calls."""
    return elements > PART_BYTES // 64


def is_small(query: Tensor, keys: int) -> bool:
    """Whether a call fits with any kernel. Most do, and this takes less time than their `AttentionSize`."""
    return not is_long(query.numel() * keys)


@dataclass(frozen=True)
class AttentionSize:
    """One layer's attention for one rectangle, and an upper bound of the memory that it takes."""

    rows: int
    queries: int  # in a row
    keys: int  # in a row, with the padding
    heads: int
    key_heads: int
    size: int  # of a head's key and value together
    itemsize: int
    kernel: Kernel
    has_mask: bool
    is_quantized: bool

    @classmethod
    def of(
        cls, query: Tensor, key: Tensor, value: Tensor, is_sdpa: bool, has_mask: bool, is_quantized: bool
    ) -> "AttentionSize":
        (rows, heads, queries, size), (_, key_heads, keys, value_size) = query.shape, value.shape
        is_fused = size == value_size or query.is_meta
        if query.is_cuda and not query.is_meta:
            capability, is_grouped = torch.cuda.get_device_capability(query.device), heads > key_heads and not has_mask
            is_fused = sdpa_is_fused(capability, query.dtype, size, has_mask, is_grouped)
        kernel: Kernel = ("fused" if is_fused else "math") if is_sdpa else "eager"
        sizes = rows, queries, keys, heads, key_heads, size + value_size, query.element_size()
        return cls(*sizes, kernel, has_mask, is_quantized)

    @property
    def fits(self) -> bool:
        return self._key_bytes(self.key_heads) + self.queries * self._query_bytes(self.key_heads) <= PART_BYTES

    @property
    def part(self) -> tuple[int, int]:
        """How many key heads and queries a part has. Keys get half of the memory, unless one head needs more."""
        half, choices = PART_BYTES // 2, range(self.key_heads, 1, -1)
        key_heads = next((n for n in choices if self._key_bytes(n) + self._query_bytes(n) <= half), 1)
        room = max(PART_BYTES - self._key_bytes(key_heads), half)
        return key_heads, min(max(room // max(self._query_bytes(key_heads), 1), 1), self.queries)

    def _key_bytes(self, key_heads: int) -> int:
        """The keys and values, gathered, and repeated for each query head where that makes a copy."""
        group, is_fused = self.heads // self.key_heads, self.kernel == "fused"
        is_view = key_heads == 1 and (is_fused or self.rows == 1)
        repeats = 0 if group == 1 or is_view or (is_fused and self.queries == 1) else group
        in_float32 = 8 * group * (self.kernel == "math")  # converted, and scaled
        each = self.itemsize * (1 + repeats) + self.is_quantized + in_float32
        return self.rows * self.keys * (key_heads * self.size * each + _INDICES)

    def _query_bytes(self, key_heads: int) -> int:
        """One query's mask, which SDPA makes additive and pads, and any scores that are written out."""
        score = {"fused": 0, "math": _MATH_SCORE, "eager": 8 + 2 * self.itemsize}[self.kernel]
        mask = (1 + 2 * self.itemsize) * bool(self.has_mask or score)
        return self.rows * self.keys * (mask + key_heads * self.heads // self.key_heads * score)


def attend_by_parts(
    own: Callable[..., tuple[Tensor, Any]],
    size: AttentionSize,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Callable[[slice | None], Tensor | None],
    options: dict[str, Any],
) -> Tensor:
    """What `own` would give for the whole call. `mask` makes the mask of some queries, or with None of all."""
    # Taken and given back, so that a long step's peak, traced or measured, is no less than that of an uncut one.
    gathered = sum(each.nbytes for each in (key, value) if not isinstance(each, PagedEntries))
    query.new_empty(max(PART_BYTES - gathered, 0), dtype=torch.uint8)
    (head_step, query_step), group = size.part, size.heads // size.key_heads
    output = query.new_empty(size.rows, size.queries, size.heads, value.shape[3])

    def attend(key_heads: slice) -> None:
        heads = slice(key_heads.start * group, key_heads.stop * group)
        entries = [_heads_of(each, key_heads) for each in (key, value)]
        part, own_options = _with_sinks_of(heads, layer, options)
        for tokens in _slices(size.queries, query_step, query):
            given = query[:, heads, tokens], *entries, mask(tokens if query_step < size.queries else None)
            output[:, tokens, heads] = own(part, *given, **own_options)[0]
            del given

    for key_heads in _slices(size.key_heads, head_step, query):
        attend(key_heads)
    return output


def attend_under_mask(is_quantized: bool, own: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A call of `own` with a mask that the model has made, as for a picture. It is cut in parts if it is long."""
    if len(args) != 5 or not isinstance(args[4], Tensor) or args[4].shape[1:3] != (1, args[1].shape[2]):
        return own(*args, **options)
    layer, query, key, value, whole = args
    size = AttentionSize.of(query, key, value, layer.config._attn_implementation == "sdpa", True, is_quantized)
    if size.fits:
        return own(*args, **options)

    def mask(tokens: slice | None) -> Tensor:
        return whole[:, :, tokens or slice(None)]

    return attend_by_parts(own, size, layer, query, key, value, mask, options), None


def _slices(length: int, step: int, like: Tensor) -> list[slice]:
    """For a plan, one part is like another."""
    return [slice(start, start + step) for start in range(0, 1 if like.is_meta else length, step)]


def _heads_of(entries: Tensor, heads: slice) -> Tensor:
    return entries.gather_heads(heads) if isinstance(entries, PagedEntries) else entries[:, heads]


def _with_sinks_of(heads: slice, layer: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Sinks are all that transformers' attention functions take from their layer for each head."""
    if getattr(layer, "sinks", None) is not None:
        layer, sinks = copy.copy(layer), layer.sinks[heads]
        vars(layer)["sinks"] = sinks  # which hides the parameter
    return layer, options | ({} if options.get("s_aux") is None else {"s_aux": options["s_aux"][heads]})
