"""Moves a tensor between devices. From one GPU to another it goes through host memory, unless that link was tested."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# The (source, target) GPUs whose link passed its test, for the model that this thread is running.
direct_links: ContextVar[frozenset[tuple[int, int]]] = ContextVar("proven_links", default=frozenset())


def move(tensor: Tensor, device: torch.device) -> Tensor:
    return staged_for(tensor, device).to(device)


def staged_for(value: Any, device: torch.device | None) -> Any:
    """`value`, copied to host memory if it is a tensor that is about to cross an untested link to `device`.

    The copy is blocking: with `non_blocking` it would return before the data is there.
    """
    if device is None or not isinstance(value, Tensor) or not value.is_cuda or device.type != "cuda":
        return value
    target = torch.cuda.current_device() if device.index is None else device.index
    source = value.get_device()
    return value if source == target or (source, target) in direct_links.get() else value.cpu()
