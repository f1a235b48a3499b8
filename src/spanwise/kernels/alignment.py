"""Triton compiles a kernel again for a pointer that isn't a multiple of 16, and no proof would have seen that one."""

from torch import Tensor

_ALIGNMENT = 16  # bytes


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is a view that starts at an odd place."""
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
