"""An embedding table in host memory, for a model on GPUs. Rows are gathered there, and only they are uploaded.

Gathering rounds nothing, so the model gets the very numbers that a table on the GPU would give.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.planning.blocks import find_blocks, place_of
from spanwise.quantization.layers.weight import LazyWeight
from spanwise.runtime.embedding_guard import check_lookup, table_and_ids
from spanwise.utils.nested import map_leaves
from spanwise.utils.scoped import scoped_value

# For each table, the ids that the model is expected to look up, and their rows. Both are on the GPU.
_prefetched: ContextVar[dict[object, tuple[Tensor, Tensor]] | None] = ContextVar("prefetched", default=None)


def host_embeddings(model: nn.Module, main_device: torch.device) -> dict[str, nn.Embedding]:
    """By name, the embeddings outside the blocks that are in host memory although the main device is a GPU."""
    if main_device.type != "cuda":
        return {}
    on_host = {name: module for name, module in _embeddings(model) if module.weight.is_cpu}
    blocks = {block.name: block.name for block in find_blocks(model)} if on_host else {}
    return {name: module for name, module in on_host.items() if place_of(name, blocks) is None}


def _embeddings(model: nn.Module) -> Iterator[tuple[str, nn.Embedding]]:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.max_norm is None:
            yield name, module


def look_up(model: nn.Module, embedding: Callable[..., Tensor], args: Any, kwargs: Any, device: torch.device) -> Tensor:
    """A call of `F.embedding` whose table is on the host. The ids are downloaded, unless their rows were prefetched."""
    table, ids = table_and_ids(args, kwargs)
    if prefetched := (_prefetched.get() or {}).get(_identity(table)):
        expected, rows = prefetched
        if (ids.shape, ids.device) == (expected.shape, expected.device) and (ids == expected).all():
            return rows.clone()
    args, kwargs = map_leaves((args, kwargs), lambda tensor: tensor if tensor is table else tensor.cpu())
    check_lookup(model, *args, **kwargs)
    return embedding(*args, **kwargs).to(device, non_blocking=True)


def gather(tables: Sequence[Tensor], ids: Tensor) -> list[Tensor]:
    """Each table's rows for ids that are on the host."""
    return [torch.embedding(table, _within(table, ids)) for table in tables]


def prefetching(tables: Sequence[Tensor], ids: Tensor, rows: Sequence[Tensor]) -> AbstractContextManager[None]:
    """Within this, a lookup of these ids gets the rows from `gather`, which have been uploaded.

    A CUDA graph then holds the lookup with no wait, and checks that the ids are the same. One that is beyond its table
    fails that check, so the step is repeated eagerly, where the guard refuses it.
    """
    pairs = zip(tables, rows, strict=True)
    return scoped_value(_prefetched, {_identity(table): (_within(table, ids), own) for table, own in pairs})


def _identity(table: Tensor) -> object:
    """A packed embedding makes a new `weight` each time that it is asked for one."""
    return table.layer if isinstance(table, LazyWeight) else table


def _within(table: Tensor, ids: Tensor) -> Tensor:
    return ids.clamp(0, len(table) - 1)
