"""For cards that Triton doesn't support: bitsandbytes' kernel for one row, which takes any table of 16 values."""

from importlib import import_module

import torch
from torch import Tensor

from spanwise.kernels.packed.fast import FastKernel
from spanwise.kernels.packed.layout import UINT4_ZERO, Packed, Packing
from spanwise.utils.versions import at_least

_GROUPS = (32, 64, 128, 256)
_SMALL = 2**20  # weights. Up to this many, launching the kernels takes longer than any of them


class BitsAndBytesGemv(FastKernel):
    name = "bitsandbytes' kernel"
    most_rows = 4  # each reads the whole matrix

    @staticmethod
    def takes(packing: Packing, rows: int, columns: int) -> bool:
        in_groups = packing.group in _GROUPS and packing.block_rows == 1 and not columns % packing.group
        return packing.code == "uint4" and rows * columns > _SMALL and in_groups and at_least("bitsandbytes", "0.50")

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        is_one_on_gpu = matrix.codes.is_cuda and matrix.codes.dim() == 2
        return is_one_on_gpu and self.takes(matrix.packing, matrix.rows, matrix.columns)

    def prepare(self, matrix: Packed) -> Packed:
        import_module("bitsandbytes")  # which defines its ops
        return matrix

    def product(self, inputs: Tensor, matrix: Packed, experts: Tensor | None = None) -> Tensor:
        inputs, scales = matrix.in_column_order(inputs), matrix.scales.float()
        values = torch.arange(-UINT4_ZERO, UINT4_ZERO, dtype=torch.float32, device=inputs.device)
        swapped = inputs.unflatten(-1, (-1, 2)).flip(-1).flatten(-2).contiguous()  # it reads a byte's high half first
        rest = matrix.codes, (matrix.rows, matrix.columns), scales, values, matrix.group
        output = torch.cat([torch.ops.bitsandbytes.gemv_4bit(row, *rest) for row in swapped.split(1)])
        if matrix.zeros is not None:
            sums = inputs.unflatten(-1, (-1, matrix.group)).sum(-1, dtype=torch.float32)
            output += sums @ ((UINT4_ZERO - matrix.zeros) * scales).T
        return output
