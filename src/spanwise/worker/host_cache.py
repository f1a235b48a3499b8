"""The prefix cache's second level, in host memory: how large it is, and the copies to it and from it.

The scheduler decides what is where. Each rank keeps its own part of each page.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spanwise.engine.batch import PAGE_SIZE, CacheSize, Group, Swap, Window, pages_for
from spanwise.engine.block_manager import HostCache
from spanwise.hardware.host import available_memory, memory_for_caches
from spanwise.planning.plan import Plan
from spanwise.utils.units import GiB, MiB, parse_size
from spanwise.worker.cache.kv_cache import CacheCost, KVCache
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.rank_group import rpc

_DEFAULT_SHARE = 1 / 4  # of the available memory
_LEFT_AVAILABLE = 2 * GiB  # with less, the cache doesn't grow
_FOR_SNAPSHOTS = 1 / 4  # of the cache, in a model that has full attention too
_MOST_CONTEXTS = 64  # however small they are, since the scheduler has a record of each page
_INTERVALS = 512, 8192  # the bounds on that of snapshots, in tokens
_STAGING = 16 * MiB  # at most, gathered on a GPU for one round of copies


@dataclass(frozen=True)
class CacheBytes:
    """What the KV cache's parts take on all the devices of all ranks together."""

    page: Counter[Window]
    state: int
    has_gpus: bool
    available: int  # on the host that has least

    @classmethod
    def of(cls, runner: ModelRunner) -> "CacheBytes":
        ranks = runner.ranks.collective_rpc(_survey, runner.kv_cache)
        costs = [cost for by_device, _ in ranks for cost in by_device.values()]
        page, state = sum((cost.page for cost in costs), Counter[Window]()), sum(cost.state for cost in costs)
        has_gpus = any(index >= 0 for by_device, _ in ranks for index in by_device)
        return cls(page, state, has_gpus, min(available for _, available in ranks))

    @property
    def snapshot(self) -> int:
        return self.state + sum(size * _snapshot_pages(window) for window, size in self.page.items() if window)

    @property
    def snapshot_interval(self) -> int:
        """The tokens whose pages take about as much as a snapshot. A power of two, so that it suits the chunks."""
        tokens = self.snapshot * PAGE_SIZE // self.page[None] if self.page[None] else _INTERVALS[1]
        return 1 << min(max(tokens, _INTERVALS[0]), _INTERVALS[1]).bit_length() - 1

    def host_cache(self, option: int | str | None, context: int) -> HostCache:
        """`option` is the size that the user has given. Without a GPU, the KV cache is in host memory already."""
        room = int(self.available * _DEFAULT_SHARE) * self.has_gpus if option is None else parse_size(option)
        most_pages = _MOST_CONTEXTS * pages_for(context)
        share = int(room * _FOR_SNAPSHOTS) if self.page[None] else room
        snapshots = min(share // self.snapshot, most_pages // 8) if self.snapshot else 0
        pages = {window: snapshots * _snapshot_pages(window) for window in self.page if window}
        full = {None: (room - snapshots * self.snapshot) // self.page[None]} if self.page[None] else {}
        counts = {window: min(count, most_pages) for window, count in (*pages.items(), *full.items())}
        return HostCache(CacheSize(counts, snapshots * bool(self.state)), lambda: available_memory() > _LEFT_AVAILABLE)


def _snapshot_pages(window: int) -> int:
    return pages_for(window) + 1


@rpc
def _survey(plan: Plan, kv_cache: KVCache) -> tuple[dict[int, CacheCost], int]:
    return dict(kv_cache.costs()), memory_for_caches()


@rpc
def swap(plan: Plan, kv_cache: KVCache, swaps: Sequence[Swap]) -> None:
    """Each copy waits for the steps before it on its GPU. It uses memory that their activations have left."""
    staging = min([_STAGING, *(gpu.activations // 4 for gpu in plan.gpus if gpu.index >= 0)])
    for each in swaps:
        for number, bundle in enumerate(_bundles(kv_cache, each.group, staging)):
            at_once = max(staging // _page_bytes(bundle), 1)
            for first in range(0, len(each.pages), at_once):
                pages = torch.tensor(each.pages[first : first + at_once], device=bundle[0].device)
                keys = [(each.group, number, page) for page in each.host_pages[first : first + at_once]]
                if each.to_host:
                    _download(bundle, pages, kv_cache.host, keys)
                else:
                    _upload([kv_cache.host[key] for key in keys], bundle, pages)


def _bundles(kv_cache: KVCache, group: Group, staging: int) -> Iterator[list[Tensor]]:
    """The group's tensors, in lists whose entries for one page are joined, to be copied in one piece."""
    paged = (pages for name, pages in kv_cache.pages.items() if kv_cache.windows[name] == group)
    alike: defaultdict[object, list[Tensor]] = defaultdict(list)
    for tensor in filter(Tensor.numel, kv_cache.states.values() if group == "states" else paged):
        bundle = alike[tensor.device, tensor.dtype]
        if bundle and _page_bytes([*bundle, tensor]) > staging:
            yield bundle.copy()
            bundle.clear()
        bundle.append(tensor)
    yield from alike.values()


def _page_bytes(bundle: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in bundle) // len(bundle[0])


def _download(bundle: list[Tensor], pages: Tensor, host: dict[Any, Tensor], keys: Sequence[object]) -> None:
    """A page on the host gets its memory when it is first used, and keeps it."""
    joined = torch.cat([tensor.index_select(0, pages).view(len(pages), -1) for tensor in bundle], dim=1)
    for key, row in zip(keys, joined, strict=True):
        if key not in host:
            host[key] = torch.empty_like(row, device="cpu")
        host[key].copy_(row)


def _upload(rows: list[Tensor], bundle: list[Tensor], pages: Tensor) -> None:
    parts = torch.stack(rows).to(pages.device).split([tensor.shape[1:].numel() for tensor in bundle], dim=1)
    for tensor, part in zip(bundle, parts, strict=True):
        tensor.index_copy_(0, pages, part.view(len(pages), *tensor.shape[1:]))
