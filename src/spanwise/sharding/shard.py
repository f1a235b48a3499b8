"""A rank's shard as plain data, and the model that it makes of a whole one.

`narrow_model` changes a model that has no weights yet. Once those are loaded, `connect_model` adds the collectives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from spanwise.sharding.choices import share_choices
from spanwise.sharding.finders import candidates
from spanwise.sharding.reduction import connect_output
from spanwise.sharding.rule import Ranks, Rule
from spanwise.utils.dotted_names import join

_HELD = "_spanwise_shard"


class ModuleShard(TypedDict):
    rule: int  # which of the module's candidates has passed its proof
    # What a rank without units returns in the module's place: a tuple of this length, or for 0 a tensor. With None,
    # the module does more than the sum, so every rank needs a unit of each split.
    returns: int | None
    bounds: list[list[int]]  # for each split, the first unit of each rank, and then the number of units


class Shard(TypedDict):
    rank: int
    modules: dict[str, ModuleShard]


class Slice(NamedTuple):
    """A rank's part of a tensor: these spans of one dimension, one after another. Any of them may be empty."""

    dim: int
    spans: list[range]
    shape: tuple[int, ...]  # of the whole tensor


@dataclass(frozen=True)
class Held:
    """What a sharded module has of the whole one."""

    rule: Rule
    rank: int
    bounds: Sequence[Sequence[int]]
    returns: int | None = None

    @property
    def ranges(self) -> list[range]:
        return [range(*bounds[self.rank : self.rank + 2]) for bounds in self.bounds]

    @property
    def is_empty(self) -> bool:
        return not any(self.ranges)


def narrow_model(model: nn.Module, shard: Shard) -> dict[str, Slice]:
    """Turn a model into a rank's, in place. Returns the slices that its narrower tensors are, by their names.

    A tensor that has values keeps its part of them. An output layer is no longer tied to the embedding.
    """
    found = candidates(model, list(shard["modules"]))
    slices: dict[str, Slice] = {}
    for name, part in shard["modules"].items():
        held = Held(found[name][part["rule"]], shard["rank"], part["bounds"], part["returns"])
        slices |= {join(name, key): each for key, each in narrow(model.get_submodule(name), held).items()}
    return slices


def connect_model(model: nn.Module, ranks: Ranks) -> None:
    """Make a rank's model work with the others. Call it once, when its weights and adapters are loaded."""
    is_half = getattr(model, "dtype", None) == torch.float16
    for module in list(model.modules()):
        if held := held_by(module):
            for split, units in zip(held.rule.splits, held.ranges, strict=True):
                for bias in (attrgetter(name)(module) for name in split.once if 0 not in units):
                    bias.data = torch.zeros_like(bias)
                split.connect(module, units, ranks)
            share_choices(module, ranks)
            connect_output(module, held.rule, held.bounds[0], held.returns if held.is_empty else None, ranks, is_half)


def held_by(module: nn.Module) -> Held | None:
    """None for a module that isn't sharded itself."""
    return vars(module).get(_HELD)


def narrow(module: nn.Module, held: Held) -> dict[str, Slice]:
    slices = {}
    for split, units in zip(held.rule.splits, held.ranges, strict=True):
        for name, cut in split.cuts.items():
            path, _, leaf = name.rpartition(".")
            owner = module.get_submodule(path)
            whole: Tensor = getattr(owner, leaf)
            slices[name] = Slice(cut.dim, cut.spans(units), tuple(whole.shape))
            shape = [cut.length(units) if dim == cut.dim else size for dim, size in enumerate(whole.shape)]
            part = whole.new_empty(shape) if whole.is_meta else cut.take(whole.detach(), units)
            setattr(owner, leaf, nn.Parameter(part, whole.requires_grad) if isinstance(whole, nn.Parameter) else part)
            if leaf == "weight":
                _follow_weight(owner)
        for name, cut in split.counts.items():
            _set_count(module, name, cut.length(units))
        split.adapt(module, units)
    vars(module)[_HELD] = held
    return slices


def _follow_weight(layer: Any) -> None:
    shape = layer.weight.shape
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = shape
    elif isinstance(layer, Conv1D):
        layer.nx, layer.nf = shape
    elif isinstance(layer, nn.Conv1d) and layer.groups == layer.out_channels:
        layer.groups = layer.in_channels = layer.out_channels = shape[0]
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm) and len(layer.normalized_shape) == len(shape):
        layer.normalized_shape = tuple(shape)


def _set_count(module: nn.Module, name: str, value: int) -> None:
    *path, leaf = name.split(".")
    owner: Any = module
    for step in path:
        if not isinstance(getattr(owner, step), nn.Module | _ConfigView):
            setattr(owner, step, _ConfigView(getattr(owner, step)))
        owner = getattr(owner, step)
    setattr(owner, leaf, value)


class _ConfigView:
    """One module's own values over the model's config, whose later changes it still sees."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":  # as while it is being copied
            raise AttributeError(name)
        return getattr(self._config, name)
