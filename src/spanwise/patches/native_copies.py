"""Sends the copies of `torch.cuda.comm`, on which `nn.DataParallel` is built, through host memory.

PyTorch makes them in C++, where `tensor_copies` doesn't reach. Each function here replaces the one of its name in
`torch._C`, so it also serves code that imported `torch.cuda.comm` earlier.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.cuda.nccl
from torch import Tensor

from spanwise.hardware.transfers import move
from spanwise.utils.scoped import patched


@contextmanager
def comm_through_host() -> Iterator[None]:
    functions = _broadcast, _broadcast_out, _broadcast_coalesced, _scatter, _scatter_out, _gather, _gather_out
    with (
        patched(torch._C, **{function.__name__: function for function in functions}),
        patched(torch.cuda.nccl, is_available=lambda tensors: False),  # `reduce_add` then sums with `Tensor.to`
    ):
        yield


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    own = tensor.get_device()
    on_host = tensor.cpu() if set(devices) - {own} else tensor
    return [tensor if index == own else on_host.to(_device(index)) for index in devices]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    return _fill(out, [tensor.cpu()] * len(out))


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    copies = [_broadcast(tensor.detach(), devices[1:]) for tensor in tensors]
    originals = [move(tensor, _device(devices[0])) for tensor in tensors]
    return [originals, *([each[place] for each in copies] for place in range(len(devices) - 1))]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    """The copies are blocking, so they have arrived for whichever stream reads them."""
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    # A short tensor has fewer chunks than there are devices.
    return [move(chunk, _device(index)) for chunk, index in zip(chunks, devices, strict=bool(sizes))]


def _scatter_out(tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Any) -> list[Tensor]:
    return _fill(out, tensor.split([each.shape[dim] for each in out], dim))


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    return torch.cat([move(tensor, _device(destination)) for tensor in tensors], dim)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    return _fill([out], [_gather(tensors, dim, out.get_device())])[0]


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    for target, source in zip(targets, sources, strict=True):
        if target.shape != source.shape:  # `copy_` would broadcast
            raise RuntimeError(f"expected an output of shape {list(source.shape)}, but got {list(target.shape)}")
        target.copy_(move(source, target.device))
    return list(targets)


def _device(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)
