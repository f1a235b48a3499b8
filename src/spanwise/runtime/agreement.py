"""How far apart two computations of the same logits are, and how far rounding alone may take them."""

from typing import Any

import torch
from torch import Tensor

_FLOAT32_TOLERANCE = 1e-4
_ROUNDINGS = 6  # in 16 bits, in units of the dtype's precision
_NOISE_MARGIN = 3
_WIDEST = 4  # times the dtype's own tolerance. A larger difference isn't rounding
ATTEMPTS = 3  # rounding may send a token to another expert by chance, whereas a fault shows with any tokens


def logits_error(actual: Tensor, expected: Tensor) -> float:
    """The spread of the differences, as a share of the logits' own spread. NaN if either has NaN."""
    actual, expected = (
        each.cpu().float().clamp(min=-1e4).log_softmax(-1).clamp(min=-100) for each in (actual, expected)
    )
    return float(((actual - expected).std(-1) / expected.std(-1).clamp(min=1e-30)).max())


def tolerance_for(model: Any, noise: float) -> float:
    """`noise` is the model's `rounding_noise`. It must never be the difference that is being judged."""
    quantized = any(weight.dtype.itemsize == 1 for weight in model.parameters())  # whose kernels compute in 16 bits
    rounding = max(_ROUNDINGS * torch.finfo(torch.bfloat16 if quantized else model.dtype).eps, _FLOAT32_TOLERANCE)
    widest = _WIDEST * rounding
    return min(max(rounding, _NOISE_MARGIN * noise), widest) if noise <= widest else rounding
