"""Undoes what a block has added to its KV cache, so that a call that failed halfway can be repeated."""

from collections.abc import Callable
from typing import Any

from torch import nn

Rollback = Callable[[], None]

# These replace their tensors and never write into them, so a shallow copy of their state is a snapshot.
_APPENDING_LAYERS = frozenset({"DynamicLayer", "DynamicSlidingWindowLayer"})


class Reversible:
    """A cache that knows how to undo a block's call itself."""

    def rollback(self) -> Rollback | None:
        raise NotImplementedError


def layer_index(block: nn.Module) -> int | None:
    """The layer of a transformers cache that this block uses, if it uses exactly one."""
    indices = {index for module in block.modules() if isinstance(index := getattr(module, "layer_idx", None), int)}
    return indices.pop() if len(indices) == 1 else None


def rollback_for(cache: Any, layer: int | None) -> Rollback | None:
    """A function that restores `cache` to its present state. None for any object that isn't known to allow that."""
    if isinstance(cache, Reversible):
        return cache.rollback()
    if type(cache).__name__ != "DynamicCache" or layer is None:
        return None
    if not hasattr(cache, "layers"):  # transformers 4 keeps lists of tensors
        lists = {name: value.copy() if isinstance(value, list) else value for name, value in vars(cache).items()}
        return lambda: vars(cache).update(lists)
    if layer >= len(cache.layers) or type(cache.layers[layer]).__name__ not in _APPENDING_LAYERS:
        return None
    state = vars(cache.layers[layer])
    before = state.copy()
    return lambda: state.update(before)
