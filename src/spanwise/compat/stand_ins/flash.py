"""flash_attn's attention functions, with its signatures."""

from itertools import pairwise
from typing import Any

from torch import Tensor

from spanwise.findings import SpanwiseError, refusal
from spanwise.kernels.attention import attend, distances

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def unsupported(what: str) -> SpanwiseError:
    message = f"the model's code asks for {what}, which the stand-in on PyTorch's SDPA doesn't have."
    return refusal("attention-unsupported", message, "it needs the real package, and GPUs that the package runs on")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,  # concerns only the backward pass
    return_attn_probs: bool = False,
    **others: Any,
) -> Tensor:
    if asked := ["return_attn_probs"] * return_attn_probs + [name for name in others if others[name] is not None]:
        raise unsupported(f"flash_attn's {asked[0]}")

    def alibi(rows: slice, columns: slice) -> Tensor:
        assert alibi_slopes is not None
        return -alibi_slopes[..., None, None] * distances(rows, columns, k.shape[1] - q.shape[1], q.device).abs()

    before, after = (None if reach < 0 else reach for reach in window_size)
    bias = None if alibi_slopes is None else alibi
    window = before, 0 if causal else after
    return attend(q, k, v, scale=softmax_scale, window=window, softcap=softcap, bias=bias, dropout=dropout_p)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    **others: Any,
) -> Tensor:
    def run(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None) -> Tensor:
        options = dropout_p, softmax_scale, causal, window_size, softcap, slopes, deterministic, return_attn_probs
        return flash_attn_func(q, k, v, *options, block_table=block_table, **others).flatten(0, 1)

    spans = list(zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True))
    lengths = {(queries[1] - queries[0], keys[1] - keys[0]) for queries, keys in spans}
    if len(q) and len(k) and lengths == {(len(q) / len(spans), len(k) / len(spans))}:  # as a picture's tiles are
        q, k, v = (tensor.unflatten(0, (len(spans), -1)) for tensor in (q, k, v))
        return run(q, k, v, alibi_slopes)
    output = q.new_zeros(*q.shape[:2], v.shape[2])
    for index, (queries, keys) in enumerate(spans):
        rows, columns = slice(*queries), slice(*keys)
        slopes = alibi_slopes[index] if alibi_slopes is not None and alibi_slopes.dim() == 2 else alibi_slopes
        output[rows] = run(q[None, rows], k[None, columns], v[None, columns], slopes)
    return output


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    raise unsupported("flash_attn_with_kvcache")
