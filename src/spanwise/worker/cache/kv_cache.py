"""The tensors that hold every sequence's keys, values and recurrent states. Each is on its layer's device."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from torch import Tensor

from spanwise.engine.batch import CacheSize, Window
from spanwise.utils.torch_internals import allocation_size
from spanwise.worker.cache.paged_attention import PagedAttention
from spanwise.worker.cache.spec import CacheSpec
from spanwise.worker.graphs.pool import GraphPool

Name = tuple[int, str]  # a layer, and which of its tensors


@dataclass
class CacheCost:
    """The bytes that the cache takes on one device."""

    page: Counter[Window] = field(default_factory=Counter)
    state: int = 0
    rounding: int = 0

    def of(self, size: CacheSize) -> int:
        pages = sum(self.page[window] * count for window, count in size.pages.items())
        return pages + self.state * size.states + self.rounding


@dataclass
class KVCache:
    """A tensor is made when a layer first writes to it, so a pipeline's rank has only those of its own layers."""

    spec: CacheSpec
    size: CacheSize
    pages: dict[Name, Tensor] = field(default_factory=dict)  # (pages, entries in a page, ...)
    windows: dict[Name, Window] = field(default_factory=dict)  # of each of those
    states: dict[Name, Tensor] = field(default_factory=dict)  # (slots, ...)
    checked: set[Name] = field(default_factory=set)  # by `CacheAccess.check_counts`
    paged_attention: PagedAttention | None = None
    has_gathered: bool = False  # the last forward pass copied keys or values out of their pages
    graphs: GraphPool | None = None  # they have the addresses of these tensors

    def resize(self, size: CacheSize) -> None:
        """Allocate every tensor afresh. The contents are lost."""
        self.size, self.graphs = CacheSize(), None
        for tensors in (self.pages, self.states):
            tensors.update({name: tensor.new_empty(0, *tensor.shape[1:]) for name, tensor in tensors.items()})
        for name, tensor in self.pages.items():
            self.pages[name] = tensor.new_empty(size.pages.get(self.windows[name], 0), *tensor.shape[1:])
        for name, tensor in self.states.items():
            self.states[name] = tensor.new_empty(size.states, *tensor.shape[1:])
        self.size = size

    def costs(self) -> dict[int, CacheCost]:
        """By GPU index, with -1 for the CPU."""
        costs: defaultdict[int, CacheCost] = defaultdict(CacheCost)
        for name, tensor in self.pages.items():
            costs[tensor.get_device()].page[self.windows[name]] += tensor[0].nbytes
        for tensor in self.states.values():
            costs[tensor.get_device()].state += tensor[0].nbytes
        for tensor in (*self.pages.values(), *self.states.values()):
            costs[tensor.get_device()].rounding += allocation_size(1)
        return costs
