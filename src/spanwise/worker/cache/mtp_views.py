"""An MTP head's layer of the KV cache, as the cache that its attention expects."""

from typing import Any

import torch
from torch import Tensor

from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.cache.kv_cache import DynamicCacheSpec
from spanwise.worker.cache.views import DynamicCacheView


class Stored(Exception):
    """Ends a pass that only fills the layer. The head's attention and its MLP are needed only for drafting."""


class HeadView(DynamicCacheView):
    def __init__(self, access: CacheAccess, only_fills: bool) -> None:
        super().__init__(access, DynamicCacheSpec(()))  # full attention, in a layer that isn't one of the model's
        self._only_fills = only_fills

    def attention_mask(self, beside: Tensor) -> Tensor | None:
        """The first slot is masked like padding: no hidden state comes before it, so no head is trained with it."""
        return None if self._only_fills else self._after_first_slot(beside)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        read_keys, read_values = self.store(key_states, value_states, layer_idx)
        if self._only_fills:
            raise Stored
        return read_keys(), read_values()

    def _after_first_slot(self, beside: Tensor) -> Tensor:
        access = self.access
        columns = torch.arange(access.past + access.count, device=beside.device)
        return columns > access.past - access.starts(beside)[:, None]


class SparseHeadView(HeadView):
    """For attention with an indexer, which keeps a key for each group of tokens, and the unfinished group's inputs.

    A head's groups begin at slot 1, so they straddle pages, and it has no state slots. So each token's slot has that
    token's input to the indexer, and its group's key so far.
    """

    def __init__(self, access: CacheAccess, only_fills: bool, group_sizes: dict[str, int]) -> None:
        """`group_sizes` has each indexer's. It is filled in by the head's first pass, and shared with later ones."""
        super().__init__(access, only_fills)
        self._group_sizes = group_sizes

    def attention_mask(self, beside: Tensor) -> Tensor:
        return self._after_first_slot(beside)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if not self._only_fills:
            return super().update(key_states, value_states, layer_idx)
        self.store(key_states, value_states, layer_idx)
        return key_states, value_states  # the indexer comes next

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        if not self.access.past:
            return None
        inputs, size = (layer_idx, f"{name} inputs"), self._group_sizes[name]
        last = self.access.starts(self.access.kv_cache.pages[inputs])[:, None] - 1
        slots = last // size * size + torch.arange(1, size + 1, device=last.device)
        return self.access.read_at(inputs, slots.minimum(last)).masked_fill((slots > last)[..., None], 0)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """`states` has a key for each of `groups`, and `attention_mask` the running count of tokens."""
        assert groups is not None
        assert tail is not None
        access, self._group_sizes[name] = self.access, group_size
        counts = attention_mask[:, -query_length - 1 :, None].long()
        places = (counts[:, 1:] - 1 - counts[:, :1] // group_size * group_size).clamp(min=0)  # from the first group's
        inputs = torch.cat([groups.flatten(1, 2), tail], dim=1).take_along_dim(places, dim=1)
        keys = states.take_along_dim((places // group_size).clamp(max=states.shape[1] - 1), dim=1)
        access.write((layer_idx, f"{name} inputs"), None, inputs, is_exact=True)
        access.write((layer_idx, name), None, keys, is_exact=True)
        if self._only_fills:
            raise Stored
        ends = torch.arange(group_size, access.past + query_length + group_size, group_size, device=keys.device)
        return access.read_at((layer_idx, name), ends.minimum(counts[:, -1]))
