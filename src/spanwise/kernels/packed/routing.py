"""A layer's tokens sorted by expert, so that a kernel reads each expert once. Nothing here waits for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

DECODED_TOKENS = 64  # the most that the engine decodes in one step


class ByExpert(NamedTuple):
    """Expert `e` has `pairs[starts[e] : starts[e + 1]]`. Both are int64."""

    pairs: Tensor
    starts: Tensor


class Routing:
    """The experts that a layer's tokens chose. A pair is one choice of one token, numbered `token * top_k + choice`."""

    def __init__(self, chosen: Tensor, experts: int, is_shard: bool = False) -> None:
        """`chosen` is (tokens, top_k), and `experts` is how many the layer has.

        In a shard, the id `experts` stands for one that another rank has. A kernel reads nothing for such a pair, and
        leaves its row of results unwritten.
        """
        self.ids = chosen.flatten().long().contiguous()  # each pair's expert
        self.tokens, self.top_k = chosen.shape
        self.experts, self.is_shard = experts, is_shard
        self._by_expert: ByExpert | None = None

    @property
    def by_expert(self) -> ByExpert:
        """It is computed once, and only if a kernel asks."""
        if self._by_expert is None:
            ids, pairs = self.ids.sort(stable=True)
            bounds = torch.arange(self.experts + 1, device=ids.device)
            self._by_expert = ByExpert(pairs, torch.searchsorted(ids, bounds))
        return self._by_expert

    @property
    def indices(self) -> Tensor:
        """`ids` for indexing a stack, with the last expert in place of another rank's."""
        return self.ids.clamp(max=self.experts - 1) if self.is_shard else self.ids

    def for_each_pair(self, inputs: Tensor) -> Tensor:
        """Inputs with a row for each token or for each pair, as the latter."""
        return inputs if len(inputs) == len(self.ids) else inputs.repeat_interleave(self.top_k, 0)

    def in_column_order(self, inputs: Tensor, order: Tensor | None) -> Tensor:
        """For act-order, in which each expert has its own order of columns. That takes a row for each pair."""
        return inputs if order is None else self.for_each_pair(inputs).gather(-1, order[self.indices].long())
