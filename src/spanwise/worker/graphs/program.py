"""A recorded function: graphs, and what has to happen between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.hardware.transfers import direct_links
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
class Exchange:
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
