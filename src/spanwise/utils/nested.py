"""Finding and replacing the tensors inside nested arguments and results."""

import copy
import operator
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn

Containers = tuple[type, ...]

SEQUENCES: Containers = (tuple, list)
_CONTAINERS: Containers = (tuple, list, Mapping)


def leaves(
    value: Any,
    kind: type = torch.Tensor,
    *,
    within: Containers = _CONTAINERS,
    skip_keys: Container[Any] = (),
    object_depth: int = 0,
) -> Iterator[Any]:
    """Yield each instance of `kind` in `value`, looking into the container types in `within`.

    With `object_depth`, also look into that many levels of attributes of objects such as caches, but never of modules.
    """
    if isinstance(value, kind):
        yield value
        return
    if isinstance(value, within):
        items: Any = value if isinstance(value, SEQUENCES) else _entries(value, skip_keys).values()
    elif object_depth and hasattr(value, "__dict__") and not isinstance(value, nn.Module | type):
        items, object_depth = vars(value).values(), object_depth - 1
    else:
        return
    for item in items:  # this runs for every op, so it recurses only where it must
        if isinstance(item, kind):
            yield item
        elif object_depth or isinstance(item, within):
            yield from leaves(item, kind, within=within, skip_keys=skip_keys, object_depth=object_depth)


def map_leaves(
    value: Any,
    change: Callable[[Any], Any],
    kind: type = torch.Tensor,
    *,
    within: Containers = _CONTAINERS,
    skip_keys: Container[Any] = (),
) -> Any:
    """Return `value` with `change` applied to each instance of `kind` in it.

    `value` is never modified. A container in which nothing changes is returned as the same object, because a model's
    blocks may share it and write to it.
    """
    if isinstance(value, kind):
        return change(value)
    if not isinstance(value, within):
        return value
    entries = None if isinstance(value, SEQUENCES) else _entries(value, skip_keys)
    container: Any = value
    before = container if entries is None else entries.values()
    after = []
    for item in before:  # as in `leaves`
        if isinstance(item, kind):
            item = change(item)
        elif isinstance(item, within):
            item = map_leaves(item, change, kind, within=within, skip_keys=skip_keys)
        after.append(item)
    if all(map(operator.is_, after, before)):
        return container
    if entries is None:
        return type(container)(*after) if hasattr(container, "_fields") else type(container)(after)
    container = copy.copy(container)
    for key, item in zip(entries, after, strict=True):  # one by one, since a ModelOutput has no update()
        container[key] = item
    return container


def _entries(mapping: Any, skip_keys: Container[Any]) -> dict[Any, Any]:
    return {key: item for key, item in mapping.items() if key not in skip_keys}
