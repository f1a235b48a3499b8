"""The message that goes from rank 0 through every other rank and back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from spanwise.distributed.serialization import pack
from spanwise.findings import Finding
from spanwise.utils.nested import map_leaves
from spanwise.worker.cache.views import StepView


@dataclass(frozen=True)
class ResultRef:
    """Refers to a tensor that a block will return, by its number."""

    number: int


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.dtype)


@dataclass
class BlockCall:
    block: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    view: StepView | None  # of the KV cache, in a batched step
    spec: Any  # the result that rank 0 expects, with a `TensorSpec` for each tensor
    results: list[int]  # those tensors' numbers
    needed_later: frozenset[int] = frozenset()  # results that a later call, or rank 0, will use

    def with_each(self, kind: type, change: Callable[[Any], Any]) -> "BlockCall":
        """A copy in which `change` has been applied to each argument of this kind."""
        args, kwargs = map_arguments((self.args, self.kwargs), kind, change)
        return replace(self, args=args, kwargs=kwargs)


@dataclass
class CallList:
    calls: list[BlockCall]
    kept: set[int]  # results that rank 0 may yet ask for. They stay with the rank that made them
    wanted: set[int]  # results that go back to rank 0
    rpc: tuple[Any, ...] = ()  # a function and its arguments, for each rank to answer


@dataclass
class Microbatch:
    call_list: bytes  # each rank unpacks its own copy
    released: list[int]  # results and KV caches that rank 0 has dropped
    values: bytes = pack({})  # by number, the results that are on their way
    rpc_results: list[Any] = field(default_factory=list)
    failure: tuple[Finding, ...] = ()


def map_arguments(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`map_leaves`, but not into a `UserDict`: blocks share keys and values through one, so it stays with its rank."""
    return map_leaves(value, change, kind, within=(tuple, list, dict))
