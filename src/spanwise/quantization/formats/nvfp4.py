"""NVFP4: FP4 codes, an FP8 scale for each group of 16, and one float more for the whole matrix."""

import torch
from torch import Tensor

from spanwise.kernels.packed.layout import Packed, Packing

NVFP4 = Packing("fp4", 16, torch.float8_e4m3fn, super_dtype=torch.float32)


def nvfp4_matrix(packing: Packing, codes: Tensor, scales: Tensor, factors: Tensor) -> Packed:
    """`factors` has one for all, or for each matrix of a stack, or for each of their equal runs of rows."""
    *stack, rows, _ = codes.shape
    factors = (
        factors.float().reshape(*stack, -1) if factors.numel() > 1 else factors.float().reshape(1).expand(*stack, 1)
    )
    by_row = factors.repeat_interleave(rows // factors.shape[-1], -1)
    return Packed(packing, codes, scales.view(torch.uint8), super_scales=by_row[..., None])
