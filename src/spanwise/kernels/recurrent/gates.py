"""Collects the elementwise ops with which a recurrent layer computes its gates, so that they can run as one kernel.

They stand in the layer's `forward` itself, so there is no function to replace. Instead each of them is postponed, and
the kernel that takes the gates asks for their formula. Any other use of a postponed result computes it as usual.
"""

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spanwise.utils.lazy_tensor import LazyTensor

_OPS: dict[str, Callable[..., Any]] = {
    "float": methodcaller("float"),
    "softplus": torch.nn.functional.softplus,
    **{name: getattr(torch, name) for name in ("add", "mul", "neg", "exp", "sigmoid")},
}

# An op's name followed by its operands. A float stands for itself, and an int is the number of an input.
Formula = tuple[Any, ...] | float | int


class Postponed(LazyTensor):
    op: str
    operands: Sequence[Any]
    result: Tensor | None = None

    @classmethod
    def of(cls, op: str, operands: Sequence[Any]) -> "Postponed":
        tensors = [each for each in operands if isinstance(each, Tensor)]
        dtype = torch.float32 if op == "float" else reduce(torch.promote_types, (each.dtype for each in tensors))
        shape = torch.broadcast_shapes(*(each.shape for each in tensors))
        postponed = torch.empty(shape, dtype=dtype, device=tensors[0].device).as_subclass(cls)
        postponed.op, postponed.operands = op, operands
        return postponed

    def resolved(self) -> Tensor:
        if self.result is None:
            self.result = _OPS[self.op](*self.operands)
        return self.result


class PostponingMode(TorchFunctionMode):
    """Postpones the ops on tensors whose last axis has one of these sizes, such as the number of heads."""

    def __init__(self, widths: Collection[int]) -> None:
        super().__init__()
        self.widths = widths

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (op := getattr(func, "__name__", "")) in _OPS and not kwargs and all(map(self._is_operand, args)):
            return Postponed.of(op, args)
        if op == "tensor_split" and isinstance(gate := args[0], Postponed) and _splits_nothing_off(args, kwargs):
            return gate, torch.empty(gate.shape[0], 0, *gate.shape[2:], dtype=gate.dtype, device=gate.device)
        return func(*args, **kwargs or {})

    def _is_operand(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return isinstance(value, float)
        return value.is_floating_point() and value.dim() > 0 and value.shape[-1] in self.widths


def _splits_nothing_off(args: Any, kwargs: Any) -> bool:
    """A layer splits off the tokens whose states it is to keep one by one. With a kernel there are none."""
    return kwargs == {"dim": 1} and isinstance(args[1], list) and args[1] == [args[0].shape[1]]


def formulas_of(tensors: Sequence[Tensor]) -> tuple[tuple[Formula, ...], list[Tensor]]:
    """How each is computed, and the inputs of those formulas."""
    inputs: list[Tensor] = []

    def formula(value: Any) -> Formula:
        if isinstance(value, Postponed) and value.result is None:
            return value.op, *map(formula, value.operands)
        if not isinstance(value, Tensor):
            return value
        inputs.append(value.resolved() if isinstance(value, Postponed) else value)
        return len(inputs) - 1

    return tuple(map(formula, tensors)), inputs


def evaluate(formulas: Sequence[Formula], *inputs: Tensor) -> tuple[Tensor, ...]:
    def value(formula: Formula) -> Any:
        if isinstance(formula, tuple):
            return _OPS[formula[0]](*map(value, formula[1:]))
        return formula if isinstance(formula, float) else inputs[formula]

    return tuple(map(value, formulas))
