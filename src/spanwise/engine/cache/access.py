"""Reads and writes one step's rows in the KV cache. Tensors here are (rows, tokens, ...), and states (rows, ...)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.engine.cache.kv_cache import KVCache, Name
from spanwise.engine.cache.spec import Unbatchable
from spanwise.engine.scheduling.metadata import NO_PAGE, PAGE_SIZE, AttentionMetadata, Window


class CacheAccess:
    """A row is padded with its own entries. A mask would hide a neighbour's as well, unless one of them were NaN."""

    def __init__(self, kv_cache: KVCache, metadata: AttentionMetadata) -> None:
        self.kv_cache, self.metadata, self.past, self.count = kv_cache, metadata, metadata.past, metadata.count
        self._starts = np.array([[row.start] for row in metadata.rows])
        self._indices: dict[tuple[Any, ...], Tensor] = {}  # each goes to a device once, for all its layers
        self._touched: set[Name] = set()  # pages that have been copied, and states that have been written

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheAccess, (self.kv_cache, self.metadata)

    def first_visible(self, window: Window) -> int:
        """The first column of the padded rows that a new token attends to."""
        return max(self.past - window + 1, 0) if window else 0

    def write(self, name: Name, window: Window, new: Tensor, group: int = 1) -> None:
        """Store the step's new entries: one for each token, or for each `group` of tokens."""
        entries = -(-self.count // group)
        if new.shape[:2] != (len(self._starts), entries) or PAGE_SIZE % group:
            raise Unbatchable("its cache doesn't keep an entry for each token")
        if name not in self.kv_cache.pages:
            self.kv_cache.windows[name] = window
            pages = self.kv_cache.size.pages[window]
            self.kv_cache.pages[name] = new.new_empty(pages, PAGE_SIZE // group, *new.shape[2:])
        # The start of a long head is outside the window already, and has no pages.
        skipped = 0 if self.past else self.metadata.rows[0].tables[window].count(NO_PAGE) * PAGE_SIZE
        slots = self._slots("new", name, lambda: self._starts // group + np.arange(skipped, entries))
        self._entries(name).index_copy_(0, slots, new[:, skipped:].flatten(0, 1))

    def read(self, name: Name, with_new: bool = True) -> Tensor:
        """The entries that the new tokens attend to, padded on the left."""
        first, stop = self.first_visible(self.kv_cache.windows[name]), self.past + self.count * with_new
        slots = self._slots(stop, name, lambda: np.maximum(self._starts - self.past + np.arange(first, stop), 0))
        return self._entries(name).index_select(0, slots).unflatten(0, (len(self._starts), -1))

    def read_groups(self, name: Name, group: int, length: int) -> Tensor:
        """The first `length` entries of each row, padded on the right."""
        last = self._starts // group + (self.count - 1) // group
        slots = self._slots(("groups", length), name, lambda: np.minimum(np.arange(length), last))
        return self._entries(name).index_select(0, slots).unflatten(0, (len(self._starts), -1))

    def check_counts(self, name: Name, counts: Tensor) -> None:
        """In its first padded step, refuse an indexer that counts the padding among a row's tokens.

        Padding would change which keys it selects, but only in rows that are too long for the trial.
        """
        if name not in self.kv_cache.checked and self._starts.min() < self.past:
            if counts[:, -1:].tolist() != (self._starts + self.count).tolist():
                raise Unbatchable("padding changes which keys its sparse attention selects")
            self.kv_cache.checked.add(name)

    def read_state(self, name: Name) -> Tensor | None:
        states, written = self.kv_cache.states.get(name), name in self._touched
        if states is None or not (self.past or written):
            return None
        slots = [row.state_to if written else row.state_from for row in self.metadata.rows]
        return states.index_select(0, self._index(("state", written), states, lambda: slots))

    def write_state(self, name: Name, state: Tensor) -> None:
        slots = [row.state_to for row in self.metadata.rows]
        if None in slots:
            return
        if name not in self.kv_cache.states:
            self.kv_cache.states[name] = state.new_empty(self.kv_cache.size.states, *state.shape[1:])
        self.kv_cache.states[name].index_copy_(0, self._index(("state", True), state, lambda: slots), state)
        self._touched.add(name)

    def _entries(self, name: Name) -> Tensor:
        """A tensor's entries in one line, after each row has been given its own copy of a page that it shared."""
        pages, window = self.kv_cache.pages[name], self.kv_cache.windows[name]
        if name not in self._touched:
            self._touched.add(name)
            if copies := [row.copies[window] for row in self.metadata.rows if row.copies]:
                sources, targets = self._index(("copies", window), pages, lambda: np.transpose(copies))
                pages.index_copy_(0, targets, pages.index_select(0, sources))
        return pages.flatten(0, 1)

    def _slots(self, purpose: object, name: Name, positions: Callable[[], np.ndarray]) -> Tensor:
        """Where each row's entries at `positions()` are in `_entries(name)`."""
        pages, window = self.kv_cache.pages[name], self.kv_cache.windows[name]

        def look_up() -> np.ndarray:
            in_table, in_page = np.divmod(positions(), pages.shape[1])
            found = [np.take(row.tables[window], at) for row, at in zip(self.metadata.rows, in_table, strict=True)]
            return (np.stack(found) * pages.shape[1] + in_page).ravel()

        return self._index((purpose, window, pages.shape[1]), pages, look_up)

    def _index(self, key: tuple[Any, ...], beside: Tensor, make: Callable[[], Any]) -> Tensor:
        key = *key, beside.device
        if key not in self._indices:
            self._indices[key] = torch.from_numpy(np.ascontiguousarray(make(), np.int64)).to(beside.device)
        return self._indices[key]
