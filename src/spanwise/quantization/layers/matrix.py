"""The module that holds a packed matrix, or a stack of them, and multiplies by it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spanwise.kernels.packed import plain
from spanwise.kernels.packed.fast import FastKernel
from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.quantization.layers.weight import write_count

# The first is empty, and has the dtype that the weights would have. transformers takes a model's from its first float.
PARTS = ("dtype_marker", "codes", "scales", "zeros", "order")


class FastPath(NamedTuple):
    """A kernel that has proved itself, for inputs on one device and in one dtype."""

    kernel: FastKernel
    device: torch.device
    dtype: torch.dtype
    table: Tensor | None
    writes: int | None = None  # the matrix's `writes_to_scales` when the table was made from them


class PackedMatrix(nn.Module):
    packing: Packing
    fast_path: FastPath | None = None

    def hold(self, matrix: Packed, dtype: torch.dtype) -> None:
        self.packing, marker = matrix.packing, matrix.codes.new_empty(0, dtype=dtype)
        for name, tensor in zip(PARTS, (marker, matrix.codes, matrix.scales, matrix.zeros, matrix.order), strict=True):
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))

    @property
    def dtype(self) -> torch.dtype:
        return self._held["dtype_marker"].dtype

    @property
    def _held(self) -> Any:
        """A replica that `nn.DataParallel` makes has its tensors as plain attributes."""
        return self._parameters if "codes" in self._parameters else self._parameters | vars(self)

    @property
    def packed(self) -> Packed:
        held, table = self._held, self.fast_path and self.fast_path.table
        return Packed(self.packing, held["codes"], held["scales"], held["zeros"], held["order"], table)

    @property
    def writes_to_scales(self) -> int:
        """How often the scales and zero points have been changed in place, as through `state_dict()`."""
        return sum(write_count(self._held[name]) for name in ("scales", "zeros") if self._held[name] is not None)

    def product(self, inputs: Tensor, expert: int | None = None) -> Tensor:
        """`inputs @ matrix.T`, for inputs of (rows, columns). In a stack, the matrix is that of `expert`."""
        matrix = self.packed if expert is None else self.packed.select(expert)
        if inputs.requires_grad and torch.is_grad_enabled():
            return _Differentiable.apply(inputs, matrix)
        kernel = self._kernel_for(inputs)
        if kernel and 0 < inputs.shape[0] <= kernel.most_rows:
            return kernel.product(inputs, matrix)
        return plain.product(inputs, matrix)

    def gathered_product(self, inputs: Tensor, experts: Tensor) -> Tensor:
        """Each row of inputs times the matrix of its own expert."""
        kernel = self._kernel_for(inputs)
        return (kernel.product if kernel and kernel.gathers else plain.gathered_product)(inputs, self.packed, experts)

    def _kernel_for(self, inputs: Tensor) -> FastKernel | None:
        path = self.fast_path
        if path and path.table is not None and path.writes not in (None, self.writes_to_scales):
            path = self.fast_path = None
        return path.kernel if path and inputs.device == path.device and inputs.dtype == path.dtype else None

    def extra_repr(self) -> str:
        return f"{self.packed.columns} to {self.packed.rows}, {self.packing.code} in groups of {self.packed.group}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        codes, own = state_dict.get(f"{prefix}codes"), self.packed.codes
        if codes is not None and codes.numel() == own.numel():  # their shape says whether they are in tiles
            own.data, self.fast_path = own.data.view(codes.shape), None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A proof holds only on the machine that made it."""
        return super().__getstate__() | {"fast_path": None}


class _Differentiable(torch.autograd.Function):
    """For training an adapter. Autograd itself would keep every expanded piece until the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, matrix: Packed) -> Tensor:
        context.matrix = matrix
        return plain.product(inputs, matrix)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return plain.input_gradient(gradient, context.matrix), None
