"""Reads and writes one step's rows in the KV cache. Tensors here are (rows, tokens, ...), and states (rows, ...)."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.engine.batch import NO_PAGE, PAGE_SIZE, CacheLocation, Window, pages_for
from spanwise.kernels.attention_parts import attend_under_mask, is_long
from spanwise.kernels.kv_quantization import can_quantize, dequantize, entry_size, keep_close, quantize
from spanwise.kernels.paged.entries import PagedEntries
from spanwise.kernels.recurrent.states import Slots, StoredState, is_stored, takes_stored_states
from spanwise.utils.scoped import patched
from spanwise.worker.cache.kv_cache import KVCache, Name, Unbatchable

_START, _STATE_FROM, _STATES_TO = range(3)  # the first columns of `pack_locations`
ONLY_LAST_STATE = "this model's code doesn't give its recurrent state after each draft token"


@dataclass(frozen=True)
class AttentionMetadata:
    """A rectangle's rows in the KV cache. Each has `count` new tokens. Either all rows start at 0, or none does."""

    rows: tuple[CacheLocation, ...]
    count: int
    extra_padding: int = 0
    verifies: bool = False  # the tokens after each row's first are drafts
    is_captured: bool = False  # its shape is that of a graph, which each stage of a pipeline may replay
    scores: bool = False  # prompt logprobs are wanted
    is_plain: bool = False  # attention does without the paged kernel
    # A step that is repeated, to compare its logits, keeps the 8-bit entries that are within this tolerance of its own.
    # Otherwise rounding would flip a few codes, and the two would differ by as much as quantization changes them.
    repeats_within: float = 0.0

    @property
    def keeps_all_logits(self) -> bool:
        return self.verifies or self.scores

    @property
    def kept_states(self) -> int:
        """How many recurrent states the step stores for a row: the last, or with drafts the one after each token."""
        return self.count if self.verifies else 1

    @cached_property
    def past(self) -> int:
        """The length to which each row's earlier tokens are padded, on the left."""
        return max(row.start for row in self.rows) + self.extra_padding

    @cached_property
    def is_padded(self) -> bool:
        return min(row.start for row in self.rows) < self.past


def pack_locations(metadata: AttentionMetadata) -> Tensor:
    """One tensor with each row's cached length, state slots and block tables. A graph's steps give one shape."""
    windows, width = _windows(metadata), pages_for(metadata.past + metadata.count)
    tables = _STATES_TO + metadata.kept_states
    locations = np.zeros((len(metadata.rows), tables + len(windows) * width), np.int32)
    for line, row in zip(locations, metadata.rows, strict=True):
        line[_STATES_TO:tables] = row.state_to or 0  # where a state without a slot of its own is written over
        line[: _STATES_TO + len(row.states_before_drafts)] = row.start, row.state_from, *row.states_before_drafts
        for table, window in zip(line[tables:].reshape(-1, width), windows, strict=True):
            table[: len(row.tables[window])] = row.tables[window][:width]
    return torch.from_numpy(locations)


def _windows(metadata: AttentionMetadata) -> list[Window]:
    return sorted(metadata.rows[0].tables, key=lambda window: window or 0)


class CacheAccess:
    """Writes and gathers a rectangle's entries. Padding repeats a row's own, so that another's NaN can't reach it.

    Every index is computed from `locations` on the device that uses it, so a graph can be replayed for other rows.
    """

    def __init__(self, kv_cache: KVCache, metadata: AttentionMetadata, locations: Tensor | None = None) -> None:
        self.kv_cache, self.metadata, self.past, self.count = kv_cache, metadata, metadata.past, metadata.count
        self.locations, self._rows = pack_locations(metadata) if locations is None else locations, len(metadata.rows)
        self._indices: dict[tuple[Any, ...], Tensor] = {}  # each is made once on a device, for all its layers
        self._touched: set[Name] = set()  # pages that have been copied, and states that have been written
        self.advances = 0  # how often a kernel has advanced a state in its slots
        self._kept = range(metadata.kept_states)  # which of the step's states the running layer is to give

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheAccess, (self.kv_cache, self.metadata, self.locations if self.metadata.is_captured else None)

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Around a block that runs between graphs, and so can share no index with them."""
        with patched(self, _indices={}, _touched=set()):
            yield

    @property
    def keeps_every_state(self) -> bool:
        """Whether the running layer has draft tokens, and so must give its state after each token."""
        return len(self._kept) > 1

    def only_token(self, token: int) -> AbstractContextManager[None]:
        """Around a recurrent layer's call for one token of a step with drafts. The calls must be in order."""
        return patched(self, _kept=range(token, token + 1))

    def first_visible(self, window: Window) -> int:
        """The first column of the padded rows that a new token attends to."""
        return max(self.past - window + 1, 0) if window else 0

    def write(self, name: Name, window: Window, new: Tensor, group: int = 1, is_exact: bool = False) -> Tensor:
        """Store the step's new entries: one for each token, or for each `group` of tokens. Returns them as stored.

        With `is_exact`, an 8-bit cache too keeps them as they are.
        """
        entries = -(-self.count // group)
        if new.shape[:2] != (self._rows, entries) or PAGE_SIZE % group:
            raise Unbatchable("its cache doesn't keep an entry for each token")
        if self.kv_cache.is_8bit and not is_exact and can_quantize(new.shape[-1], new.dtype):
            self.kv_cache.quantized[name], new = new.dtype, quantize(new)
        if name not in self.kv_cache.pages:
            self.kv_cache.windows[name] = window
            pages = self.kv_cache.size.pages[window]
            self.kv_cache.pages[name] = new.new_empty(pages, PAGE_SIZE // group, *new.shape[2:])
        # The start of a long atomic span is outside the window already, and has no pages.
        skipped = 0 if self.past else self.metadata.rows[0].tables[window].count(NO_PAGE) * PAGE_SIZE
        slots = self._slots("new", name, range(skipped, entries), lambda starts, offsets: starts // group + offsets)
        if (tolerance := self.metadata.repeats_within) and (dtype := self.kv_cache.quantized.get(name)):
            new = keep_close(self._entries(name).index_select(0, slots).view(new.shape), new, dtype, tolerance)
        self._entries(name).index_copy_(0, slots, (new[:, skipped:] if skipped else new).flatten(0, 1))
        return new

    def values_of(self, name: Name, stored: Tensor) -> Tensor:
        dtype = self.kv_cache.quantized.get(name)
        return dequantize(stored, dtype) if dtype else stored

    def read(self, name: Name, with_new: bool = True, heads: slice | None = None) -> Tensor:
        """The entries that the new tokens attend to, padded on the left."""
        columns = range(self.first_visible(self.kv_cache.windows[name]) - self.past, self.count * with_new)
        slots = self._slots(columns, name, columns, lambda starts, offsets: (starts + offsets).clamp(min=0))
        return self._gather(name, slots, heads)

    def read_previous(self, name: Name) -> Tensor:
        """For each new token, the entry of the token before it. A sequence's first token gets its own."""
        columns = range(-1, self.count - 1)
        slots = self._slots(columns, name, columns, lambda starts, offsets: (starts + offsets).clamp(min=0))
        return self.values_of(name, self._entries(name).index_select(0, slots)).unflatten(0, (self._rows, -1))

    def read_at(self, name: Name, tokens: Tensor) -> Tensor:
        """The entries of each row's `tokens`, which are indices within its sequence."""
        tables = self._tables(self.kv_cache.windows[name], tokens)
        slots = tables.gather(1, tokens // PAGE_SIZE) * PAGE_SIZE + tokens % PAGE_SIZE
        return self.values_of(name, self._entries(name)[slots])

    def starts(self, beside: Tensor) -> Tensor:
        """How many tokens each row has in the cache before the step, on the device of `beside`."""
        return self._column(_START, beside)

    def read_for_attention(self, name: Name) -> Tensor:
        """Keys or values as (rows, heads, tokens, size). They stay in their pages if attention can use that."""
        pages, window, attention = self.kv_cache.pages[name], self.kv_cache.windows[name], self.kv_cache.paged_attention
        width = self.past + self.count - self.first_visible(window)

        def gather(heads: slice | None = None) -> Tensor:
            return self.read(name, heads=heads).transpose(1, 2)

        def index() -> tuple[Tensor, Tensor]:
            return self._tables(window, pages), self._column(_START, pages)

        attend: Callable[..., Any]
        has_kernel = attention and attention.reads_pages(pages.device, self.count)
        if attention and has_kernel and pages.dim() == 4 and not self.metadata.is_plain:
            attend = partial(attention.attend, (self._rows, self.count), index)
        elif self.kv_cache.is_ragged and is_long(self._rows * width * pages.shape[2] * entry_size(pages)):
            attend = partial(attend_under_mask, self.kv_cache.is_8bit)
        else:
            return gather()
        return PagedEntries.of(pages, self.kv_cache.quantized.get(name), self._rows, width, gather, attend)

    def read_groups(self, name: Name, group: int, length: int) -> Tensor:
        """The first `length` entries of each row, padded on the right."""

        def positions(starts: Tensor, offsets: Tensor) -> Tensor:
            return offsets.minimum(starts // group + (self.count - 1) // group)

        return self._gather(name, self._slots(("groups", length), name, range(length), positions))

    def causal_mask(self, window: int, width: int, query: Tensor, is_additive: bool) -> Tensor:
        """(rows, 1, new tokens, width), for the last `width` entries of each padded row. A `window` of 0 is none."""
        make = partial(self.part_of_mask, window, width, query, is_additive, slice(None))
        return self._index(("mask", window, width, is_additive and query.dtype), query, make)

    def part_of_mask(self, window: int, width: int, query: Tensor, is_additive: bool, tokens: slice) -> Tensor:
        """`causal_mask` for some of the new tokens. It isn't kept for other layers."""
        columns = torch.arange(self.count - width, self.count, device=query.device)  # 0 is the first new token
        own = columns[width - self.count :, None][tokens]
        earliest = -self._column(_START, query)[:, None, None, None]
        seen = (columns <= own) & (columns >= (earliest.maximum(own - (window - 1)) if window else earliest))
        return query.new_full(seen.shape, torch.finfo(query.dtype).min).masked_fill_(seen, 0) if is_additive else seen

    def check_counts(self, name: Name, counts: Tensor) -> None:
        """In its first padded step, refuse an indexer that counts the padding among a row's tokens.

        Padding would change which keys it selects, but only in rows that are too long for the trial.
        """
        if name not in self.kv_cache.checked and self.metadata.is_padded:
            if counts[:, -1].tolist() != [row.start + self.count for row in self.metadata.rows]:
                raise Unbatchable("padding changes which keys its sparse attention selects")
            self.kv_cache.checked.add(name)

    def read_state(self, name: Name) -> Tensor | None:
        states = self.kv_cache.states.get(name)
        if states is None or not (self.past or name in self._touched):
            return None

        def sources() -> Tensor:
            written = self._kept.start or self._kept.stop * (name in self._touched)  # of its states, in this step
            return self._column(_STATE_FROM + written, states)

        def gather() -> Tensor:
            return states.index_select(0, sources())

        def claim() -> Slots:
            slots = Slots(states, sources(), self._targets(states))
            self._touched.add(name)
            self.advances += 1
            return slots

        if takes_stored_states.get() and self._keeps_states:
            return StoredState.of(states, self._rows, gather, claim, self.keeps_every_state)
        return gather()

    def write_state(self, name: Name, state: Tensor | list[Tensor]) -> None:
        """A list has the state after each token."""
        new = state if isinstance(state, list) else [state]
        if not self._keeps_states or (is_stored(new[0]) and name in self._touched):
            return
        if len(new) != len(self._kept):
            raise Unbatchable(ONLY_LAST_STATE)
        if name not in self.kv_cache.states:
            self.kv_cache.states[name] = new[0].new_empty(self.kv_cache.size.states, *new[0].shape[1:])
        states = self.kv_cache.states[name]
        for token, each in zip(self._kept, new, strict=True):
            states.index_copy_(0, self._column(_STATES_TO + token, states), each.to(states.dtype))
        self._touched.add(name)

    def _targets(self, beside: Tensor) -> Tensor:
        """As `Slots` has them."""
        if not self.keeps_every_state:
            return self._column(_STATES_TO + self._kept.start, beside)
        columns = slice(_STATES_TO, _STATES_TO + self.count)
        return self._index(("targets",), beside, lambda: self._locations(beside)[:, columns].T.contiguous().long())

    @cached_property
    def _keeps_states(self) -> bool:
        return all(row.state_to is not None for row in self.metadata.rows)

    def _gather(self, name: Name, slots: Tensor, heads: slice | None = None) -> Tensor:
        self.kv_cache.has_gathered, entries = True, self._entries(name)
        stored = entries[slots, heads] if heads else entries.index_select(0, slots)
        return self.values_of(name, stored).unflatten(0, (self._rows, -1))

    def _entries(self, name: Name) -> Tensor:
        """A tensor's entries in one line, after each row has been given its own copy of a page that it shared."""
        pages, window = self.kv_cache.pages[name], self.kv_cache.windows[name]
        if name not in self._touched:
            self._touched.add(name)
            if copies := [row.copies[window] for row in self.metadata.rows if row.copies]:
                sources, targets = self._index(
                    ("copies", window), pages, lambda: _upload(torch.tensor(copies), pages).T
                )
                pages.index_copy_(0, targets, pages.index_select(0, sources))
        return pages.flatten(0, 1)

    def _slots(
        self, purpose: object, name: Name, offsets: range, positions: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Where each row's entries at `positions(starts, offsets)` are in `_entries(name)`."""
        pages, window = self.kv_cache.pages[name], self.kv_cache.windows[name]

        def look_up() -> Tensor:
            starts, size = self._column(_START, pages)[:, None], pages.shape[1]
            wanted = positions(starts, torch.arange(offsets.start, offsets.stop, device=pages.device))
            return (self._tables(window, pages).gather(1, wanted // size) * size + wanted % size).flatten()

        return self._index((purpose, window, pages.shape[1]), pages, look_up)

    def _tables(self, window: Window, beside: Tensor) -> Tensor:
        def select() -> Tensor:
            windows = _windows(self.metadata)
            tables = self._locations(beside)[:, _STATES_TO + self.metadata.kept_states :]
            return tables.unflatten(1, (len(windows), -1))[:, windows.index(window)].long()

        return self._index(("tables", window), beside, select)

    def _column(self, column: int, beside: Tensor) -> Tensor:
        return self._index((column,), beside, lambda: self._locations(beside)[:, column].long())

    def _locations(self, beside: Tensor) -> Tensor:
        return self._index((), beside, lambda: _upload(self.locations, beside))

    def _index(self, key: tuple[Any, ...], beside: Tensor, make: Callable[[], Tensor]) -> Tensor:
        key = *key, beside.device
        if key not in self._indices:
            self._indices[key] = make()
        return self._indices[key]


def _upload(tensor: Tensor, beside: Tensor) -> Tensor:
    """The driver takes its own copy of pageable memory, so there is nothing to wait for."""
    return tensor.to(beside.device, non_blocking=True)
