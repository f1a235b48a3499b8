"""What a model's attention is handed in place of its keys, values and mask. Each is made only when needed."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels.kv_quantization import entry_size
from spanwise.utils.lazy_tensor import LazyTensor

KNOWN_TENSORS = frozenset({"s_aux", "position_ids", "cache_position"})  # any other may change what a query sees


class DeferredMask:
    def attend(self, own: Callable[..., Any], layer: Any, query: Tensor, key: Any, value: Any, **options: Any) -> Any:
        """Takes the place of `own`, the model's attention function."""
        raise NotImplementedError


# While it is set, this stands in for transformers' makers of masks. It takes the attention's name, then their keywords.
mask_maker: ContextVar[Callable[..., DeferredMask] | None] = ContextVar("mask_maker", default=None)


class PagedEntries(LazyTensor):
    """(rows, heads, tokens, size), padded on the left."""

    pages: Tensor
    gather_heads: Callable[..., Tensor]  # takes a slice of the heads, or nothing for all
    copy_out: Callable[[], Tensor]  # gathers all, once
    attend: Callable[..., Any]  # takes the model's own attention function, and then that function's arguments

    @classmethod
    def of(
        cls,
        pages: Tensor,
        dtype: torch.dtype | None,
        rows: int,
        width: int,
        gather: Callable[..., Tensor],
        attend: Callable[..., Any],
    ) -> "PagedEntries":
        """`dtype` is that of the values, if the pages are quantized."""
        shape = rows, pages.shape[2], width, entry_size(pages)
        entries = (pages.view(dtype) if dtype else pages).as_strided(shape, (0, 0, 0, 0)).as_subclass(cls)
        entries.pages, entries.gather_heads, entries.copy_out, entries.attend = pages, gather, cache(gather), attend
        return entries

    def resolved(self) -> Tensor:
        return self.copy_out()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Layers that share keys move them to their own device, which is mostly where they are."""
        return self if (args, kwargs) == ((self.device,), {}) else self.resolved().to(*args, **kwargs)
