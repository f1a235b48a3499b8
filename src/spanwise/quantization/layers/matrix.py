"""The module that holds a packed matrix, or a stack of them, and multiplies by it."""

from dataclasses import dataclass
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.kernels.packed import plain
from spanwise.kernels.packed.fast import FastKernel, Linear
from spanwise.kernels.packed.layout import PLANES, Packed, Packing
from spanwise.kernels.packed.routing import Routing
from spanwise.quantization.layers.weight import write_count

# The first is empty, and has the dtype that the weights would have. transformers takes a model's from its first float.
PARTS = ("dtype_marker", *PLANES, "order")
_in_module, _in_matrix = itemgetter(*PARTS[1:]), attrgetter(*PARTS[1:])


@dataclass(slots=True)
class FastPath:
    """A kernel that has proved itself, for inputs on one device and in one dtype."""

    kernel: FastKernel
    device: torch.device
    dtype: torch.dtype
    table: Tensor | None
    writes: int | None = None  # the matrix's `writes_to_scales` when the table was made from them
    bound: tuple[Packed, Linear] | None = None  # the kernel's call, with the matrix that it was bound to


class PackedMatrix(nn.Module):
    packing: Packing
    fast_path: FastPath | None = None

    def hold(self, matrix: Packed, dtype: torch.dtype) -> None:
        self.packing, marker = matrix.packing, matrix.codes.new_empty(0, dtype=dtype)
        for name, tensor in zip(PARTS, (marker, *matrix.planes, matrix.order), strict=True):
            is_ready = tensor is None or isinstance(tensor, nn.Parameter)  # another layer's stays shared
            self.register_parameter(name, tensor if is_ready else nn.Parameter(tensor, requires_grad=False))  # type: ignore[arg-type]

    @property
    def dtype(self) -> torch.dtype:
        return self._held["dtype_marker"].dtype

    @property
    def _held(self) -> Any:
        """A replica that `nn.DataParallel` makes has its tensors as plain attributes."""
        return self._parameters if "codes" in self._parameters else self._parameters | vars(self)

    @property
    def packed(self) -> Packed:
        held, table = self._held, self.fast_path.table if self.fast_path else None
        later = held["high"], held["super_scales"]
        return Packed(self.packing, held["codes"], held["scales"], held["zeros"], held["order"], table, *later)

    @property
    def writes_to_scales(self) -> int:
        """How often the scales and zero points have been changed in place, as through `state_dict()`."""
        return sum(write_count(self._held[name]) for name in ("scales", "zeros") if self._held[name] is not None)

    def expand_on(self, device: torch.device) -> Tensor:
        """The matrix or the stack as an unquantized model has it."""
        return plain.expand_whole(self.packed.map(lambda tensor: tensor.detach().to(device)), self.dtype)

    def product(self, inputs: Tensor, expert: int | None = None) -> Tensor:
        """`inputs @ matrix.T`, for inputs of (rows, columns). In a stack, the matrix is that of `expert`."""
        matrix = self.packed if expert is None else self.packed.select(expert)
        if inputs.requires_grad and torch.is_grad_enabled():
            return _Differentiable.apply(inputs, matrix)
        path = self.path_for(inputs)
        if path and path.kernel.routes and expert is not None:  # for a stack, only this product has been proved
            alone = self.packed.map(lambda tensor: tensor.narrow(0, expert, 1))
            return path.kernel.experts_product(inputs, alone, Routing(inputs.new_zeros(len(inputs), 1), 1))
        return (path.kernel.product if path else plain.product)(inputs, matrix)

    def experts_product(self, inputs: Tensor, routing: Routing) -> Tensor:
        """Each pair's inputs times its expert's matrix. It never waits for a GPU, and records no gradient."""
        path = self.path_for(inputs)
        product = path.kernel.experts_product if path and path.kernel.routes else plain.gathered_product
        return product(inputs, self.packed, routing)

    def path_for(self, inputs: Tensor) -> FastPath | None:
        path = self.fast_path
        if path is None or inputs.dtype != path.dtype or inputs.device != path.device or not inputs.numel():
            return None
        if path.table is not None and path.writes not in (None, self.writes_to_scales):
            path = self.fast_path = None
        return path

    def _bound(self, path: FastPath) -> Linear:
        """The kernel's call for this matrix. It is bound anew if a parameter has been replaced."""
        if (bound := path.bound) and all(map(is_, _in_module(self._held), _in_matrix(bound[0]))):
            return bound[1]
        matrix = self.packed
        path.bound = bound = matrix, path.kernel.bind(matrix)
        return bound[1]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self.fast_path:  # a cast changes the scales' dtype, and a move their device
            self.fast_path.bound = None
        return super()._apply(*args, **kwargs)

    def extra_repr(self) -> str:
        kind = self.packing.block_type or f"{self.packing.code} in groups of {self.packed.group}"
        return f"{self.packed.columns} to {self.packed.rows}, {kind}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        codes, own = state_dict.get(f"{prefix}codes"), self.packed.codes
        if codes is not None and codes.numel() == own.numel():  # their shape says whether they are in tiles
            own.data, self.fast_path = own.data.view(codes.shape), None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A proof holds only on the machine that made it."""
        return super().__getstate__() | {"fast_path": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases had fewer planes."""
        super().__setstate__(state)
        self._parameters.update({name: None for name in PARTS if name not in self._parameters})


class _Differentiable(torch.autograd.Function):
    """For training an adapter. Autograd itself would keep every expanded piece until the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, matrix: Packed) -> Tensor:
        context.matrix = matrix
        return plain.product(inputs, matrix)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return plain.input_gradient(gradient, context.matrix), None
