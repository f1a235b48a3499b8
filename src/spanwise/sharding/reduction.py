"""The hooks that make the whole module's output out of its shards' outputs."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from spanwise.sharding.rule import Ranks, Rule
from spanwise.utils.nested import leaves
from spanwise.utils.override import Override

# Terms that cancel may each be beyond float16's range although their sum isn't. So they are computed and summed at a
# fraction of their size, which a power of two does without rounding.
_HEADROOM = 8


def connect_output(
    module: nn.Module, rule: Rule, bounds: Sequence[int], returns: int | None, ranks: Ranks, is_half: bool
) -> None:
    """With `returns`, this rank has none of the module's units, and only takes part in the sum."""
    if rule.sums_itself:
        return
    if rule.gathers:
        cut = next(iter(rule.splits[0].cuts.values()))
        widths = [cut.length(range(*pair)) for pair in pairwise(bounds)]
        _Gather(module, ranks, widths)
        return
    layer: Any = module.get_submodule(rule.output)
    scale = _HEADROOM if rule.output and is_half else 1
    if returns is not None:
        Override(module, "forward", partial(_without_units, module, rule, ranks, scale, returns))
        return
    if scale != 1:
        layer.register_forward_pre_hook(_shrink_input)
        if layer.bias is not None:
            layer.bias.data = layer.bias.data / scale
    sum_output(layer, ranks, scale)


def sum_output(layer: nn.Module, ranks: Ranks, scale: int = 1) -> None:
    layer.register_forward_hook(partial(_reduce, ranks, scale))


def _shrink_input(layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return args[0] / _HEADROOM


def _reduce(ranks: Ranks, scale: int, layer: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return sum_terms(ranks, output[0], scale), *output[1:]
    return sum_terms(ranks, output, scale)


def sum_terms(ranks: Ranks, term: Tensor, scale: int = 1) -> Tensor:
    total = ranks.all_reduce(term.reshape(-1, term.shape[-1]).contiguous()).view(term.shape)
    return total if scale == 1 else total * scale


class _Gather(Override):
    """The other ranks go on with zeros, since the model's code may rely on the logits' shape."""

    def __init__(self, module: nn.Module, ranks: Ranks, widths: list[int]) -> None:
        super().__init__(module, "forward")
        self._ranks, self._widths = ranks, widths

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        whole = self._ranks.gather(logits := self.__wrapped__(*args, **kwargs), self._widths)
        return logits.new_zeros(*logits.shape[:-1], sum(self._widths)) if whole is None else whole


def _without_units(
    module: nn.Module, rule: Rule, ranks: Ranks, scale: int, returns: int, /, *args: Any, **kwargs: Any
) -> Any:
    hidden: Tensor = kwargs["hidden_states"] if "hidden_states" in kwargs else next(leaves((args, kwargs)))
    if (cache := next(leaves((args, kwargs), Cache), None)) is not None:
        for split in rule.splits:
            split.stand_in(module, hidden, cache)
    weights = module.get_submodule(rule.output).parameters() if rule.output else ()  # they may be kept in float32
    dtype = next((each.dtype for each in weights if each.is_floating_point() and each.itemsize > 1), hidden.dtype)
    total = sum_terms(ranks, torch.zeros_like(hidden, dtype=dtype), scale)
    return (total, *[None] * (returns - 1)) if returns else total
