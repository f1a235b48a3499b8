"""xformers' `memory_efficient_attention`, and the masks that models give it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from spanwise.compat.stand_ins.flash import unsupported
from spanwise.kernels.attention import attend


class AttentionBias:
    pass


class LowerTriangularMask(AttentionBias):
    pass


class LowerTriangularFromBottomRightMask(AttentionBias):
    pass


@dataclass
class _Bounds:
    seqstart_py: list[int]


@dataclass
class BlockDiagonalMask(AttentionBias):
    q_seqinfo: _Bounds
    k_seqinfo: _Bounds

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        return cls(*(_Bounds([0, *accumulate(map(int, sizes))]) for sizes in (q_seqlen, kv_seqlen or q_seqlen)))

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


MASKS = (LowerTriangularMask, LowerTriangularFromBottomRightMask, BlockDiagonalMask, BlockDiagonalCausalMask)


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,  # only says which kernel should do the same sums
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Takes (batch, length, size), (batch, length, heads, size) or (batch, length, groups, heads, size)."""
    shape = (*query.shape[:-1], value.shape[-1])
    if query.dim() == 5:
        key, value = (tensor.expand(*tensor.shape[:2], *query.shape[2:4], -1) for tensor in (key, value))
    q, k, v = (tensor.unsqueeze(2).flatten(2, -2) for tensor in (query, key, value))
    kind = type(attn_bias).__name__  # by name, so that the real package's masks work too
    options: dict[str, Any] = {"scale": scale, "dropout": p, "from_top_left": "BottomRight" not in kind}
    if kind in (mask.__name__ for mask in MASKS):
        options["window"] = None, None if kind == "BlockDiagonalMask" else 0
    elif type(attn_bias) in (Tensor, torch.nn.Parameter):
        bias = attn_bias.unsqueeze(1).flatten(1, -3).expand(-1, -1, q.shape[1], k.shape[1])
        options["bias"] = lambda rows, columns: bias[:, :, rows, columns]
    elif attn_bias is not None:
        raise unsupported(f"xformers' {kind}")

    if kind.startswith("BlockDiagonal"):
        spans = zip(pairwise(attn_bias.q_seqinfo.seqstart_py), pairwise(attn_bias.k_seqinfo.seqstart_py), strict=True)
        parts = [attend(q[:, a:b], k[:, c:d], v[:, c:d], **options) for (a, b), (c, d) in spans]
        output = torch.cat(parts, dim=1)
    else:
        output = attend(q, k, v, **options)
    return output.view(shape).to(output_dtype or query.dtype)
