"""Launches a row-wise kernel for tensors of given layouts, on the CPU or on a GPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise.kernels import cc, nvrtc
from spanwise.kernels.ops import define_cuda_op
from spanwise.kernels.rowwise.source import Kernel, Output
from spanwise.kernels.rowwise.symbolic import SUM, require

_WARP, _THREADS, _MOST_THREADS = 32, 128, 1024
_AT_ONCE = 4  # columns for each thread

Order = Sequence[int]  # a tensor's leading axes, from the largest stride to the smallest


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def dense(cls, shape: Sequence[int], order: Order, dtype: torch.dtype, device: torch.device) -> "Layout":
        inner = {axis: math.prod(shape[each] for each in order[place + 1 :]) for place, axis in enumerate(order)}
        return cls(tuple(shape), (*(inner[axis] * shape[-1] for axis in sorted(order)), 1), dtype, device)


def order_of(strides: Sequence[int]) -> Order:
    return tuple(sorted(range(len(strides) - 1), key=lambda axis: -strides[axis]))


def prepare(
    kernel: Kernel, layouts: Mapping[int, Layout], orders: Sequence[Order]
) -> tuple[Callable[..., list[Tensor]], list[Layout]]:
    """The function from the kernel's inputs to its outputs, and those outputs' layouts. Raises `Untraceable`."""
    inputs = [layouts[slot] for slot in kernel.inputs]
    device = inputs[0].device
    require(all(each.device == device and (each.strides[-1] == 1 or each.shape[-1] == 1) for each in inputs))
    outputs = [
        Layout.dense(_shape_of(output, layouts), order, output.node.dtype, device)
        for output, order in zip(kernel.outputs, orders, strict=True)
    ]
    rows = sum(math.prod(each.shape[:-1]) for each in outputs)
    require(all(0 not in each.shape for each in outputs) and rows < 2**31 and device.type in ("cpu", "cuda"))
    axes = (axis for each in (*inputs, *outputs) for axis in zip(each.shape[:-1], each.strides, strict=False))
    strides = (stride * (size > 1) for size, stride in axes)  # an axis of one row is broadcast
    integers = [*strides, *(size for each in outputs for size in each.shape[:-1]), *kernel.integers]
    code, numbers, grid = kernel.code, kernel.numbers, _grid(kernel, rows)
    scalars, is_on_cpu = (*integers, *numbers), device.type == "cpu"

    def run(*tensors: Tensor) -> list[Tensor]:
        results = [tensors[0].new_empty_strided(shape, steps, dtype=dtype) for shape, steps, dtype, _ in outputs]
        if is_on_cpu:
            _for_cpu(code)(*tensors, *results, *scalars)
        else:
            _op(code, tensors, results, integers, numbers, grid)
        return results

    return run, outputs


def _shape_of(output: Output, layouts: Mapping[int, Layout]) -> list[int]:
    """By broadcasting."""
    sizes = [1] * output.node.rank
    for slot, axes in output.reads:
        for axis, size in zip(axes, layouts[slot].shape, strict=False):
            if isinstance(axis, str):
                require(int(axis) < size)
            elif size != 1:
                require(sizes[axis] in (1, size))
                sizes[axis] = size
    return [*sizes, output.node.width]


def _grid(kernel: Kernel, rows: int) -> tuple[int, int, int]:
    """The rows, the blocks for each, and the threads of a block. One block takes a row that is summed, in passes."""
    has_sums = any(node.op == SUM for node in kernel.computed)
    parts = math.ceil(kernel.longest_loop / (_AT_ONCE * (_MOST_THREADS if has_sums else _THREADS)))
    threads = math.ceil(kernel.longest_loop / (_AT_ONCE * parts))
    if has_sums or threads > _WARP:
        threads = _WARP * math.ceil(threads / _WARP)
    return rows, 1 if has_sums else parts, threads


@cache
def _for_cpu(code: str) -> Callable[..., None]:
    return cc.load(f"{Path(__file__).with_name('rows.h').read_text()}\nKERNEL void rowwise{code}\n").rowwise


@cache
def for_gpu(code: str) -> nvrtc.Kernel:
    head = f'extern "C" __global__ void __launch_bounds__({_MOST_THREADS}) rowwise'
    return nvrtc.kernel(
        f"{Path(__file__).with_name('rows.cuh').read_text()}\n{head}{code}\n", "rowwise", AT_ONCE=_AT_ONCE
    )


def _launch(
    code: str, inputs: list[Tensor], outputs: list[Tensor], integers: list[int], numbers: list[float], grid: list[int]
) -> None:
    for_gpu(code).launch((grid[0], grid[1]), grid[2], *inputs, *outputs, *integers, *numbers)


_op = define_cuda_op(
    "rowwise(str code, Tensor[] inputs, Tensor(a!)[] outputs, int[] integers, float[] numbers, int[] grid) -> ()",
    _launch,
    lambda *_: None,
)
