"""The attention function that transformers calls for a packed row. It writes to and reads from the KV cache itself."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spanwise.engine.batching.slots import Slots
from spanwise.kernels.attention import attend

_IGNORED_TENSORS = frozenset({"position_ids", "cache_position"})


class Unbatchable(Exception):
    """The model has to answer one request at a time. The message says why."""


@dataclass
class KVCache:
    """Each layer's keys and values, on that layer's device. A slot is an index into them, and holds one token."""

    size: int
    windows: Sequence[int | None]  # by layer
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class QuerySpan:
    """One sequence's part of a packed row: `query_len` tokens, whose slots are the last of the sequence's `slots`."""

    slots: Slots
    query_len: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the slots as a few ranges, since a pipeline sends them to every stage at each step."""
        starts = np.flatnonzero(np.diff(self.slots, prepend=-2) != 1)
        return _span_of, (self.slots[starts].tolist(), np.diff(starts, append=len(self.slots)).tolist(), self.query_len)


def _span_of(firsts: list[int], lengths: list[int], query_len: int) -> QuerySpan:
    stretches = [np.arange(first, first + length) for first, length in zip(firsts, lengths, strict=True)]
    return QuerySpan(np.concatenate(stretches), query_len)


@dataclass(frozen=True)
class _Group:
    """The spans that share one attention call: any one span, or several that each decode one token."""

    rows: slice
    slots: Tensor  # (spans, keys)
    mask: Tensor | None  # None where no span is padded


class AttentionMetadata:
    """Tells the attention function which tokens and slots belong to which sequence in this step.

    Decoding spans come first, longest first, so that neighbours need little padding.
    """

    def __init__(self, kv_cache: KVCache, spans: Sequence[QuerySpan], max_keys: int) -> None:
        self.kv_cache, self._spans, self._max_keys = kv_cache, spans, max_keys
        self._layouts: dict[tuple[torch.device, int | None, bool], tuple[Tensor, list[_Group]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return AttentionMetadata, (self.kv_cache, self._spans, self._max_keys)

    def layout(self, device: torch.device, window: int | None, one_span_per_call: bool) -> tuple[Tensor, list[_Group]]:
        """The slots to write the new tokens to, and the groups that attend. Computed once for a device's layers."""
        if (device, window, one_span_per_call) not in self._layouts:
            written = np.concatenate([span.slots[-span.query_len :] for span in self._spans])
            groups = self._groups(device, window, one_span_per_call)
            self._layouts[device, window, one_span_per_call] = torch.from_numpy(written).to(device), groups
        return self._layouts[device, window, one_span_per_call]

    def _groups(self, device: torch.device, window: int | None, one_span_per_call: bool) -> list[_Group]:
        members: list[list[QuerySpan]] = []
        for span in self._spans:
            span = QuerySpan(span.slots[-(window + span.query_len - 1) :], span.query_len) if window else span
            first = members[-1][0] if members and not one_span_per_call else None
            width = len(first.slots) if first and first.query_len == span.query_len == 1 else None
            if width and width * (len(members[-1]) + 1) <= self._max_keys and width <= 2 * len(span.slots) + 64:
                members[-1].append(span)
            else:
                members.append([span])
        groups, row = [], 0
        for spans in members:
            lengths, count = np.array([len(span.slots) for span in spans]), sum(span.query_len for span in spans)
            slots = np.stack([np.resize(span.slots, lengths.max()) for span in spans])  # padded with its own
            real = np.arange(lengths.max()) < lengths[:, None]
            mask = None if real.all() else torch.from_numpy(real[:, None, None]).to(device)
            groups.append(_Group(slice(row, row + count), torch.from_numpy(slots).to(device), mask))
            row += count
        return groups


current_metadata: ContextVar[AttentionMetadata] = ContextVar("current_metadata")


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Keep each sequence to its own keys. Takes (1, heads, tokens, size), and returns (1, tokens, heads, size)."""
    if extra := [name for name, given in others.items() if isinstance(given, Tensor) and name not in _IGNORED_TENSORS]:
        raise Unbatchable(f"its attention takes {extra[0]}")
    metadata = current_metadata.get()
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    kv_cache, layer = metadata.kv_cache, module.layer_idx
    if layer not in kv_cache.layers:
        kv_cache.layers[layer] = (
            key.new_empty(kv_cache.size, *key.shape[1:]),
            value.new_empty(kv_cache.size, *value.shape[1:]),
        )
    keys, values = kv_cache.layers[layer]
    window = kv_cache.windows[layer]
    written, groups = metadata.layout(query.device, window, one_span_per_call=bool(softcap))
    keys.index_copy_(0, written, key)
    values.index_copy_(0, written, value)

    outputs = []
    for group in groups:
        spans, queries = len(group.slots), query[group.rows]
        gathered = [stored.index_select(0, group.slots.view(-1)).unflatten(0, (spans, -1)) for stored in (keys, values)]
        if len(queries) == spans and not softcap:
            # The heads that share a key act as that many queries, so no key is repeated.
            queries = queries.unflatten(1, (key.shape[1], -1))
            by_head = gathered[0].transpose(1, 2), gathered[1].transpose(1, 2)
            outputs.append(scaled_dot_product_attention(queries, *by_head, group.mask, scale=scaling).flatten(1, 2))
        else:
            reach = (window - 1 if window else None), 0
            outputs.append(
                attend(queries[None], gathered[0], gathered[1], scale=scaling, window=reach, softcap=softcap or 0)[0]
            )
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None
