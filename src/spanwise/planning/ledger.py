"""A record of when each allocation of a traced run was made and freed, and by which block."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from spanwise.torch_internals import allocation_size


@dataclass(eq=False)
class Entry:
    size: int
    block: int | None  # None for the glue
    made: int
    freed: float = math.inf


class Ledger:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.block: int | None = None
        self._clock = 0

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def record(self, tensor: torch.Tensor, made_from: Any = ()) -> None:
        """Note a tensor's storage if it is new. A view of `made_from[0]`, a weight perhaps, is not."""
        storage: Any = tensor.untyped_storage()
        base = made_from[0] if made_from else None
        if hasattr(storage, "entry") or (isinstance(base, torch.Tensor) and base.untyped_storage() is storage):
            return
        storage.entry = self._open(storage.nbytes())
        weakref.finalize(storage, self._close, storage.entry)

    def scratch(self, size: int) -> None:
        """Memory that a kernel uses and gives back."""
        self._close(self._open(size))

    @staticmethod
    def entry_of(tensor: torch.Tensor) -> Entry | None:
        return getattr(tensor.untyped_storage(), "entry", None)

    def _open(self, size: int) -> Entry:
        self.entries.append(Entry(allocation_size(size), self.block, self.tick()))
        return self.entries[-1]

    def _close(self, entry: Entry) -> None:
        entry.freed = self.tick()


def peak(entries: list[Entry], start: float = 0, stop: float = math.inf) -> int:
    """The most bytes that these entries hold at any moment between `start` and `stop`."""
    alive = [entry for entry in entries if entry.made <= stop and entry.freed >= start]
    changes = sorted([(entry.made, entry.size) for entry in alive] + [(entry.freed, -entry.size) for entry in alive])
    level = highest = 0
    for _, change in changes:
        level += change
        highest = max(highest, level)
    return highest
