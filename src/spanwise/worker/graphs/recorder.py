"""Turns the ops of a running function into graphs and the copies between them.

Each graph is replayed as soon as it ends. So whatever happens between two of them sees real values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from spanwise.hardware.transfers import direct_links
from spanwise.runtime.transfer_cache import storage_id
from spanwise.utils.nested import leaves
from spanwise.utils.scoped import scoped_value

Action = Callable[[], object]


@dataclass(frozen=True)
class Program:
    """Its tensors have fixed addresses. The result holds only until the next program of its pool runs."""

    inputs: tuple[Tensor, ...]
    actions: list[Action]
    result: Any
    eager: frozenset[nn.Module]  # the modules that run between the graphs
    devices: frozenset[torch.device]  # that have graphs
    held: list[Tensor]  # of which the graphs have only the addresses

    def __call__(self, *inputs: Tensor) -> Any:
        """An input may have fewer rows than were recorded. The others keep what they had."""
        for fixed, given in zip(self.inputs, inputs, strict=True):
            (fixed if fixed.shape == given.shape else fixed[: len(given)]).copy_(given)
        for action in self.actions:
            action()
        return self.result


@dataclass
class HostCopies:
    """Copies between two graphs, as (target, source). The host waits once for each GPU that it downloads from."""

    downloads: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # into pinned memory
    uploads: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    links: frozenset[tuple[int, int]] = field(default_factory=direct_links.get)

    def __call__(self) -> None:
        for target, source in self.downloads:
            target.copy_(source, non_blocking=True)
        for device in {source.device for _, source in self.downloads}:
            torch.cuda.current_stream(device).synchronize()
        with scoped_value(direct_links, self.links):
            for target, source in self.uploads:
                target.copy_(source, non_blocking=True)


@dataclass(frozen=True)
class EagerCall:
    """Python that runs at each replay. Its results are copied to where the next graph reads them."""

    function: Callable[[], Any]
    results: list[Tensor]

    def __call__(self) -> None:
        for fixed, fresh in zip(self.results, leaves(self.function()), strict=True):
            is_expanded = any(size > 1 and not step for size, step in zip(fixed.shape, fixed.stride(), strict=True))
            if fixed is not fresh and not is_expanded:
                fixed.copy_(fresh)


Result = TypeVar("Result")
current_recorder: ContextVar["Recorder | None"] = ContextVar("current_recorder", default=None)


class Uncapturable(Exception):
    """The message says why there can be no graph: what the code does that none can hold, or a lack of room."""


def between_graphs(function: Callable[[], Result]) -> Result:
    """Call `function`. If a program is being recorded, it will call it again at each replay."""
    recorder = current_recorder.get()
    return recorder.call(function) if recorder else function()


def in_graph(kernel: Callable[[], object], tensors: Sequence[Tensor]) -> None:
    """Start a kernel on these tensors that isn't an op of PyTorch's, and that a recording therefore wouldn't see."""
    if (recorder := current_recorder.get()) and not recorder.is_paused:
        with torch._C.DisableTorchFunction():
            recorder.capture(tensors[0].device, kernel, tensors)
    else:
        kernel()


def unrecorded() -> AbstractContextManager[None]:
    """Around work that is done only once, whether or not a program is being recorded."""
    recorder = current_recorder.get()
    return recorder.paused() if recorder and not recorder.is_paused else nullcontext()


class Recorder:
    """Without a memory pool it is a warm-up, in which ops run as they come, and waits give warnings.

    In a capture they raise instead, before CUDA sees them: a capture that CUDA has refused can't be ended cleanly.
    """

    def __init__(self, inputs: tuple[Tensor, ...], pool: Any = None) -> None:
        self.actions: list[Action] = []
        self.graphs: list[torch.cuda.CUDAGraph] = []  # with any whose capture broke off
        self.devices: set[torch.device] = set()
        self.held: dict[int, Tensor] = {}  # from outside the pool. The graphs have only their addresses
        self._made: set[int] = set()
        self.is_paused = False  # ops are not for a graph
        self.is_warmup, self._pool = pool is None, pool
        self._device: torch.device | None = None  # of the open graph
        self._graph: torch.cuda.CUDAGraph | None = None
        self._exchange: HostCopies | None = None
        self._idle_since: dict[torch.device, HostCopies] = {}  # the last wait for each GPU that has done nothing since
        self._varying: dict[int, Tensor] = {}
        self.note_varying(inputs)

    def varies(self, tensor: Tensor) -> bool:
        """Whether this tensor on the host has other values at each replay."""
        return tensor.is_cpu and storage_id(tensor) in self._varying

    def note_varying(self, tensors: Any) -> None:
        self._varying |= {storage_id(tensor): tensor for tensor in leaves(tensors) if tensor.is_cpu and tensor.numel()}

    def capture(self, device: torch.device, op: Callable[[], Result], operands: Iterable[Tensor]) -> Result:
        """Put an op into a graph on `device`. Its operands stay, even if the model replaces a table that it caches."""
        self._open(device)
        if self.is_warmup:
            return op()
        self.held |= {storage_id(tensor): tensor for tensor in operands if storage_id(tensor) not in self._made}
        result = op()
        self._made |= {storage_id(tensor) for tensor in leaves(result)} - self.held.keys()
        return result

    def _open(self, device: torch.device) -> None:
        if device == self._device:
            return
        self.catch_up()
        self._device = device
        self._idle_since.pop(device, None)
        self.devices.add(device)
        if not self.is_warmup:
            self._graph = torch.cuda.CUDAGraph()
            self.graphs.append(self._graph)
            with torch.cuda.device(device):
                self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
        torch.cuda.set_sync_debug_mode("warn" if self.is_warmup else "error")

    def catch_up(self) -> None:
        """End the open graph or exchange, and run it."""
        self._end_graph()
        if exchange := self._exchange:
            self._exchange = None
            self._add(exchange)
            self._idle_since |= dict.fromkeys((source.device for _, source in exchange.downloads), exchange)
            for target, _ in exchange.uploads:
                self._idle_since.pop(target.device, None)

    def copy(self, source: Tensor, device: torch.device) -> Tensor:
        """Copies that follow each other are one exchange. A late download joins the last one from its GPU."""
        self._end_graph()
        if self._exchange and any(storage_id(source) == storage_id(each) for each, _ in self._exchange.uploads):
            self.catch_up()
        target = torch.empty(source.shape, dtype=source.dtype, device=device, pin_memory=device.type == "cpu")
        self.note_varying(target)
        if target.is_cpu and source.device in self._idle_since:
            self._idle_since[source.device].downloads.append((target, source))
            return target.copy_(source)
        self._exchange = self._exchange or HostCopies()
        (self._exchange.downloads if target.is_cpu else self._exchange.uploads).append((target, source))
        return target

    def call(self, function: Callable[[], Result]) -> Result:
        if self.is_paused:
            return function()
        with self.paused():
            result = function()
            self.note_varying(result)
        self.actions.append(EagerCall(function, list(leaves(result))))
        self._idle_since.clear()
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            self.catch_up()
            yield
        finally:
            self.is_paused = False

    def abandon(self) -> None:
        with suppress(RuntimeError):
            self._close()

    def _end_graph(self) -> None:
        if graph := self._close():
            self._add(graph.replay)

    def _close(self) -> torch.cuda.CUDAGraph | None:
        graph, device, self._graph, self._device = self._graph, self._device, None, None
        if device:
            torch.cuda.set_sync_debug_mode("default")
        if graph:
            with torch.cuda.device(device):
                graph.capture_end()
        return graph

    def _add(self, action: Action) -> None:
        self.actions.append(action)
        action()
