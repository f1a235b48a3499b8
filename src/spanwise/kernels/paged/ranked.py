"""The kernels of paged attention, the best first, and what each can run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from spanwise.kernels.paged import cpu_kernel, cuda_kernel, op
from spanwise.kernels.paged.call import PagedCall

MOST_DECODED = 8  # tokens in a row of a decode step: one, and its drafts


@dataclass(frozen=True)
class PagedKernel:
    name: str
    runs_on: Callable[[torch.device], bool]
    run: Callable[[PagedCall], Tensor]
    takes: Callable[[PagedCall], bool]  # of the calls that `op.suits`
    tile_queries: Callable[[PagedCall], int]  # each number is compiled apart
    prefills: bool = False  # otherwise the model's own attention is faster for more than `MOST_DECODED` tokens
    longest_proof: int = 2**31  # keys. A longer row runs no other code


TRITON = PagedKernel(
    "paged attention", op.runs_on, lambda call: call.run(), op.takes, lambda call: call.tile_queries, prefills=True
)
CUDA_C = PagedKernel(
    "paged decode in CUDA C",
    lambda device: device.type == "cuda" and not torch.version.hip,
    cuda_kernel.launch,
    cuda_kernel.takes,
    cuda_kernel.tile_queries,
)
CPU = PagedKernel(
    "paged decode in C",
    lambda device: device.type == "cpu",
    cpu_kernel.launch,
    lambda call: True,
    lambda call: 1,
    longest_proof=250,
)


def kernels_for(device: torch.device) -> list[PagedKernel]:
    return [kernel for kernel in (TRITON, CUDA_C, CPU) if kernel.runs_on(device)]


def runs_on(device: torch.device) -> bool:
    return bool(kernels_for(device))
