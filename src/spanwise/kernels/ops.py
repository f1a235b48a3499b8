"""Makes each GPU kernel an op in `torch.ops.spanwise`, so that graphs, traces and profilers take it whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Op:
    """Each of these functions takes the op's arguments. Those that count work may read the tensors' values."""

    launch: Callable[..., Any]
    is_triton: bool  # or else CUDA C, whose loads and stores the simulator counts by itself
    flops: Callable[..., int] | None
    bytes_moved: Callable[..., int] | None  # by a Triton op, apart from writing its results. By default, its operands
    on_tensor_cores: bool = True


OPS: dict[str, Op] = {}
_library = torch.library.Library("spanwise", "FRAGMENT")


def define_cuda_op(
    schema: str,
    launch: Callable[..., Any],
    meta: Callable[..., Any],
    *,
    flops: Callable[..., int] | None = None,
    on_tensor_cores: bool = False,
) -> Any:
    """An op whose `launch` allocates its results and launches kernels of CUDA C. Returns the op."""
    return _define(schema, Op(launch, False, flops, None, on_tensor_cores), Meta=meta)


def define_triton_op(
    schema: str,
    launch: Callable[..., Any],
    meta: Callable[..., Any],
    *,
    plain: Callable[..., Any],
    flops: Callable[..., int] | None = None,
    bytes_moved: Callable[..., int] | None = None,
) -> Any:
    """An op whose `launch` runs a Triton kernel. `plain` computes the same on the CPU. Returns the op."""
    return _define(schema, Op(launch, True, flops, bytes_moved), Meta=meta, CPU=plain)


def _define(schema: str, op: Op, **others: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    OPS[name] = op
    for key, function in (others | {"CUDA": op.launch}).items():
        _library.impl(name, function, key)
    return getattr(torch.ops.spanwise, name).default
