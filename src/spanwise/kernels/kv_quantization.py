"""The format of the 8-bit KV cache: a signed byte for each value, and a scale for each 32, as in llama.cpp's q8_0.

An entry is one head's key or value for one token. It is quantized alone, so it doesn't depend on the tokens beside it.
Its codes are followed by its scales, which have the model's dtype, so a page is one tensor and is copied as any other.
That tensor has integers as wide as a scale, so that rows which write to one place at once can't tear a scale apart.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 32  # values that share a scale. An entry's last group may have fewer
_LARGEST_CODE = 127
_WORDS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32}


def can_quantize(size: int, dtype: torch.dtype) -> bool:
    """Whether entries of `size` values are quantized. The scales must start at a whole word."""
    return dtype in _WORDS and size > 0 and size % dtype.itemsize == 0


def stored_bytes(size: int, dtype: torch.dtype) -> int:
    """What an entry of `size` values takes in an 8-bit cache."""
    return size + -(-size // GROUP) * dtype.itemsize if can_quantize(size, dtype) else size * dtype.itemsize


def is_quantized(entries: Tensor) -> bool:
    return not entries.is_floating_point()


def entry_size(entries: Tensor) -> int:
    """How many values each entry has, whether or not it is quantized."""
    words, word = entries.shape[-1], entries.element_size()
    return (words - -(-words // (GROUP // word + 1))) * word if is_quantized(entries) else words


def quantize(values: Tensor) -> Tensor:
    """The entries are along the last axis. A NaN or an infinity shows in its scale, and so isn't lost."""
    groups, word = _in_groups(values), _WORDS[values.dtype]
    scales = torch.linalg.vector_norm(groups, torch.inf, dim=-1, keepdim=True) / _LARGEST_CODE
    # Where the scale is 0 or not finite, any code will do.
    codes = (groups / scales.float()).round_().clamp_(-_LARGEST_CODE, _LARGEST_CODE)
    codes = codes.to(torch.int8, memory_format=torch.contiguous_format).flatten(-2)[..., : values.shape[-1]]
    return torch.cat([codes.view(word), scales.squeeze(-1).view(word)], dim=-1)


def dequantize(entries: Tensor, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of the values that were quantized."""
    size = entry_size(entries)
    codes, scales = entries.view(torch.int8)[..., :size], entries.view(dtype)[..., size // dtype.itemsize :]
    return (_in_groups(codes) * scales[..., None]).flatten(-2)[..., :size]


def keep_close(old: Tensor, new: Tensor, dtype: torch.dtype, tolerance: float) -> Tensor:
    """The `new` entries, but the `old` one wherever it differs by no more than a code and a relative `tolerance`."""
    values = dequantize(new, dtype).float()
    distance = (dequantize(old, dtype) - values).abs().amax(-1, keepdim=True)
    is_close = distance <= (1 / _LARGEST_CODE + tolerance) * values.abs().amax(-1, keepdim=True)
    return torch.where(is_close, old, new)


def _in_groups(values: Tensor) -> Tensor:
    size = values.shape[-1]
    if size > GROUP and size % GROUP:
        values = pad(values, (0, -size % GROUP))
    return values.unflatten(-1, (-1, min(size, GROUP)))
