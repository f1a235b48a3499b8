"""A record of when each allocation of a traced run was made and freed, and by which block."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from spanwise.utils.lazy_tensor import LazyTensor
from spanwise.utils.torch_internals import allocation_size


@dataclass(eq=False)
class Allocation:
    size: int
    block: int | None  # None for non-block code
    allocated: int
    freed: float = math.inf


class AllocationTrace:
    def __init__(self) -> None:
        self.allocations: list[Allocation] = []
        self.block: int | None = None
        self._clock = 0

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def record(self, tensor: torch.Tensor, made_from: Any = ()) -> None:
        """Record a tensor's storage if it is new. That of a view of `made_from[0]`, which may be a weight, is not."""
        storage: Any = tensor.untyped_storage()
        base = made_from[0] if made_from else None
        if hasattr(storage, "allocation") or (isinstance(base, torch.Tensor) and base.untyped_storage() is storage):
            return
        storage.allocation = self._open(storage.nbytes())
        weakref.finalize(storage, self._close, storage.allocation)

    def scratch(self, size: int) -> None:
        """Record memory that a kernel allocates and frees within one call."""
        self._close(self._open(size))

    @staticmethod
    def allocation_of(tensor: torch.Tensor) -> Allocation | None:
        """None for keys that are still in their pages too: asking for their storage would gather them."""
        return None if isinstance(tensor, LazyTensor) else getattr(tensor.untyped_storage(), "allocation", None)

    def _open(self, size: int) -> Allocation:
        self.allocations.append(Allocation(allocation_size(size), self.block, self.tick()))
        return self.allocations[-1]

    def _close(self, allocation: Allocation) -> None:
        allocation.freed = self.tick()


def peak(allocations: list[Allocation], start: float = 0, stop: float = math.inf) -> int:
    """The most bytes that these allocations hold at any moment between `start` and `stop`."""
    alive = [allocation for allocation in allocations if allocation.allocated <= stop and allocation.freed >= start]
    changes = sorted(
        [(allocation.allocated, allocation.size) for allocation in alive]
        + [(allocation.freed, -allocation.size) for allocation in alive]
    )
    level = highest = 0
    for _, change in changes:
        level += change
        highest = max(highest, level)
    return highest
