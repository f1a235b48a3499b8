"""What each layer of a model keeps from token to token, and the tensors that hold it for every sequence."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from spanwise.engine.batch import CacheSize, Window
from spanwise.utils.torch_internals import allocation_size
from spanwise.worker.cache.paged_attention import PagedAttention
from spanwise.worker.graphs.pool import GraphPool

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


Name = tuple[int, str]  # a layer, and which of its tensors


@dataclass
class CacheCost:
    """The bytes that the cache takes on one device."""

    page: Counter[Window] = field(default_factory=Counter)
    state: int = 0
    rounding: int = 0

    def of(self, size: CacheSize) -> int:
        pages = sum(self.page[window] * count for window, count in size.pages.items())
        return pages + self.state * size.states + self.rounding


@dataclass
class KVCache:
    """A tensor is made when a layer first writes to it, so a rank has only its own layers, or its own heads."""

    spec: CacheSpec
    size: CacheSize
    is_8bit: bool = False  # keys and values are quantized as they are written
    is_ragged: bool = False  # the ragged backend calls the attention, and can gather long rows a part at a time
    pages: dict[Name, Tensor] = field(default_factory=dict)  # (pages, entries in a page, ...)
    windows: dict[Name, Window] = field(default_factory=dict)  # of each of those
    quantized: dict[Name, torch.dtype] = field(default_factory=dict)  # those that are, with their values' dtype
    states: dict[Name, Tensor] = field(default_factory=dict)  # (slots, ...)
    host: dict[Any, Tensor] = field(default_factory=dict)  # the host cache: evicted pages and snapshots
    set_aside: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # parts that a proof writes to, with copies
    checked: set[Name] = field(default_factory=set)  # by `CacheAccess.check_counts`
    paged_attention: PagedAttention | None = None
    has_gathered: bool = False  # the last forward pass copied keys or values out of their pages
    graphs: GraphPool | None = None  # they have the addresses of these tensors

    def resize(self, size: CacheSize) -> None:
        """Allocate every tensor afresh. The contents are lost."""
        self.size, self.graphs = CacheSize(), None
        for tensors in (self.pages, self.states):
            tensors.update({name: tensor.new_empty(0, *tensor.shape[1:]) for name, tensor in tensors.items()})
        for name, tensor in self.pages.items():
            self.pages[name] = tensor.new_empty(size.pages.get(self.windows[name], 0), *tensor.shape[1:])
        for name, tensor in self.states.items():
            self.states[name] = tensor.new_empty(size.states, *tensor.shape[1:])
        self.size = size

    def costs(self) -> dict[int, CacheCost]:
        """By GPU index, with -1 for the CPU."""
        costs: defaultdict[int, CacheCost] = defaultdict(CacheCost)
        for name, tensor in self.pages.items():
            costs[tensor.get_device()].page[self.windows[name]] += tensor[0].nbytes
        for tensor in self.states.values():
            costs[tensor.get_device()].state += tensor[0].nbytes
        for tensor in (*self.pages.values(), *self.states.values()):
            costs[tensor.get_device()].rounding += allocation_size(1)
        return costs
