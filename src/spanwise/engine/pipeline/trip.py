"""What goes round the ring of ranks, from home and back to it, and how its tensors are packed."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.engine.batching.attention import Step
from spanwise.findings import Finding
from spanwise.runtime.ferry import rebuilt


@dataclass(frozen=True)
class Ref:
    """A tensor that a block returns, which needn't have been computed yet."""

    number: int


@dataclass(frozen=True)
class Form:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype)


@dataclass
class Call:
    block: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    step: Step | None
    form: Any  # of the result that home has been promised: a `Form` for each tensor
    results: list[int]  # those tensors' numbers
    needed_later: frozenset[int] = frozenset()  # by a later call of the trip, or at home


@dataclass
class Orders:
    calls: list[Call]
    kept: set[int]  # results that home may yet ask for. They stay with the rank that made them
    wanted: set[int]  # those that go home
    question: tuple[Any, ...] = ()  # a function and its arguments, for each rank to answer


@dataclass
class Trip:
    orders: bytes  # each rank unpacks its own copy
    released: list[int]  # results and twins that home has dropped
    values: bytes = pickle.dumps({})  # by number, the results that are on their way
    answers: list[Any] = field(default_factory=list)
    failure: tuple[Finding, ...] = ()


def swap(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Changes each `kind` in tuples, lists and dicts. One that has none stays the same object: blocks may share it."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple) or type(value) is list:
        return rebuilt(value, [swap(item, kind, change) for item in value])
    if type(value) is dict:
        swapped = {name: swap(item, kind, change) for name, item in value.items()}
        return value if all(swapped[name] is item for name, item in value.items()) else swapped
    return value


def pack(value: Any, twin_of: Callable[[Any], Any] = lambda _: None) -> bytes:
    """Tensors arrive bit for bit, in host memory. Where `twin_of` gives something, that goes in an object's place."""
    packer = _Packer(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    packer.twin_of = twin_of
    packer.dump(value)
    return file.getvalue()


def unpack(data: bytes, find_twin: Callable[..., Any] | None = None) -> Any:
    unpacker = _Unpacker(io.BytesIO(data))
    unpacker.find_twin = find_twin
    return unpacker.load()


class _Packer(pickle.Pickler):
    twin_of: Callable[[Any], Any]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            raw = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return _tensor, (raw, tuple(value.shape), value.dtype)
        twin = self.twin_of(value)
        return NotImplemented if twin is None else (_twin, twin)


class _Unpacker(pickle.Unpickler):
    find_twin: Callable[..., Any] | None

    def find_class(self, module: str, name: str) -> Any:
        return self.find_twin if (module, name) == (__name__, _twin.__name__) else super().find_class(module, name)


def _tensor(raw: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = raw
    return tensor


def _twin() -> None:
    """A name in a pickle, where the unpacker puts its own function."""
