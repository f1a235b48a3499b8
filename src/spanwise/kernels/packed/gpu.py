"""The Triton kernel as a PyTorch op, so that `torch.compile` and profilers take it whole. Triton is imported late."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from spanwise.hardware.attention import AMPERE
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.fast import FastKernel
from spanwise.kernels.packed.layout import Packed, Packing


class TritonProduct(FastKernel):
    name = "the Triton kernel"
    most_rows = 64

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        on_gpu = matrix.codes.is_cuda and torch.cuda.get_device_capability(matrix.codes.device) >= AMPERE
        return on_gpu and find_spec("triton") is not None

    def product(self, inputs: Tensor, matrix: Packed, experts: Tensor | None = None) -> Tensor:
        inputs = matrix.in_column_order(inputs)
        packing, tensors = matrix.packing, (matrix.codes, matrix.scales, matrix.zeros)
        layout = packing.code, packing.group, packing.block_rows
        return torch.ops.spanwise.packed_product(inputs.contiguous(), experts, *tensors, *layout)


def _matrix(codes: Tensor, scales: Tensor, zeros: Tensor | None, code: Any, group: int, block_rows: int) -> Packed:
    return Packed(Packing(code, group, scales.dtype, block_rows, zeros is not None), codes, scales, zeros)


def with_triton(inputs: Tensor, experts: Tensor | None, *matrix: Any) -> Tensor:
    from spanwise.kernels.packed.triton_kernel import launch

    return launch(inputs, _matrix(*matrix), experts)


def _plainly(inputs: Tensor, experts: Tensor | None, *matrix: Any) -> Tensor:
    packed = _matrix(*matrix)
    return plain.product(inputs, packed) if experts is None else plain.gathered_product(inputs, packed, experts)


_library = torch.library.Library("spanwise", "DEF")
_library.define(
    "packed_product(Tensor inputs, Tensor? experts, Tensor codes, Tensor scales, Tensor? zeros, "
    "str code, int group, int block_rows) -> Tensor"
)
_library.impl("packed_product", with_triton, "CUDA")
_library.impl("packed_product", _plainly, "CPU")
_library.impl("packed_product", lambda inputs, _, codes, *__: inputs.new_empty(len(inputs), codes.shape[-2]), "Meta")
