"""In a batch on the CPU, linear layers multiply their weight by the inputs, where PyTorch does the transpose of that.

With few rows the BLAS library is faster that way round. It applies only in a step, so the start-up trial checks it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.engine.cache.views import current_view


def multiply_weight_first(model: nn.Module) -> None:
    for layer in model.modules():
        is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and "forward" not in vars(layer)
        if is_plain and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if current_view.get() is None or inputs.numel() <= inputs.shape[-1]:
        return nn.Linear.forward(layer, inputs)
    product = torch.mm(layer.weight, inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous()
    return (product if layer.bias is None else product + layer.bias).view(*inputs.shape[:-1], -1)
