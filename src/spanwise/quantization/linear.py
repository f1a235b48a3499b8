"""The linear layers that can be quantized."""

from typing import Any

from torch import nn


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def widths(layer: Any) -> tuple[int, int]:
    """A layer's numbers of input and output features. GPT-2's Conv1D stores its matrix transposed."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)
