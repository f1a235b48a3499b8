"""Products with the GGUF types that stay in their blocks, in CUDA C and on the CPU.

With few inputs, and for experts, weights are decoded as they are multiplied. With many, one pass expands a piece at a
time for PyTorch's own product.
"""

import math
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels import cc, nvrtc
from spanwise.kernels.alignment import aligned
from spanwise.kernels.ops import define_cuda_op
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.blocks_decoders import BLOCK_TYPES
from spanwise.kernels.packed.blocks_source import decoder_source
from spanwise.kernels.packed.cpu_product import SMALL, is_in_memory
from spanwise.kernels.packed.fast import FastKernel, Product, Stack
from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.routing import DECODED_TOKENS, Routing

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_THREADS, _ROWS_OF_BLOCK, _TILE = 128, 16, 8  # four warps of four rows, and the inputs that they take at once


class _BlockProduct(FastKernel):
    routes = True
    proof_rows: tuple[int, ...] = (1, 11)
    proof_tokens: tuple[int, ...] = (1, 11)
    most_fused: int  # inputs

    def expand(self, matrix: Packed, dtype: torch.dtype) -> Tensor:
        """What `matrix.expand` gives, in one pass."""
        raise NotImplementedError

    def _fused(self, inputs: Tensor, matrix: Packed, routing: Routing | None) -> Tensor:
        raise NotImplementedError

    def product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        if len(inputs) > self.most_fused:
            return self.for_many_rows(matrix)(inputs, matrix)
        return self._fused(_checked(matrix.in_column_order(inputs), matrix), matrix, None)

    def for_many_rows(self, matrix: Packed) -> Product:
        return partial(plain.product, expand=self.expand)

    def experts_product(self, inputs: Tensor, stack: Stack, routing: Routing) -> Tensor:
        assert isinstance(stack, Packed)
        assert len(inputs) in (routing.tokens, len(routing.ids))
        return self._fused(_checked(routing.in_column_order(inputs, stack.order), stack), stack, routing)


class CudaBlocks(_BlockProduct):
    name = "the CUDA kernel for GGUF blocks"
    most_fused = 4 * _TILE

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        return bool(matrix.packing.block_type and matrix.codes.is_cuda and torch.version.cuda) and dtype in _DTYPES

    def expand(self, matrix: Packed, dtype: torch.dtype) -> Tensor:
        return _expand_op(matrix.codes, matrix.packing.block_type, dtype)

    def _fused(self, inputs: Tensor, matrix: Packed, routing: Routing | None) -> Tensor:
        choices: tuple[Tensor | None, ...] = None, None, None
        if routing:  # one token's experts differ, so there is nothing to sort
            choices = (routing.ids, None, None) if routing.tokens == 1 else (None, *routing.by_expert)
        return _product_op(inputs, matrix.codes, matrix.packing.block_type, *choices)


class CpuBlocks(_BlockProduct):
    """It computes in float32, whatever the inputs' dtype."""

    name = "the CPU's kernel for GGUF blocks"
    most_fused = 16
    proof_tokens = (1, 11, DECODED_TOKENS + 1)

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        return bool(matrix.packing.block_type) and matrix.codes.is_cpu and matrix.rows * matrix.columns > SMALL

    def expand(self, matrix: Packed, dtype: torch.dtype) -> Tensor:
        blocks, kind = matrix.codes.contiguous(), matrix.packing.block_type
        weights = blocks.new_empty(*blocks.shape[:-1], matrix.columns, dtype=torch.float32)
        _on_cpu(kind).expand(weights, blocks, blocks.numel() // BLOCK_TYPES[kind].size)
        return weights.to(dtype)

    def product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        if not (is_in_memory(inputs) and matrix.codes.is_cpu):
            return plain.product(inputs, matrix)
        return super().product(inputs.float(), matrix).to(inputs.dtype)

    def experts_product(self, inputs: Tensor, stack: Stack, routing: Routing) -> Tensor:
        assert isinstance(stack, Packed)
        if not (is_in_memory(inputs) and routing.ids.is_cpu and stack.codes.is_cpu):
            return plain.experts_product(inputs, stack, routing)
        if routing.tokens > DECODED_TOKENS:
            return plain.sorted_product(inputs, stack, routing.by_expert, self.product)
        return super().experts_product(inputs.float(), stack, routing).to(inputs.dtype)

    def _fused(self, inputs: Tensor, matrix: Packed, routing: Routing | None) -> Tensor:
        count, kernels = len(routing.ids if routing else inputs), _on_cpu(matrix.packing.block_type)
        choices = (*routing.by_expert, min(routing.experts, len(matrix.codes))) if routing else (None, None, 1)
        output, sizes = inputs.new_empty(count, matrix.rows), (count // len(inputs), matrix.rows, matrix.columns)
        kernels.product(output, inputs.contiguous(), matrix.codes.contiguous(), *choices, count, *sizes)
        return output


def _checked(inputs: Tensor, matrix: Packed) -> Tensor:
    if inputs.shape[1] != matrix.columns:
        raise RuntimeError(f"inputs of {inputs.shape[1]} columns can't be multiplied by a matrix of {matrix.columns}")
    return inputs


@cache
def _source(block_type: str, suffix: str) -> str:
    path = Path(__file__).with_suffix(suffix)
    return f'{decoder_source(block_type)}#line 1 "{path.name}"\n{path.read_text()}'


@cache
def _on_cpu(block_type: str) -> SimpleNamespace:
    return cc.load(_source(block_type, ".c"))


def cuda_kernel(name: str, block_type: str, dtype: torch.dtype, tokens: int = 1) -> nvrtc.Kernel:
    return nvrtc.kernel(_source(block_type, ".cu"), name, T=dtype, TOKENS=tokens)


def _launch_expand(blocks: Tensor, block_type: str, dtype: torch.dtype) -> Tensor:
    output = _empty_weights(blocks, block_type, dtype)
    octets, kernel = output.numel() // 8, cuda_kernel("expand", block_type, dtype)
    kernel.launch(math.ceil(octets / _THREADS), _THREADS, blocks.contiguous(), output, octets)
    return output


def _empty_weights(blocks: Tensor, block_type: str, dtype: torch.dtype) -> Tensor:
    kind = BLOCK_TYPES[block_type]
    return blocks.new_empty(*blocks.shape[:-1], blocks.shape[-1] // kind.size * kind.columns, dtype=dtype)


def _launch_product(inputs: Tensor, blocks: Tensor, block_type: str, ids: Any, pairs: Any, starts: Any) -> Tensor:
    output = _empty_product(inputs, blocks, block_type, ids, pairs, starts)
    count, rows = output.shape
    tokens = 1 if count == 1 or ids is not None else _TILE
    grid = math.ceil(rows / _ROWS_OF_BLOCK), math.ceil(count / tokens) if starts is None else len(blocks)
    given = aligned(inputs.contiguous()), blocks.contiguous(), ids, pairs, starts, output
    kernel = cuda_kernel("product", block_type, inputs.dtype, tokens)
    kernel.launch(grid, _THREADS, *given, len(blocks), count, count // len(inputs), rows, inputs.shape[1])
    return output


def _empty_product(inputs: Tensor, blocks: Tensor, block_type: str, ids: Any, pairs: Any, starts: Any) -> Tensor:
    return inputs.new_empty(len(next(each for each in (ids, pairs, inputs) if each is not None)), blocks.shape[-2])


_expand_op = define_cuda_op(
    "expand_blocks(Tensor blocks, str block_type, ScalarType dtype) -> Tensor", _launch_expand, _empty_weights
)
_product_op = define_cuda_op(
    "blocks_product(Tensor inputs, Tensor blocks, str block_type, Tensor? ids, Tensor? pairs, Tensor? starts) "
    "-> Tensor",
    _launch_product,
    _empty_product,
    flops=lambda inputs, *rest: 2 * inputs.shape[1] * _empty_product(inputs.to("meta"), *rest).numel(),
)
