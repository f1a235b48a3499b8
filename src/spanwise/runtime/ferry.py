"""Carries tensors to where they are needed during one call of a model, each at most once to each device."""

import operator
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from copy import copy as shallow_copy
from dataclasses import dataclass
from typing import Any

import torch

from spanwise.runtime.routes import move

# Under these names a model passes its cache in and out. Caches stay with their blocks.
CACHE_NAMES = frozenset({"past_key_values", "past_key_value", "cache", "cache_params", "mems", "state"})


@dataclass(slots=True)
class _Trip:
    source: weakref.ref[torch.Tensor]
    copy: torch.Tensor


class Ferry:
    """Remembers each copy for as long as its source lives, and keeps the two equal when either is written to."""

    def __init__(self) -> None:
        self._trips: dict[tuple[int, torch.device], _Trip] = {}

    def carry(self, value: Any, device: torch.device) -> Any:
        """`value` with its tensors on `device`, looking into tuples. It is the same object if nothing moved."""
        if isinstance(value, torch.Tensor):
            return value if value.device == device or value.is_meta else self._copy_of(value, device)
        if isinstance(value, tuple):
            return rebuilt(value, [self.carry(item, device) for item in value])
        return value

    def carry_all(self, value: Any, device: torch.device) -> Any:
        """The same, looking into lists and mappings too. Those are copied, so the caller's stay as they are."""
        return map_tensors(value, lambda tensor: self.carry(tensor, device))

    @contextmanager
    def lend(self, container: list[Any] | MutableMapping[Any, Any], device: torch.device) -> Iterator[None]:
        """Have a container's tensors on `device` for a while. It keeps its identity, because blocks write to it.

        One that spans devices, such as a list with a cache for each layer, is left for the net to pick from.
        """
        items = dict(enumerate(container) if isinstance(container, list) else container)
        lent = {}
        if len({tensor.device for tensor in tensors_in(list(items.values()))}) == 1:
            lent = {key: copy for key, item in items.items() if (copy := self.carry(item, device)) is not item}
        for key, copy in lent.items():
            container[key] = copy
        try:
            yield
        finally:
            for key, item in list(enumerate(container) if isinstance(container, list) else container.items()):
                if key in lent and item is lent[key]:
                    container[key] = items[key]

    def after_write(self, written: torch.Tensor) -> None:
        """Pass an in-place change of a copy on to its source, and forget the copies that are now out of date."""
        pending, current = [memory_of(written)], set()
        while pending:
            memory = pending.pop()
            for key, trip in list(self._trips.items()):
                source = trip.source()
                if source is None or key in current:
                    continue
                if memory_of(trip.copy) == memory and trip.copy.shape == source.shape:
                    source.detach().copy_(move(trip.copy.detach(), source.device))
                    current.add(key)
                    pending.append(memory_of(source))
                elif memory in (memory_of(source), memory_of(trip.copy)):
                    self._trips.pop(key, None)

    def forget(self) -> None:
        self._trips.clear()

    def _copy_of(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        key, trips = (id(tensor), device), self._trips
        trip = trips.get(key)
        if trip is None:
            trip = trips[key] = _Trip(weakref.ref(tensor, lambda _: trips.pop(key, None)), move(tensor, device))
        return trip.copy


def memory_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and all its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, MutableMapping):
        for name, item in value.items():
            if name not in CACHE_NAMES:
                yield from tensors_in(item)


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        return rebuilt(value, [map_tensors(item, change) for item in value])
    if isinstance(value, MutableMapping):
        items = {name: map_tensors(item, change) for name, item in value.items() if name not in CACHE_NAMES}
        if changed := {name: item for name, item in items.items() if item is not value[name]}:
            value = shallow_copy(value)
            for name, item in changed.items():  # one by one, since a ModelOutput has no update()
                value[name] = item
    return value


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    """A sequence of the same type with these items, or the same one if none has changed."""
    if all(map(operator.is_, items, sequence)):
        return sequence
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)
