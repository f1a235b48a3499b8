"""Gives packed matrices and experts a fast kernel, once that has matched the plain path on their device and shape."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise import verify
from spanwise.findings import Finding
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.blocks import CpuBlocks, CudaBlocks
from spanwise.kernels.packed.cpu import CpuFloat32, CpuInt4, CpuInt8
from spanwise.kernels.packed.cpu_product import IN_16_BITS, IN_FLOAT32
from spanwise.kernels.packed.cuda import ON_FLOAT32_CORES, ON_TENSOR_CORES
from spanwise.kernels.packed.fast import FastKernel, Stack
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.routing import Routing
from spanwise.quantization.layers.cpu_linear import cpu_linears_in_use, enable_cpu_linears
from spanwise.quantization.layers.experts import (
    FullSizeForward,
    full_size_stacks,
    is_experts,
    is_packed,
    is_shard,
    layout_of,
)
from spanwise.quantization.layers.matrix import FastPath, PackedMatrix

KERNELS = (
    CudaBlocks(),
    CpuBlocks(),
    TritonProduct(),
    ON_TENSOR_CORES,
    ON_FLOAT32_CORES,
    IN_16_BITS,
    IN_FLOAT32,
    CpuInt4(),
    CpuInt8(),
    CpuFloat32(),
)  # the best first
_SCRATCH = 456  # bytes for each row and column: a proof's inputs or results in float32, with room for a copy


@torch.no_grad()
def enable_fast_paths(model: nn.Module) -> list[Finding]:
    """Returns a note for each kernel that failed on a device. Raises if one has made a GPU unusable."""
    verifier = verify.Verifier()
    _enable_for_packed(model, verifier)
    _enable_for_full_size(model, verifier)
    enable_cpu_linears(model, verifier)
    return verifier.take_notes()


def _enable_for_packed(model: nn.Module, verifier: verify.Verifier) -> None:
    alike = defaultdict(list)
    for holder in model.modules():
        if isinstance(holder, PackedMatrix) and not isinstance(holder, nn.Embedding):
            codes, path = holder.packed.codes, holder.fast_path
            if path and (path.device, path.dtype) == (codes.device, holder.dtype):
                continue
            codes.data, holder.fast_path = holder.packed.in_rows().codes, None  # if it has been moved or cast
            alike[codes.device, holder.dtype, holder.packing, codes.shape].append(holder)
    for (device, dtype, *_), holders in alike.items():
        sample = holders[0].packed
        ranked = (kernel for kernel in KERNELS if kernel.runs(sample, dtype))
        if kernel := verifier.choose(ranked, device, partial(_check, sample, dtype)):
            for holder in holders:
                prepared = kernel.prepare(holder.packed)
                holder.packed.codes.data = prepared.codes
                holder.fast_path = FastPath(kernel, device, dtype, prepared.table, holder.writes_to_scales)


def _enable_for_full_size(model: nn.Module, verifier: verify.Verifier) -> None:
    alike = defaultdict(list)
    for experts in filter(_leaves_kernel_open, model.modules()):
        alike[layout_of(full_size_stacks(experts))].append(experts)
    for layout, layers in alike.items():
        stacks = full_size_stacks(layers[0])
        ranked = (kernel for kernel in KERNELS if all(map(kernel.runs_full_size, stacks)))
        if kernel := verifier.choose(ranked, stacks[0].device, partial(_check_full_size, stacks)):
            for experts in layers:
                forward = FullSizeForward.of(experts) or FullSizeForward(experts)
                forward.kernel, forward.layout = kernel, layout


def _leaves_kernel_open(module: Any) -> bool:
    """Whether these are full-size experts, for which the user hasn't chosen one of transformers' kernels."""
    is_foreign_shard = getattr(module, "_is_expert_parallel", False) and not is_shard(module)
    if not is_experts(module) or is_packed(module) or is_foreign_shard or not len(module.down_proj):
        return False
    return getattr(module.config, "_experts_implementation", None) == "auto" or bool(FullSizeForward.of(module))


def kernels_in_use(model: nn.Module) -> set[tuple[str, str]]:
    """Each fast kernel's name, with a device on which it has proved itself."""
    paths = (module.fast_path for module in model.modules() if isinstance(module, PackedMatrix))
    forwards = (FullSizeForward.of(module) for module in model.modules() if is_experts(module))
    full_size = {(each.kernel.name, str(each.layout[0][0])) for each in forwards if each and each.kernel}
    return {(path.kernel.name, str(path.device)) for path in paths if path} | full_size | cpu_linears_in_use(model)


def scratch_to_prove(shape: tuple[int, ...], itemsize: int) -> int:
    """The plain path's piece, and the inputs and results in all their copies."""
    return plain.piece_size(shape, itemsize) + sum(shape[-2:]) * _SCRATCH


def _check(matrix: Packed, dtype: torch.dtype, kernel: FastKernel) -> str | None:
    is_right = all(verify.matches(*pair, kernel.rounds_to or dtype) for pair in _results(kernel, matrix, dtype))
    return None if is_right else f"gave wrong numbers for a matrix of {matrix.rows} by {matrix.columns}"


def _check_full_size(stacks: list[Tensor], kernel: FastKernel) -> str | None:
    pairs = (pair for stack in stacks for pair in _routed_results(kernel, stack, stack.dtype))
    is_right = all(verify.matches(*pair, kernel.rounds_to or stacks[0].dtype) for pair in pairs)
    return None if is_right else "gave wrong numbers for full-size experts"


def _results(kernel: FastKernel, matrix: Packed, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of the kernel's result and the plain path's, on the CPU, for each way in which it will be called."""
    is_stack = matrix.scales.dim() == 3
    if is_stack and kernel.routes:
        yield from _routed_results(kernel, matrix, dtype)
        return
    single = matrix.select(-1) if is_stack else matrix
    inputs = _random_inputs(max(kernel.proof_rows), matrix.columns).to(matrix.codes.device, dtype)
    expected, linear = plain.product(inputs, single).cpu(), kernel.bind(_prepared(kernel, single))
    for rows in kernel.proof_rows:
        yield linear(inputs[:rows], None).cpu(), expected[:rows]
    bias = expected[-1]  # which a kernel may add by itself
    yield linear(inputs[:1], bias.to(inputs.device)).cpu(), expected[:1] + bias
    if product := kernel.for_many_rows(single):
        yield product(inputs, single).cpu(), expected


def _routed_results(kernel: FastKernel, stack: Stack, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """On the last two experts, few tokens take the variants that a long prompt would. Then the whole stack's turn."""
    last_two: Stack
    if isinstance(stack, Packed):
        weights, columns, last_two = stack.codes, stack.columns, stack.map(lambda tensor: tensor[-2:])
    else:
        weights, columns, last_two = stack, stack.shape[-1], stack[-2:]
    device, experts = weights.device, len(weights)
    inputs = _random_inputs(max(*kernel.proof_tokens, 6), columns).to(device, dtype)
    cases = [(last_two, min(experts, 2), [[1, 0]] * count, inputs[:count]) for count in kernel.proof_tokens]
    if device.type != "cpu" or type(kernel).prepare is FastKernel.prepare or isinstance(stack, Tensor):  # no copy
        cases.append((stack, experts, [[-1, 0], [experts // 2, -1], [0, -1]], inputs[:6]))  # a row for each pair
    for part, size, chosen, given in cases:
        routing = Routing((torch.tensor(chosen, device="cpu") % size).to(device), size)
        prepared = _prepared(kernel, part) if isinstance(part, Packed) else part
        yield kernel.experts_product(given, prepared, routing).cpu(), plain.experts_product(given, part, routing).cpu()


def _prepared(kernel: FastKernel, matrix: Packed) -> Packed:
    """A kernel for the CPU may rearrange the codes, so it gets a copy."""
    may_rearrange = matrix.codes.is_cpu and type(kernel).prepare is not FastKernel.prepare
    return kernel.prepare(matrix.map(torch.clone) if may_rearrange else matrix)


def _random_inputs(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0), device="cpu")
