"""Products on a CPU whose machine has no C compiler, by PyTorch's kernels. Those for 4 and 8 bits round the inputs."""

import torch
from torch import Tensor

from spanwise.kernels import cc
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.cpu_product import SMALL
from spanwise.kernels.packed.fast import FastKernel
from spanwise.kernels.packed.layout import UINT4_ZERO, Packed, Packing, in_tiles
from spanwise.utils.torch_internals import onednn_has_bfloat16

_TILE_ROWS = {"AVX2": 32, "AVX512": 64}.get(torch.backends.cpu.get_cpu_capability())
_GROUPS = (32, 64, 128, 256)
_FEW_ROWS = 8
_PIECE = 2**21  # weights
_TILES_AT_ONCE = 4


class _CpuKernel(FastKernel):
    rounds_to = torch.bfloat16
    proof_rows = (1, 2, 15)
    _most_rows = 64  # of inputs. With more, expanding the weights is as fast

    def product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        return (self._product if len(inputs) <= self._most_rows else _in_float32)(inputs, matrix)

    def _product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        raise NotImplementedError

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        """A model that is stored finer than bfloat16, and computes in float32, keeps its precision."""
        coarse_enough = dtype != torch.float32 or matrix.scales.dtype == torch.bfloat16
        return bool(_TILE_ROWS) and matrix.codes.is_cpu and matrix.rows * matrix.columns > SMALL and coarse_enough


class CpuInt4(_CpuKernel):
    name = "PyTorch's 4-bit kernel"

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        return (
            super().runs(matrix, dtype)
            and hasattr(torch, "_weight_int4pack_mm_for_cpu")
            and _table_size(matrix) > 0
            and not matrix.columns % matrix.group
            and not matrix.rows % (_TILE_ROWS or 1)
        )

    def prepare(self, matrix: Packed) -> Packed:
        """The kernel's weight is `(code - 8) * scale + offset`, with a table of (groups, rows, 2)."""
        assert _TILE_ROWS
        codes = matrix.codes
        for tiles in codes.view(-1, _TILE_ROWS, codes.shape[-1]).split(_TILES_AT_ONCE):
            tiles.copy_(in_tiles(tiles, _TILE_ROWS).view_as(tiles))
        table = matrix.scales.new_zeros(*matrix.scales.mT.shape, 2, dtype=torch.bfloat16)
        table[..., 0] = matrix.scales.mT
        if matrix.zeros is not None:
            table[..., 1] = ((UINT4_ZERO - matrix.zeros) * matrix.scales.float()).mT
        return matrix._replace(codes=codes.view(*codes.shape[:-2], -1, matrix.columns, _TILE_ROWS // 2), table=table)

    def _product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        assert matrix.table is not None
        rounded = matrix.in_column_order(inputs).bfloat16().contiguous()
        codes = matrix.codes.view(-1, inputs.shape[1] // 2)
        return torch._weight_int4pack_mm_for_cpu(rounded, codes, matrix.packing.group, matrix.table).to(inputs.dtype)


class CpuInt8(_CpuKernel):
    name = "PyTorch's 8-bit kernel"
    _most_rows = 16

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        by_row = matrix.packing == Packing("int8", scale_dtype=matrix.packing.scale_dtype)
        return super().runs(matrix, dtype) and by_row and not matrix.columns % 32

    def _product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        aligned = inputs.to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True)  # as its loads must be
        scales = matrix.scales[:, 0].bfloat16()
        return torch._weight_int8pack_mm(aligned, matrix.codes.view(torch.int8), scales).to(inputs.dtype)


class CpuFloat32(FastKernel):
    """For every other packing: the plain path in float32, since a CPU converts to and from 16 bits slowly."""

    name = "expanding to float32"

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        return matrix.codes.is_cpu and matrix.rows * matrix.columns > SMALL and dtype != torch.float32

    def product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        return _in_float32(inputs, matrix)


def _in_float32(inputs: Tensor, matrix: Packed) -> Tensor:
    return plain.product(inputs.float(), matrix).to(inputs.dtype)


def linear_in_float32(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For 16-bit weights. With many rows, it pays to convert them a piece at a time, unless oneDNN has the dtype."""
    if (weight.dtype == torch.bfloat16 and onednn_has_bfloat16()) or inputs.numel() <= _FEW_ROWS * inputs.shape[-1]:
        return torch.nn.functional.linear(inputs, weight, bias)
    wide, pieces = inputs.float(), weight.split(max(_PIECE // weight.shape[1], 1))
    outputs = torch.cat([(wide @ piece.float().T).to(inputs.dtype) for piece in pieces], -1)
    return outputs if bias is None else outputs + bias


def table_size(matrix: Packed) -> int:
    """The bytes of the table that `CpuInt4` may make for a matrix."""
    return 0 if cc.has_compiler() else _table_size(matrix)


def _table_size(matrix: Packed) -> int:
    """Two bfloat16 numbers for each scale."""
    packing = matrix.packing
    is_simple = packing.block_rows == 1 and not packing.mins and not packing.super_dtype
    has_table = packing.code == "uint4" and packing.group in _GROUPS and is_simple
    return 4 * matrix.scales.numel() if has_table and matrix.rows * matrix.columns > SMALL else 0
