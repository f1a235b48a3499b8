"""The view of the KV cache that the running step has, and the hooks that tell it when each block runs."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.cache.dynamic_view import DynamicCacheView
from spanwise.worker.cache.kv_cache import KVCache
from spanwise.worker.cache.spec import TupleCacheSpec
from spanwise.worker.cache.tuple_view import TupleCacheView
from spanwise.engine.batch import AttentionMetadata
from spanwise.planning.blocks import find_blocks
from spanwise.runtime.hooks import MethodHook

CacheView = DynamicCacheView | TupleCacheView

current_view: ContextVar[CacheView | None] = ContextVar("current_view", default=None)


def view_of(kv_cache: KVCache, metadata: AttentionMetadata, places: torch.Tensor | None = None) -> CacheView:
    access, spec = CacheAccess(kv_cache, metadata, places), kv_cache.spec
    return TupleCacheView(access, spec) if isinstance(spec, TupleCacheSpec) else DynamicCacheView(access, spec)


def hook_blocks(model: nn.Module) -> None:
    """Hook the blocks that this process has."""
    layer = 0
    for block in find_blocks(model):
        if not any(weight.is_meta for weight in block.module.parameters()):
            _CacheHook(block.module, layer)
        layer = 0 if block.ends_stack else layer + 1


class _CacheHook(MethodHook):
    def __init__(self, block: nn.Module, layer: int) -> None:
        super().__init__(block, "forward", torch.device("meta"))
        self._layer = layer

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (view := current_view.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        return view.run_block(self._layer, self.__wrapped__, args, kwargs)
