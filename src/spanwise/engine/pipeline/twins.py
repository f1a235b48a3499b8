"""Caches stay with their blocks. Where home has one, each other rank has a twin of it, for its own layers."""

import copy
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import Cache, DynamicCache

from spanwise.engine.batching.attention import Pool
from spanwise.engine.pipeline.trip import pack
from spanwise.findings import refusal
from spanwise.planning.seams import kind_of_layer


@dataclass
class _Twin:
    number: int
    blank: bytes  # what a rank starts from
    has_lengths: bool = True  # home's cache can say how long every layer is


class Twins:
    def __init__(self, layers_at_home: int, numbers: Iterator[int], release: Callable[[int], None]) -> None:
        self._at_home, self._numbers, self._release = layers_at_home, numbers, release
        self._known: dict[int, _Twin] = {}

    def twin_of(self, value: Any) -> tuple[int, bytes] | None:
        if isinstance(value, Pool | Cache | UserDict):
            twin = self._twin(value)
            return twin.number, twin.blank
        if isinstance(value, nn.Module):
            raise refusal("split-block", f"its blocks are given a module, {type(value).__name__}")
        return None

    def note_use(self, cache: Cache, layer: int) -> None:
        """The glue sizes its masks by the cache. So a layer that fills elsewhere is shown by one of its kind here."""
        twin, layers = self._twin(cache), getattr(cache, "layers", [])
        if layer == self._at_home and not twin.has_lengths:
            raise refusal(
                "split-block", "the first stage would need a layer of each kind, which fewer stages may allow"
            )
        if layer < len(layers) and kind_of_layer(layers[layer]):
            kin = [each for each in layers[: self._at_home] if kind_of_layer(each) == kind_of_layer(layers[layer])]
            layers[layer] = kin[0] if kin else layers[layer]
            twin.has_lengths &= bool(kin)

    def _twin(self, value: Any) -> _Twin:
        if id(value) not in self._known:
            self._known[id(value)] = _Twin(next(self._numbers), pack(self._blank(value)))
            weakref.finalize(value, self._forget, id(value))
        return self._known[id(value)]

    def _forget(self, key: int) -> None:
        self._release(self._known.pop(key).number)

    def _blank(self, value: Any) -> Any:
        if isinstance(value, UserDict):  # in which blocks leave keys and values for later ones
            return value
        if isinstance(value, Pool):
            return Pool(value.size, value.windows)
        if type(value) is not DynamicCache:
            raise refusal("split-block", f"it has a cache of its own kind, {type(value).__name__}")
        if not hasattr(value, "layers"):  # transformers 4
            return DynamicCache()
        blank = copy.copy(value)
        # A block that reads a layer of home's fails on the None, where an empty layer would mislead it.
        blank.layers = [None if index < self._at_home else layer for index, layer in enumerate(value.layers)]
        return blank
