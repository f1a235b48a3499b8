"""KV caches never travel. For each cache on rank 0, every other rank keeps its own, for its own layers or heads."""

import copy
import weakref
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import Cache, DynamicCache

from spanwise.distributed.serialization import Placeholder, pack, unpack
from spanwise.findings import refusal
from spanwise.planning.tracing.split_points import kind_of_layer
from spanwise.utils.nested import leaves
from spanwise.worker.backends.ragged import RaggedView
from spanwise.worker.cache.kv_cache import KVCache, is_key_value_pair
from spanwise.worker.cache.views import CacheView
from spanwise.worker.replacements import Replacements

OWN_REPLACEMENTS = -1  # the number under which each rank keeps its `Replacements`


@dataclass
class _RemoteCache:
    number: int
    empty: bytes  # what a rank starts from
    has_lengths: bool = True  # rank 0's cache has a layer of each kind, so it knows every length


class RemoteCaches:
    """Rank 0's record of those caches. When one of its own is collected, the other ranks are told to drop theirs."""

    def __init__(self, numbers: Iterator[int], release: Callable[[int], None]) -> None:
        self._numbers, self._release = numbers, release
        self._known: dict[int, _RemoteCache] = {}

    def placeholder_for(self, value: Any) -> Placeholder | None:
        """What is sent in place of a cache: its number, and an empty copy to start from. None for any other value."""
        if isinstance(value, CacheView | RaggedView):  # which is sent as its metadata
            return None
        if isinstance(value, Replacements):
            return OWN_REPLACEMENTS, b""
        if isinstance(value, KVCache | Cache | UserDict):
            remote = self._remote_cache(value)
            return remote.number, remote.empty
        if is_key_value_pair(value) and id(value[0]) in self._known:
            return self._known[id(value[0])].number, b""
        return None

    def adopt(self, result: Any) -> dict[int, int]:
        """Number the caches that a call has made on every rank. Returns their numbers, by index in `caches_in`."""
        numbers = {}
        for index, cache in enumerate(caches_in(result)):
            if id(owner := cache if isinstance(cache, Cache) else cache[0]) not in self._known:
                numbers[index] = next(self._numbers)
                self._note(owner, _RemoteCache(numbers[index], b""))
        return numbers

    def _remote_cache(self, value: Any) -> _RemoteCache:
        if id(value) not in self._known:
            self._note(value, _RemoteCache(next(self._numbers), pack(self._empty_copy(value))))
        return self._known[id(value)]

    def _note(self, value: Any, remote: _RemoteCache) -> None:
        self._known[id(value)] = remote
        weakref.finalize(value, self._forget, id(value))

    def _forget(self, key: int) -> None:
        self._release(self._known.pop(key).number)

    def _empty_copy(self, value: Any) -> Any:
        if isinstance(value, KVCache):
            return KVCache(value.spec, value.size)
        if isinstance(value, Cache) and any(each.dim() > 1 and each.numel() for each in leaves(value, object_depth=2)):
            raise refusal("split-block", "its code fills a cache outside its decoder")
        return value  # or a dict in which blocks leave keys and values for later ones


class StageCaches(RemoteCaches):
    """In a pipeline, where rank 0 has the first `local_layers` of a cache."""

    def __init__(self, local_layers: int, numbers: Iterator[int], release: Callable[[int], None]) -> None:
        super().__init__(numbers, release)
        self._local_layers = local_layers

    def note_use(self, cache: Cache, layer: int) -> None:
        """Point a remote layer of rank 0's cache at a local one of its kind, since masks are sized by its length."""
        remote, layers = self._remote_cache(cache), getattr(cache, "layers", [])
        if layer == self._local_layers and not remote.has_lengths:
            raise refusal(
                "split-block", "the first stage would need a layer of each kind, which fewer stages may allow"
            )
        if layer < len(layers) and kind_of_layer(layers[layer]):
            same_kind = [
                each for each in layers[: self._local_layers] if kind_of_layer(each) == kind_of_layer(layers[layer])
            ]
            layers[layer] = same_kind[0] if same_kind else layers[layer]
            remote.has_lengths &= bool(same_kind)

    def _empty_copy(self, value: Any) -> Any:
        if not isinstance(value, Cache):
            return super()._empty_copy(value)
        if type(value) is not DynamicCache:
            raise refusal("split-block", f"it has a cache of its own kind, {type(value).__name__}")
        if not hasattr(value, "layers"):  # transformers 4
            return DynamicCache()
        empty = copy.copy(value)
        # A block that reads one of rank 0's layers fails on the None, where an empty layer would mislead it.
        empty.layers = [None if index < self._local_layers else layer for index, layer in enumerate(value.layers)]
        return empty


class KeptByNumber(dict[int, Any]):
    """What a follower keeps until rank 0 releases it: its own caches, and in a pipeline blocks' results."""

    def find(self, number: int, empty: bytes) -> Any:
        """The cache that a placeholder stands for."""
        if number not in self:
            self[number] = unpack(empty)
        return self[number]

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.pop(number, None)


def caches_in(result: Any) -> Iterator[Any]:
    """Those in a module's result: transformers' objects, or older code's pairs of keys and values."""
    if isinstance(result, Cache) or is_key_value_pair(result):
        yield from () if isinstance(result, CacheView | RaggedView) else [result]
    elif isinstance(result, tuple | list | Mapping):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from caches_in(item)


def keep_dynamic_caches(model: Any) -> None:
    """Have `generate()` make a cache that grows with what it is given. Only such a one can be divided among ranks."""
    for module in model.modules():
        if getattr(module, "generation_config", None):
            module.generation_config.cache_implementation = None
