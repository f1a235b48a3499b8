"""Where a sharded model is entered, and how followers get the embeddings whose tables only rank 0 has."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spanwise.distributed.lockstep import Lockstep
from spanwise.planning.blocks import find_blocks, place_of
from spanwise.planning.pipeline import OTHER_RANK
from spanwise.planning.plan import DeviceMap
from spanwise.runtime.recording import language_model_of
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


def entry_points(model: nn.Module, of_followers: DeviceMap) -> dict[str, bool]:
    """The modules whose calls have the collectives: the decoder and the output layer. Each is True if it has blocks.

    If the blocks' parent is the whole model, or has a vision tower that followers lack, the blocks take its place.
    """
    blocks, modules = {block.name: block.name for block in find_blocks(model)}, dict(model.named_modules())
    absent = (name for name, place in of_followers.items() if place == OTHER_RANK)
    towers = [name for name in absent if not isinstance(modules.get(name), nn.Embedding)]

    def decoder_of(block: str) -> str:
        parent = block.rpartition(".")[0]
        while isinstance(modules[parent], _CONTAINERS):
            parent = parent.rpartition(".")[0]
        is_whole = modules[parent] in (model, language_model_of(model))
        return block if is_whole or any(tower.startswith(f"{parent}.") for tower in towers) else parent

    sharded = {name: place_of(name, blocks) for name, module in modules.items() if held_by(module)}
    return {decoder_of(str(block)) if block else name: bool(block) for name, block in sharded.items()}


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
