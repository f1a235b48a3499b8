"""Attention with the options of the fused kernels, in memory that grows only linearly with the length."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention

from spanwise.hardware.attention import sdpa_is_fused

ROWS = 256  # queries at a time, wherever scores or a mask have to be written out
Bias = Callable[[slice, slice], Tensor]  # what to add to the scores of these queries and keys


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    window: tuple[int | None, int | None] = (None, None),
    from_top_left: bool = False,
    softcap: float = 0.0,
    bias: Bias | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Tensors are (batch, length, heads, size), and keys may have fewer heads than queries.

    A query sees `window[0]` keys before its own and `window[1]` after, so causal attention is `(None, 0)`. The last
    query's own key is the last one, unless `from_top_left`. A query that sees no key gives zeros.
    """
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    queries, keys = query.shape[2], key.shape[2]
    shift = 0 if from_top_left else keys - queries
    before, after = (queries + keys if reach is None else reach for reach in window)

    everything = shift + after >= keys - 1
    plain = not softcap and bias is None and before >= queries - 1 + shift and (everything or after == shift == 0)
    if plain and queries and keys and _is_fused(query):
        output = scaled_dot_product_attention(query, key, value, None, dropout, not everything, scale=scale)
        return output.transpose(1, 2).contiguous()

    output = query.new_zeros(query.shape[0], queries, query.shape[1], value.shape[3])
    for start in range(max(-shift - after, 0), min(queries, keys - shift + before), ROWS):
        rows = slice(start, min(start + ROWS, queries, keys - shift + before))
        columns = slice(max(rows.start + shift - before, 0), min(rows.stop + shift + after, keys))
        if columns.start >= columns.stop:
            continue
        ahead = distances(rows, columns, shift, query.device)
        mask = (ahead >= -before) & (ahead <= after)
        if bias or softcap:
            mask = torch.where(mask, bias(rows, columns).float() if bias else 0.0, -math.inf)
        part = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        output[:, rows] = _attend_part(*part, mask, scale, softcap, dropout).transpose(1, 2)
    return output


def distances(rows: slice, columns: slice, shift: int, device: torch.device) -> Tensor:
    """For each query and key, the key's position less the query's."""
    own = torch.arange(rows.start + shift, rows.stop + shift, device=device)
    return torch.arange(columns.start, columns.stop, device=device) - own[:, None]


def _attend_part(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, softcap: float, dropout: float
) -> Tensor:
    if mask.dtype == torch.bool:
        return scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + mask
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return (drop(weights, dropout) @ value.float()).to(query.dtype)


def _is_fused(query: Tensor) -> bool:
    if query.device.type != "cuda":
        return True
    return sdpa_is_fused(torch.cuda.get_device_capability(query.device), query.dtype, query.shape[-1], False, False)
