"""Experts that get their tokens from the module around them, and run all at once with `torch.bmm`, as Llama 4's do.

Their own code runs, with stand-ins for the two weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.quantization.layers.matrix import PackedMatrix

_NAMES_USED = {"bmm", "gate_up_proj", "chunk", "down_proj"}


def is_batched(module: nn.Module) -> bool:
    """Whether its code takes only its inputs, and has the gate and the up projection as halves of a weight."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and code.co_argcount == 2 and set(code.co_names) >= _NAMES_USED


def batched_forward(experts: Any, hidden_states: Tensor) -> Tensor:
    return type(experts).forward(_WithStandIns(experts), hidden_states)


class _WithStandIns:
    def __init__(self, experts: Any) -> None:
        *first, second = experts.stacks
        self._experts, self.gate_up_proj, self.down_proj = experts, _Weight(first), _Weight([second])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


class _Weight:
    """Packed stacks side by side, as one tensor of (experts, inputs, outputs)."""

    def __init__(self, stacks: Sequence[PackedMatrix]) -> None:
        matrices = [stack.packed for stack in stacks]
        self._stacks = stacks
        self.shape = torch.Size((len(matrices[0].codes), matrices[0].columns, sum(each.rows for each in matrices)))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any, kwargs: Any = None) -> Any:
        return args[1].product(args[0]) if function is torch.bmm else NotImplemented

    def product(self, inputs: Tensor) -> Tensor:
        parts = [torch.stack([stack.product(rows, n) for n, rows in enumerate(inputs)]) for stack in self._stacks]
        return torch.cat(parts, -1) if parts[1:] else parts[0]
