"""Products on the CPU by the kernels of cpu_product.c, which read weights as they are stored, packed or full-size.

Sums are in float32. For packed weights, 16-bit inputs are rounded to bytes where the processor multiplies those faster,
with a scale for each 32 columns of each token. Inputs in float32 are never rounded.
"""

import platform
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise.kernels import cc
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.fast import FastKernel, Linear, Stack, linear
from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.routing import Routing
from spanwise.utils.torch_internals import has_amx, is_transformed, onednn_has_bfloat16

NAME = "the CPU's product in C"
SMALL = 2**16  # weights. Up to this many, the plain path costs little
PROOF_ROWS = (1, 3, 7, 41)  # take dot products for 1, 2 and 4 tokens, and two tiles and one, on every processor
_SOURCE = Path(__file__).with_suffix(".c")
_STORED = cc.DTYPES | {torch.uint8: len(cc.DTYPES)}
_FEW_ROWS = 16


class _Weights(NamedTuple):
    """The kernels' last arguments. The tensors are contiguous."""

    codes: Tensor
    rows: int
    columns: int
    scales: Tensor | None = None
    zeros: Tensor | None = None
    block_rows: int = 1


class CpuProduct(FastKernel):
    name = NAME
    proof_rows = proof_tokens = PROOF_ROWS
    routes = True

    def __init__(self, *dtypes: torch.dtype, rounds_to: torch.dtype | None = None) -> None:
        self._dtypes, self.rounds_to = dtypes, rounds_to

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        group = _group(matrix, matrix.columns)
        has_simple_groups = not group or (group >= 16 and group.bit_count() == 1)
        return (
            dtype in self._dtypes
            and _is_readable(matrix)
            and matrix.rows * matrix.columns > SMALL
            and has_simple_groups
            and not (matrix.packing.zeros and matrix.packing.code.startswith("fp"))
        )

    def runs_full_size(self, stack: Tensor) -> bool:
        return stack.dtype in self._dtypes and stack.is_cpu and stack.shape[1:].numel() > SMALL

    def product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        return _packed_linear(matrix, inputs, None)

    def bind(self, matrix: Packed) -> Linear:
        return partial(_packed_linear, matrix)

    def experts_product(self, inputs: Tensor, stack: Stack, routing: Routing) -> Tensor:
        if not (is_in_memory(inputs) and routing.ids.is_cpu and (isinstance(stack, Tensor) or _is_readable(stack))):
            return plain.experts_product(inputs, stack, routing)
        if isinstance(stack, Tensor):
            is_transposed = not stack.is_contiguous()
            kernels = _compiled(inputs.dtype, "full_size", stack.dtype, 0, False, is_transposed)
            weights = _Weights(stack.mT.contiguous() if is_transposed else stack, stack.shape[1], stack.shape[2])
        else:
            inputs = routing.in_column_order(inputs, stack.order)
            kernels, weights = _operands(stack, inputs.dtype)
        pairs, experts, rows, columns = len(routing.ids), len(weights.codes), weights.rows, weights.columns
        if inputs.shape[1:] != (columns,) or len(inputs) not in (routing.tokens, pairs):
            raise RuntimeError(f"inputs of {tuple(inputs.shape)} don't suit {pairs} experts with {columns} columns")
        outputs = inputs.new_empty(pairs, rows)
        kernels.routed(outputs, inputs.contiguous(), pairs, pairs // len(inputs), routing.ids, experts, *weights)
        return outputs


IN_16_BITS, IN_FLOAT32 = CpuProduct(torch.bfloat16, torch.float16, rounds_to=torch.bfloat16), CpuProduct(torch.float32)


def full_size_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for tensors in host memory. The weight may have 16 bits where the inputs have 32."""
    kernels = _compiled(inputs.dtype, "full_size", weight.dtype, 0, False, False)
    return _launch(kernels, inputs, bias, _Weights(weight.contiguous(), weight.shape[0], weight.shape[1]))


def pytorch_is_faster(inputs: Tensor) -> bool:
    """For many rows and full-size weights, oneDNN and the BLAS use matrix units that these kernels don't."""
    return inputs.dtype in _dtypes_of_matrix_units() and inputs.numel() > _FEW_ROWS * inputs.shape[-1]


def is_in_memory(tensor: Tensor) -> bool:
    """Whether C may read it. A tracer or a transform, such as `vmap`, would not see what C does."""
    return (
        not is_transformed() and type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not tensor.is_nested
    )


def _packed_linear(matrix: Packed, inputs: Tensor, bias: Tensor | None) -> Tensor:
    if not (is_in_memory(inputs) and _is_readable(matrix)):
        return linear(plain.product, matrix, inputs, bias)
    kernels, weights = _operands(matrix, inputs.dtype)
    return _launch(kernels, matrix.in_column_order(inputs), bias, weights)


def _launch(kernels: SimpleNamespace, inputs: Tensor, bias: Tensor | None, weights: _Weights) -> Tensor:
    shape, rows, columns = inputs.shape, weights.rows, weights.columns
    if shape[-1] != columns:
        raise RuntimeError(f"inputs of {tuple(shape)} can't be multiplied by a matrix of {rows} by {columns}")
    if bias is not None:
        bias = bias.to(inputs).expand(rows).contiguous()
    outputs = inputs.new_empty((*shape[:-1], rows))
    kernels.linear(outputs, inputs.contiguous(), inputs.numel() // columns, bias, *weights)
    return outputs


def _operands(matrix: Packed, dtype: torch.dtype) -> tuple[SimpleNamespace, _Weights]:
    packing, codes, scales, zeros = matrix[:4]
    shape = codes.shape
    columns = shape[-1] * 8 // packing.bits
    kernels = _compiled(dtype, packing.code, scales.dtype, _group(matrix, columns), zeros is not None, False)
    zeros = None if zeros is None else zeros.contiguous()
    return kernels, _Weights(codes.contiguous(), shape[-2], columns, scales.contiguous(), zeros, packing.block_rows)


def _group(matrix: Packed, columns: int) -> int:
    return matrix.packing.group if matrix.packing.group < columns else 0


def _is_readable(matrix: Packed) -> bool:
    codes, scales = matrix.codes, matrix.scales
    return codes.is_cpu and scales.is_cpu and scales.dtype in _STORED and not matrix.tile_rows


@cache
def _compiled(
    dtype: torch.dtype, code: str, stored: torch.dtype, group: int, zeros: bool, transposed: bool
) -> SimpleNamespace:
    """cpu_arithmetic.h says what each macro means."""
    numbers = {"DTYPE": cc.DTYPES[dtype], "STORED": _STORED[stored], "GROUP": group}
    return cc.load(_SOURCE, CODE=code.upper(), ZEROS=int(zeros), TRANSPOSED=int(transposed), **numbers)


@cache
def _dtypes_of_matrix_units() -> tuple[torch.dtype, ...]:
    has_bfloat16 = onednn_has_bfloat16()
    if platform.machine() == "x86_64":
        return (torch.bfloat16,) * (has_bfloat16 and has_amx())
    return (torch.float32, *(torch.bfloat16,) * has_bfloat16)
