"""Discrete choices, which rank 0 makes for all: cards round differently, so a near tie may fall either way."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.sharding.rule import Ranks
from spanwise.utils.nested import map_leaves


def share_choices(module: nn.Module, ranks: Ranks) -> None:
    """Make all the heads of a sparse attention see the tokens that rank 0's indexer has picked."""
    if isinstance(indexer := getattr(module, "indexer", None), nn.Module):
        indexer.register_forward_hook(partial(share_output, ranks))


def share_output(ranks: Ranks, module: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook. It copies each tensor, which may be a view of one that the model keeps."""
    return map_leaves(output, lambda each: ranks.broadcast(each.clone(memory_format=torch.contiguous_format)))


def shared_routing(ranks: Ranks, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Rank 0's experts for each token, and their weights, in one broadcast. float32 holds both exactly."""
    message = ranks.broadcast(torch.stack([chosen.float(), weights.float()]))
    return message[0].long(), message[1].to(weights.dtype)
