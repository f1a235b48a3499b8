"""Faster products for the float32 linear layers that a step runs on the CPU, at float32's precision.

With few rows, reading the weights takes most of the time. Weights that were saved in 16 bits lose nothing in a copy of
half the size. Only the engine makes such copies, since a program may change the weights of a model that it has loaded.
"""

from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from spanwise.kernels.packed.cpu_product import is_in_memory, pytorch_is_faster
from spanwise.quantization.layers.cpu_linear import IN_C, check, linears_on_cpu
from spanwise.worker.replacements import Replacement, Replacements

_PART = 2**18  # weights that are compared at once. A whole head's temporaries would take gigabytes
_FOR_COPIES = 1 / 8  # of the host's available memory


class _Float32Linear(Replacement):
    def __init__(self, layer: nn.Linear, replacements: Replacements, weight: Tensor) -> None:
        super().__init__(layer, "forward", replacements)
        self.sink()  # a placement's hooks first bring the inputs to the weight
        self.weight = weight

    def in_step(self, /, input: Tensor) -> Tensor:
        if is_in_memory(input) and input.dtype == torch.float32 and input.numel() and not pytorch_is_faster(input):
            return IN_C.linear(input, self.weight, self.module.bias)
        return self.__wrapped__(input)


@torch.no_grad()
def replace_float32_linears(model: nn.Module, replacements: Replacements) -> None:
    room = psutil.virtual_memory().available * _FOR_COPIES
    for layer in linears_on_cpu(model, torch.float32) if replacements.is_on else ():
        weight = _in_16_bits(layer.weight) if layer.weight.nbytes // 2 <= room else layer.weight
        variant: Any = weight.shape, weight.dtype, layer.bias is None
        if not replacements.proves(IN_C.name, weight.device, variant, partial(check, layer, weight, IN_C)):
            return
        room -= 0 if weight is layer.weight else weight.nbytes
        _Float32Linear(layer, replacements, weight)


def _in_16_bits(weight: Tensor) -> Tensor:
    """A copy with exactly the same values, if there is one, and otherwise the weight itself."""
    parts = weight.flatten().split(_PART)
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.dist(part, part.to(dtype).float(), 1) == 0 for part in parts):
            return weight.to(dtype)
    return weight
