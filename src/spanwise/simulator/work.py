"""What an op costs a real GPU: the bytes that it reads and writes, and the FLOPs of its matrix products."""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels.ops import OPS
from spanwise.kernels.paged.op import causal_pairs
from spanwise.simulator import memory
from spanwise.simulator.costs import NO_KERNEL
from spanwise.simulator.rig import Rig
from spanwise.utils.nested import map_leaves

Operands = dict[str, Any]  # by their names in the op's schema

# Of their first operand, these touch only as much as they return, only as much as they are given, or nothing.
_GATHERING = {"embedding", "index", "_unsafe_index", "index_select", "gather", "take"}
_SCATTERING = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_OVERWRITING = {"fill_", "zero_", "normal_", "uniform_", "exponential_", "new_zeros", "new_ones", "new_full"}
_OVERWRITING |= {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_WITH_TORCHS_FORMULA = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


def count(rig: Rig, name: str, op: Any, args: tuple[Any, ...], kwargs: Operands, result: Any) -> None:
    """The count takes its turn after the op. So a graph repeats it, with the values of each replay."""
    if name in NO_KERNEL or not (rig.counts_work or rig.thread.capture):
        return
    if name in OPS:
        count_own(rig, name, args, result)
        return

    def submit(on: Tensor, moved: int, flops: int = 0, operands: Operands | None = None) -> None:
        index = on.get_device()
        rig.submit(index, partial(_record, rig, index, name, on.dtype, moved, flops, operands))

    inputs, outputs = _on_gpus((*args, *kwargs.values())), _on_gpus((result,))
    if name in ("copy_", "_to_copy"):  # its two ends may be on different devices
        ends = _on_gpus((args[name == "copy_"], result))
        for device in {end.device for end in ends}:
            own = [end for end in ends if end.device == device]
            submit(own[0], _size(own))
    elif name in _BY_VALUES:
        submit(inputs[0], _size(outputs), operands=_on_host(op, args, kwargs))
    elif tensors := inputs or outputs:
        submit(tensors[0], _bytes_moved(name, inputs, outputs), _flops(name, args, kwargs, result))


def count_own(rig: Rig, name: str, args: tuple[Any, ...], result: Any, traffic: list[int] | None = None) -> None:
    """For one of Spanwise's ops. By its turn, `traffic` has the bytes that each of its kernels in CUDA C has moved."""
    if not (rig.counts_work or rig.thread.capture):
        return
    op, inputs, written = OPS[name], _on_gpus(args), _size(_on_gpus((result,)))
    index, read = inputs[0].get_device(), _size(inputs)
    dtype = str(inputs[0].dtype).removeprefix("torch.") if op.on_tensor_cores else "float32"
    operands = map_leaves(args, memory.on_host) if op.flops or op.bytes_moved else ()

    def record() -> None:
        if rig.counts_work:
            moved = [written + (op.bytes_moved(*operands) if op.bytes_moved else read)] if traffic is None else traffic
            rig.count_work(index, name, dtype, sum(moved), op.flops(*operands) if op.flops else 0, len(moved))
        if traffic:
            traffic.clear()

    rig.submit(index, record)


def _record(
    rig: Rig, index: int, name: str, dtype: torch.dtype, moved: int, flops: int, operands: Operands | None
) -> None:
    if rig.counts_work:
        read, more = _BY_VALUES[name](operands) if operands else (0, 0)
        rig.count_work(index, name, str(dtype).removeprefix("torch."), moved + read, flops + more)


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _GATHERING:
        return _size(inputs[1:]) + 2 * _size(outputs)
    if name in _SCATTERING:
        return _size(inputs[1:]) + _size(inputs[-1:])
    return _size(outputs) + (0 if name in _OVERWRITING else _size(inputs))


def _flops(name: str, args: tuple[Any, ...], kwargs: Operands, result: Any) -> int:
    if name in _WITH_TORCHS_FORMULA:
        shapes = (each.shape if isinstance(each, Tensor) else each for each in args if type(each) is not torch.dtype)
        return _torchs_formula(name)(*shapes, out_shape=result.shape)
    if name == "scaled_dot_product_attention":  # torch's formula takes only four dimensions, and ignores `is_causal`
        query, key, value = args[:3]
        is_causal = args[5] if len(args) > 5 else kwargs.get("is_causal")
        pairs = causal_pairs(0, query.shape[-2], key.shape[-2]) if is_causal else query.shape[-2] * key.shape[-2]
        return 2 * math.prod(query.shape[:-2]) * pairs * (key.shape[-1] + value.shape[-1])
    if name in ("gemv_4bit", "gemm_4bit", "int8_linear_matmul", "int8_scaled_mm"):  # bitsandbytes'
        return 2 * args[0].shape[-1] * result.numel()
    return 0


@cache
def _torchs_formula(name: str) -> Callable[..., int]:
    """Without its wrapper, which takes longer to find the shapes than a small op takes to run."""
    from torch.utils.flop_counter import flop_registry  # which imports Triton

    return flop_registry[getattr(torch.ops.aten, name)].__wrapped__


def _grouped_product(given: Operands) -> tuple[int, int]:
    """A group with no rows doesn't read its matrix."""
    rows, stack, ends = given["self"], given["mat2"], given.get("offs")
    used = 1.0
    if ends is not None and stack.dim() == 3:
        used = int(ends.diff(prepend=ends.new_zeros(1)).count_nonzero()) / len(stack)
    return rows.nbytes + int(used * stack.nbytes), 2 * rows.numel() * stack.shape[-1]


# The bytes read and the FLOPs, for ops whose cost may depend on their operands' values.
_BY_VALUES = {"_grouped_mm": _grouped_product}


def _on_host(op: Any, args: tuple[Any, ...], kwargs: Operands) -> Operands:
    """Aliases on the host, unlike the tensors themselves, keep none of the GPU's memory in use."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return {name: memory.on_host(each) if isinstance(each, Tensor) else each for name, each in given.items()}


def _on_gpus(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.is_cuda:
                found.append(value)
        elif isinstance(value, list | tuple):
            found += _on_gpus(value)
    return found


def _size(tensors: Iterable[Tensor]) -> int:
    """A dimension that is broadcast is read once."""
    total = 0
    for tensor in tensors:
        if tensor.is_contiguous():
            total += tensor.nbytes
        else:
            sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            total += math.prod(sizes) * tensor.element_size()
    return total
