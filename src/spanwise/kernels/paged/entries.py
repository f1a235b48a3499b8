"""What a model's attention is handed in place of its keys, values and mask. Each is made only when needed."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from torch import Tensor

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
    copy_out: Callable[[], Tensor]
    attend: Callable[..., Any]  # takes the model's own attention function, and then that function's arguments

    @classmethod
    def of(
        cls, pages: Tensor, rows: int, width: int, gather: Callable[[], Tensor], attend: Callable[..., Any]
    ) -> "PagedEntries":
        entries = pages.as_strided((rows, pages.shape[2], width, pages.shape[3]), (0, 0, 0, 0)).as_subclass(cls)
        entries.pages, entries.copy_out, entries.attend = pages, cache(gather), attend
        return entries

    def resolved(self) -> Tensor:
        return self.copy_out()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Layers that share keys move them to their own device, which is mostly where they are."""
        return self if (args, kwargs) == ((self.device,), {}) else self.resolved().to(*args, **kwargs)
