"""Which attention kernels a card can run, and the memory that they take."""

import math
from contextvars import ContextVar

import torch

from spanwise.hardware.builds import Capability

AMPERE: Capability = (8, 0)
_MASK_ALIGNMENT = 8
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"  # a TorchVersion compares by number

# The `attention` option of the model that this thread is building or running.
requested_attention: ContextVar[str] = ContextVar("asked_kernel", default="auto")


def flash_runs(capability: Capability, dtype: torch.dtype, head_size: int = 0) -> bool:
    """Whether FlashAttention can run, as flash_attn's kernel or as SDPA's."""
    return capability >= AMPERE and dtype in (torch.float16, torch.bfloat16) and head_size <= 256


def sdpa_is_fused(capability: Capability, dtype: torch.dtype, head_size: int, masked: bool, grouped: bool) -> bool:
    """Whether SDPA has a fused kernel for this call. If not, its memory grows with the square of the length."""
    half = dtype in (torch.float16, torch.bfloat16)
    flash = flash_runs(capability, dtype, head_size) and not masked
    efficient = (
        (_EFFICIENT_TAKES_GROUPS or not grouped)
        and dtype != torch.float64
        and (dtype != torch.bfloat16 or capability >= AMPERE)
        and head_size % (8 if half else 4) == 0
    )
    return flash or efficient


def sdpa_scratch(
    capability: Capability,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *_: object,
    any_length: bool = False,
    **__: object,
) -> int:
    """Bytes that one SDPA call needs while it runs, beyond its inputs and its result.

    With `any_length`, the most that a call of up to this length needs.
    """
    additive_mask = 0
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        additive_mask = attn_mask.numel() * query.element_size()
    grouped = query.dim() > 2 and query.shape[-3] != key.shape[-3]
    if sdpa_is_fused(capability, query.dtype, query.shape[-1], attn_mask is not None, grouped):
        return additive_mask + (0 if attn_mask is None else _padded_mask(attn_mask, query, any_length))
    # The math kernel works in float32, and holds the scores, their softmax and a flag for each at once.
    heads = math.prod(query.shape[:-2])
    scores = heads * query.shape[-2] * key.shape[-2]
    inputs = query.numel() + heads * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    return additive_mask + 9 * scores + 4 * inputs


def _padded_mask(mask: torch.Tensor, query: torch.Tensor, any_length: bool) -> int:
    """The memory-efficient kernel copies a mask whose rows aren't aligned to 8 numbers, and pads them."""
    is_bool = mask.dtype == torch.bool
    strides = (mask.shape[-1], 1) if is_bool else mask.stride()  # a boolean one has been made additive, and dense
    if not any_length and strides[-1] == 1 and not any(stride % _MASK_ALIGNMENT for stride in strides[:-1]):
        return 0
    width = mask.shape[-1] + _MASK_ALIGNMENT - mask.shape[-1] % _MASK_ALIGNMENT
    return math.prod(mask.shape[:-1]) * width * (query if is_bool else mask).element_size()


def kernels_module(package: str) -> str:
    """The module whose import shows that a package works. xformers itself imports even when its kernels don't."""
    return "xformers.ops" if package == "xformers" else package
