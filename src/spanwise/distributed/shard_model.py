"""Where a sharded model is entered, and how followers get the embeddings whose tables only rank 0 has."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spanwise.distributed.lockstep import Lockstep
from spanwise.planning.blocks import find_blocks, place_of
from spanwise.planning.pipeline import OTHER_RANK
from spanwise.planning.plan import DeviceMap
from spanwise.sharding.shard import connect_model, held_by
from spanwise.utils.nested import leaves
from spanwise.utils.override import Override

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def connect_shard(model: Any, lockstep: Lockstep, of_followers: DeviceMap) -> None:
    """Make a rank's loaded model work with the others'. `of_followers` is the device map of any follower."""
    connect_model(model, lockstep)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and place_of(name, of_followers) == OTHER_RANK:
            if lockstep.rank == 0:
                Override(module, "forward", partial(_look_up_and_send, lockstep, module.forward))
            else:
                _do_without_table(module, lockstep, model.forward.device)
    if lockstep.rank:
        _anchor(model, model.forward.device)


def entry_points(model: nn.Module) -> Iterator[tuple[str, bool]]:
    """The modules in whose calls the collectives are, by name: the decoder, and the output layer. With each, whether
    it has blocks, and so uses the KV cache.
    """
    blocks = {block.name: block.name for block in find_blocks(model)}
    found = {}
    for name, module in model.named_modules():
        if held_by(module) and (block := place_of(name, blocks)):
            owner = str(block).rpartition(".")[0]
            while isinstance(model.get_submodule(owner), _CONTAINERS):
                owner = owner.rpartition(".")[0]
            found[owner] = True
        elif held_by(module):
            found[name] = False
    yield from found.items()


def _look_up_and_send(lockstep: Lockstep, forward: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    rows = forward(*args, **kwargs)
    return lockstep.broadcast(rows) if lockstep.is_running else rows


def _do_without_table(module: nn.Embedding, lockstep: Lockstep, device: torch.device) -> None:
    """Code may mention the weight, as for a padding row. It gets NaN, which takes no memory and can't pass unseen."""
    dtype = module.weight.dtype

    def receive(*args: Any, **kwargs: Any) -> Tensor:
        shape = *next(leaves((args, kwargs))).shape, module.embedding_dim
        return lockstep.broadcast(torch.empty(shape, dtype=dtype, device=device))

    Override(module, "forward", receive)
    if isinstance(module.weight, nn.Parameter):
        missing = torch.full((), math.nan, dtype=dtype, device=device).expand(module.weight.shape)
        module.weight = nn.Parameter(missing, requires_grad=False)


def _anchor(model: nn.Module, device: torch.device) -> None:
    """A model's `device` is that of its first parameter, which may be in a vision tower that a follower hasn't."""
    for part in (each for each in model.modules() if isinstance(each, PreTrainedModel)):
        if part.device.type == "meta" and not all(weight.is_meta for weight in part.parameters()):
            anchor = nn.Parameter(torch.empty(0, dtype=part.dtype, device=device), requires_grad=False)
            part.register_parameter("device_anchor", anchor)
