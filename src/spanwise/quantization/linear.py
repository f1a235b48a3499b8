"""The linear layers that can be quantized."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes


def is_linear(module: nn.Module) -> bool:
    kind: type = type(module)
    return is_stock_linear(module) or (kind.__bases__ == (nn.Linear,) and _only_multiplies(kind))


def is_stock_linear(module: nn.Module) -> bool:
    """Other libraries replace only these."""
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


@cache
def _only_multiplies(kind: Any) -> bool:
    """Whether a subclass merely spells nn.Linear's `forward` another way, as Falcon's does.

    It is tried on a stand-in that has only a weight and a bias, so one that depends on any setting fails. The numbers
    are exact in bfloat16, and large enough to show a clamp.
    """
    if [name for name in vars(kind) if name == "__init__" or not name.startswith("__")] != ["forward"]:
        return False
    with _disable_current_modes(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        numbers = (torch.arange(24) * 5 % 7 - 3).bfloat16()
        inputs, weight = numbers.view(2, 3, 4) * 2**20, numbers[:20].view(5, 4)
        for bias in (None, numbers[:5] * 2**20):
            try:
                found = kind.forward(SimpleNamespace(weight=weight, bias=bias), inputs)
                torch.testing.assert_close(found, nn.functional.linear(inputs, weight, bias), rtol=0, atol=0)
            except Exception:  # it is any model's code
                return False
    return True


def widths(layer: Any) -> tuple[int, int]:
    """A layer's numbers of input and output features. GPT-2's Conv1D stores its matrix transposed."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)
