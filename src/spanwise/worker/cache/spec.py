"""What each layer of a model keeps from token to token, as read from the cache that its own code has made."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from spanwise.engine.batch import Window

_KNOWN_LAYERS = frozenset(
    {
        "DummyLayer",  # it keeps nothing, or uses another layer's keys
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "DynamicCompressedLayer",
        "DynamicSlidingWindowCompressedLayer",
        "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
    }
)


class Unbatchable(Exception):
    """The model, or a request, has to be answered alone. The message says why."""


@dataclass(frozen=True)
class LayerSpec:
    layer_class: type  # transformers' own
    window: Window  # of its keys and values. A chunk of chunked attention is within one
    states: int  # how many convolution states it has, and as many recurrent ones

    def new_layer(self) -> Any:
        settings = {"sliding_window": self.window, "number_of_states": self.states}
        return self.layer_class(**{name: value for name, value in settings.items() if value})


@dataclass(frozen=True)
class DynamicCacheSpec:
    layers: tuple[LayerSpec, ...]  # empty in transformers 4, where each keeps all its keys and values

    @property
    def windows(self) -> set[Window]:
        return {None, *(layer.window for layer in self.layers)}

    @property
    def has_keys(self) -> bool:
        return not self.layers or any(hasattr(layer.layer_class, "update") for layer in self.layers)


@dataclass(frozen=True)
class TupleCacheSpec:
    """Older code keeps a pair of tensors for each layer, and chooses the order of their axes itself."""

    layers: int
    token_axis: int
    has_keys = True

    @property
    def windows(self) -> set[Window]:
        return {None}

    @property
    def row_axis(self) -> int:
        return 0 if self.token_axis else 1


CacheSpec = DynamicCacheSpec | TupleCacheSpec


def spec_of(cache: Any, length: int) -> CacheSpec:
    """`cache` has `length` tokens, a number that no other axis is likely to have. Raises `Unbatchable`."""
    if type(cache) is DynamicCache:
        layers = getattr(cache, "layers", ())
        if unknown := {type(layer).__name__ for layer in layers} - _KNOWN_LAYERS:
            raise Unbatchable(f"it has a cache layer of its own kind, {min(unknown)}")
        return DynamicCacheSpec(
            tuple(
                LayerSpec(type(layer), getattr(layer, "sliding_window", None), getattr(layer, "number_of_states", 0))
                for layer in layers
            )
        )
    if isinstance(cache, tuple | list) and cache and is_key_value_pair(cache[0]) and length in cache[0][0].shape:
        return TupleCacheSpec(len(cache), cache[0][0].shape.index(length))
    raise Unbatchable(f"it has a cache of its own kind, {type(cache).__name__}" if cache else "it keeps no cache")


def is_key_value_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and [isinstance(each, Tensor) and each.dim() for each in value] == [4, 4]
