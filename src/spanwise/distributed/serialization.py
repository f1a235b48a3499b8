"""What ranks send each other, as MessagePack: tensors bit for bit, plain data, and records of those.

A message can name no code but the functions in `RPCS`. A record is rebuilt from its fields, without a call of its
class, and nothing is imported for it. An object that occurs twice in a message arrives as one, as blocks expect of the
arguments that they share.
"""

import sys
from collections import Counter, OrderedDict, UserDict, defaultdict
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import msgpack
import numpy as np
import torch
from torch import Tensor

from spanwise.findings import refusal
from spanwise.hardware.roofline import Peaks
from spanwise.worker.backends.ragged import RaggedView
from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.cache.views import DynamicCacheView
from spanwise.worker.rank_group import RPCS

_SCALARS = (type(None), bool, int, float, str, bytes)
_SEQUENCES = {kind.__name__: kind for kind in (tuple, list, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict, UserDict)}
_VIEWS = {kind.__name__: kind for kind in (CacheAccess, DynamicCacheView, RaggedView)}  # each rank builds its own
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_RECORD_PACKAGES = ("spanwise", "transformers", "transformers_modules")  # the last has models' own code

Placeholder = tuple[int, bytes]


def pack(value: Any, placeholder_for: Callable[[Any], Placeholder | None] = lambda _: None) -> bytes:
    """Serialize a value. An object that has a placeholder is sent as that."""
    seen: dict[int, tuple[int, Any]] = {}  # the object is kept, so that no other gets its id

    def encode(item: Any) -> Any:
        if type(item) in _SCALARS:
            return item
        if id(item) in seen:
            return "same", seen[id(item)][0]
        kind, *parts = ("remote", *remote) if (remote := placeholder_for(item)) else _taken_apart(item)
        node = kind, *map(encode, parts)
        seen[id(item)] = len(seen), item
        return node

    return msgpack.packb(encode(value))


def unpack(data: bytes, find_remote: Callable[[int, bytes], Any] | None = None) -> Any:
    """The value that was packed, with its tensors on the CPU. `find_remote` turns each placeholder into an object."""
    seen: list[Any] = []

    def decode(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = map(decode, node)
        if kind == "same":
            return seen[parts[0]]
        seen.append(find_remote(*parts) if kind == "remote" and find_remote else _put_together(kind, parts))
        return seen[-1]

    return decode(msgpack.unpackb(data))


def _taken_apart(item: Any) -> tuple[Any, ...]:
    kind = type(item)
    if isinstance(item, Tensor):
        raw = item.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return "tensor", raw, str(item.dtype), *item.shape
    if kind in _SEQUENCES.values():
        return kind.__name__, *item
    if kind in _MAPPINGS.values():
        return kind.__name__, *(part for pair in item.items() for part in pair)
    if kind is defaultdict and item.default_factory is list:  # in the cache of a sparse attention
        return "lists", dict(item)
    if kind in _VIEWS.values():
        return kind.__name__, *item.__reduce__()[1]
    if kind in (torch.dtype, torch.device):
        return kind.__name__, str(item)
    if kind is Peaks:
        return "peaks", *item
    if kind is slice:
        return "slice", item.start, item.stop, item.step
    if isinstance(item, np.generic):
        return "number", item.item()
    if _is_record(kind):
        return "record", kind, dict(vars(item))
    if isinstance(item, type) and _is_record(item):
        return "class", item.__module__, item.__name__
    if name := next((name for name, function in RPCS.items() if function is item), None):
        return "rpc", name
    raise refusal("split-block", f"its blocks are given a {kind.__name__}, which is neither a tensor nor plain data")


def _put_together(kind: str, parts: list[Any]) -> Any:
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](parts)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(zip(parts[::2], parts[1::2], strict=True)))
    if kind in _VIEWS:
        return _VIEWS[kind](*parts)
    match kind, *parts:
        case "tensor", bytes(raw), dtype, *shape:
            tensor = torch.empty([*map(int, shape)], dtype=_DTYPES[dtype])
            tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(raw, np.uint8)
            return tensor
        case "lists", dict(entries):
            return defaultdict(list, entries)
        case "dtype", name:
            return _DTYPES[name]
        case "device", name:
            return torch.device(name)
        case "peaks", *rates:
            return Peaks(*map(float, rates))
        case "slice", *bounds:
            return slice(*bounds)
        case "number", number:
            return number
        case "record", type() as record_class, dict(fields):
            record: Any = object.__new__(record_class)
            vars(record).update(fields)
            return record
        case "class", module, name if module in sys.modules and _is_record(
            found := vars(sys.modules[module]).get(name)
        ):
            return found
        case "rpc", name if name in RPCS:
            return RPCS[name]
    raise ValueError(f"a rank sent a {kind} that isn't allowed")


def _is_record(kind: Any) -> bool:
    """Whether a class only holds data: a dataclass, or one of transformers' caches or their layers."""
    if not isinstance(kind, type) or kind.__module__.partition(".")[0] not in _RECORD_PACKAGES:
        return False
    is_cache = any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)
    return is_cache or (is_dataclass(kind) and not issubclass(kind, dict))
