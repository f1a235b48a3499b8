"""Products on the CPU by the kernels of cpu_product.c, which read weights as they are stored, packed or full-size.

Sums are in float32. For packed weights, 16-bit inputs are rounded to bytes where the processor multiplies those faster,
with a scale for each 32 columns of each token. Inputs in float32 are never rounded.
"""

import platform
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise.kernels import cc
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.fast import FastKernel, Linear, Stack, linear
from spanwise.kernels.packed.layout import IQ4_VALUES, Packed
from spanwise.kernels.packed.routing import Routing
from spanwise.utils.torch_internals import has_amx, is_transformed, onednn_has_bfloat16

NAME = "the CPU's product in C"
SMALL = 2**16  # weights. Up to this many, the plain path costs little
PROOF_ROWS = (1, 3, 7, 41)  # take dot products for 1, 2 and 4 tokens, and two tiles and one, on every processor
_SOURCE = Path(__file__).with_suffix(".c")
_STORED = {dtype: str(number) for dtype, number in cc.DTYPES.items()}
_STORED |= {torch.uint8: "EXPONENT", torch.int8: "INTEGER", torch.float8_e4m3fn: "E4M3"}
_WIDEST_CHUNK = 128  # columns
_FEW_ROWS = 16


class _Weights(NamedTuple):
    """The kernels' last arguments. The tensors are contiguous."""

    rows: int
    columns: int
    block_rows: int
    codes: Any
    scales: Tensor | None = None
    zeros: Tensor | None = None
    high: Tensor | None = None
    super_scales: Tensor | None = None


class _Storage(NamedTuple):
    """How weights are stored, for the macros of cpu_arithmetic.h."""

    code: str
    stored: torch.dtype
    group: int = 0
    zeros: bool = False
    mins: bool = False
    super: torch.dtype | None = None
    super_group: int = 0
    transposed: bool = False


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
            and matrix.packing.code != "blocks"
            and not matrix.packing.super_group % _WIDEST_CHUNK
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
            kernels = _compiled(inputs.dtype, _Storage("full_size", stack.dtype, transposed=is_transposed))
            weights = _Weights(stack.shape[1], stack.shape[2], 1, stack.mT.contiguous() if is_transposed else stack)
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
    kernels = _compiled(inputs.dtype, _Storage("full_size", weight.dtype))
    return _launch(kernels, inputs, bias, _Weights(weight.shape[0], weight.shape[1], 1, weight.contiguous()))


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
    """Floats have their tensors' dtypes, since a cast of the model changes those."""
    packing, scales, supers, shape = matrix.packing, matrix.scales, matrix.super_scales, matrix.codes.shape
    columns = shape[-1] * 8 // packing.bits
    groups = scales.dtype if scales.is_floating_point() else packing.scale_dtype, _group(matrix, columns)
    super_groups = None if supers is None else supers.dtype, packing.super_group
    storage = _Storage(packing.code, *groups, matrix.zeros is not None, packing.mins, *super_groups)
    planes = (None if plane is None else plane.contiguous() for plane in matrix.planes)
    return _compiled(dtype, storage), _Weights(shape[-2], columns, packing.block_rows, *planes)


def _group(matrix: Packed, columns: int) -> int:
    return matrix.packing.group if matrix.packing.group < columns else 0


def _is_readable(matrix: Packed) -> bool:
    codes, scales, supers = matrix.codes, matrix.scales, matrix.super_scales
    has_dtypes = scales.dtype in _STORED and (supers is None or supers.dtype in cc.DTYPES)
    return codes.is_cpu and scales.is_cpu and has_dtypes and not matrix.tile_rows


@cache
def _compiled(dtype: torch.dtype, storage: _Storage) -> SimpleNamespace:
    return cc.load(
        _SOURCE,
        DTYPE=cc.DTYPES[dtype],
        CODE=storage.code.upper(),
        STORED=_STORED[storage.stored],
        GROUP=storage.group,
        ZEROS=int(storage.zeros),
        MINS=int(storage.mins),
        SUPER=_STORED[storage.super] if storage.super else "NONE",
        SUPER_GROUP=storage.super_group,
        IQ4_VALUES=",".join(map(str, IQ4_VALUES)),
        TRANSPOSED=int(storage.transposed),
    )


@cache
def _dtypes_of_matrix_units() -> tuple[torch.dtype, ...]:
    has_bfloat16 = onednn_has_bfloat16()
    if platform.machine() == "x86_64":
        return (torch.bfloat16,) * (has_bfloat16 and has_amx())
    return (torch.float32, *(torch.bfloat16,) * has_bfloat16)
