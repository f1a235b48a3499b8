"""Ranks that are threads of this process, for proofs. If one fails or leaves out a collective, all end."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier, BrokenBarrierError
from typing import Any, TypeVar

import torch
from torch import Tensor

from spanwise.sharding.rule import Ranks

Result = TypeVar("Result")


def in_lockstep(size: int, work: Callable[[Ranks], Result]) -> list[Result]:
    """Each rank's result. Raises the error that began a failure."""
    barrier, posted = Barrier(size), [None] * size

    def run(rank: int) -> Result:
        thread = _Thread(rank, size, barrier, posted)
        try:
            with torch.no_grad():
                result = work(thread)
            thread.exchange("the end", torch.empty(0))
        except BaseException:
            barrier.abort()
            raise
        return result

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(run, rank) for rank in range(size)]
    for future in futures:
        if (error := future.exception()) and not isinstance(error, BrokenBarrierError):
            raise error
    return [future.result() for future in futures]


@dataclass(frozen=True)
class _Thread:
    rank: int
    size: int
    barrier: Barrier
    posted: list[Any]

    def exchange(self, purpose: str, tensor: Tensor) -> list[Tensor]:
        self.posted[self.rank] = purpose, tensor.clone()
        self.barrier.wait()
        purposes, tensors = zip(*self.posted, strict=True)
        self.barrier.wait()
        if len(set(purposes)) > 1:
            raise RuntimeError(f"the ranks are out of step, at {' and '.join(sorted(set(purposes)))}")
        return list(tensors)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(torch.stack(self.exchange("an all-reduce", tensor)).sum(0))

    def broadcast(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(self.exchange("a broadcast", tensor)[0])

    def gather(self, tensor: Tensor, widths: Sequence[int]) -> Tensor | None:
        parts = self.exchange("a gather", tensor)
        return None if self.rank else torch.cat(parts, -1)
