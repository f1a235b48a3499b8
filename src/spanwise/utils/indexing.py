"""Takes some rows or columns of a tensor without touching the others, which may be mapped from a file."""

from collections.abc import Iterable

import torch
from torch import Tensor


def index_of(spans: Iterable[range]) -> Tensor:
    return torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in spans])


def take(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """As `index_select`, but a view if the indices are consecutive."""
    if len(index) and bool((index.diff() == 1).all()):
        return tensor.narrow(dim, int(index[0]), len(index))
    return tensor.index_select(dim, index)


def rescaled(index: Tensor, together: int, entries: int = 1) -> Tensor:
    """The same places in a tensor that has so many `entries` for every so many of these indices, such as the scales."""
    blocks = (index // together).unique_consecutive()
    return (blocks[:, None] * entries + torch.arange(entries, device="cpu")).flatten()


def places_in(index: Tensor, size: int) -> Tensor:
    """For each number below `size`, its place in `index`, or -1."""
    return torch.full((size,), -1, device="cpu").index_copy_(0, index, torch.arange(len(index), device="cpu"))
