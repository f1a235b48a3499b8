"""The plain collectives of tensor parallelism: gloo on loopback, through pinned host memory and between graphs.

They use no link between GPUs, so they work on any cards, also on one that ranks share. Ranks on a CPU use them too,
but over Unix sockets where they can.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise.distributed.collective_sockets import SocketMesh
from spanwise.findings import Finding, SpanwiseError
from spanwise.utils.gloo import Mesh
from spanwise.utils.units import KiB
from spanwise.worker.graphs.cpu import exchanging
from spanwise.worker.graphs.recorder import between_graphs

_LARGE = 256 * KiB  # from here on, moving fewer bytes is worth a second round of messages


class CollectiveError(SpanwiseError):
    """A collective has broken off. The ranks are out of step, so all of them must start again."""


class HostCollective:
    """A `sharding.rule.Ranks`. All ranks make the same calls in the same order, each from one thread at a time.

    A call that runs out of GPU memory hasn't sent or received anything.
    """

    name = "gloo"

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        """Returns once all ranks have called it. It has connections of its own, apart from the transport's."""
        self.rank, self.size = rank, size
        self._mesh = Mesh(dist.PrefixStore("gloo collective", store), rank, size)
        self._peers = self._mesh.peers
        self._carrier: Mesh | SocketMesh = self._mesh  # of tensors

    def over_sockets(self) -> "HostCollective":
        """The same collectives with less latency, at the cost of a busy core while a rank waits. All ranks call it."""
        if (sockets := SocketMesh.connect(self.rank, self.all_gather_text)) is None:
            return self
        fast = copy.copy(self)
        fast.name, fast._carrier = "Unix sockets", sockets
        return fast

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of all ranks' tensors, with the same bits on each. It may overwrite `tensor`."""
        _outside_graphs(self._all_reduce, tensor := tensor.contiguous())
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor. The others give one of its shape and dtype, which may be overwritten."""
        _outside_graphs(self._broadcast, tensor := tensor.contiguous())
        return tensor

    def gather(self, tensor: Tensor, widths: list[int]) -> Tensor | None:
        """On rank 0, all ranks' tensors, joined along the last dimension, in which they have these sizes."""
        if self.rank:
            _outside_graphs(self._send_part, tensor.contiguous())
            return None
        whole = tensor.new_empty(*tensor.shape[:-1], sum(widths))
        _outside_graphs(partial(self._join_parts, widths), tensor, whole)
        return whole

    def all_gather_text(self, text: str) -> list[str]:
        """What each rank says. With it they reach one verdict, such as whether a capture has worked."""
        try:
            return self._mesh.all_gather_text(text)
        except RuntimeError as error:
            raise self._lost() from error

    def _all_reduce(self, tensor: Tensor) -> None:
        own = _downloaded(tensor)
        if self.size == 2 or own.nbytes < _LARGE:
            self._sum_into(own, dict.fromkeys(self._peers, own))
        else:  # each rank sums one part, and then they swap the sums
            parts = own.view(-1).tensor_split(self.size)
            others = {peer: parts[peer] for peer in self._peers}
            self._sum_into(parts[self.rank], others)
            self._exchange(dict.fromkeys(self._peers, parts[self.rank]), others)
        _upload(own, tensor)

    def _sum_into(self, own: Tensor, outgoing: Mapping[int, Tensor]) -> None:
        """Add the other ranks' terms to `own`: in the order of the ranks, and with one rounding to 16 bits."""
        terms = {peer: torch.empty_like(own) for peer in self._peers}
        self._exchange(outgoing, terms)
        if self.size == 2:
            own.add_(terms[1 - self.rank])
            return
        first, *rest = (terms.get(rank, own) for rank in range(self.size))
        total = first.float() if own.is_floating_point() and own.element_size() < 4 else first
        for term in rest:
            total.add_(term)
        own.copy_(total)

    def _broadcast(self, tensor: Tensor) -> None:
        if self.rank == 0:
            self._exchange(dict.fromkeys(self._peers, _downloaded(tensor)), {})
        else:
            self._receive({0: tensor})

    def _send_part(self, part: Tensor) -> None:
        self._exchange({0: _downloaded(part)}, {})

    def _join_parts(self, widths: list[int], own: Tensor, whole: Tensor) -> None:
        parts = {peer: own.new_empty(*own.shape[:-1], widths[peer]) for peer in self._peers}
        self._receive(parts)
        torch.cat([own, *parts.values()], -1, out=whole)

    def _receive(self, targets: Mapping[int, Tensor]) -> None:
        self._exchange({}, buffers := {peer: _host_buffer(target) for peer, target in targets.items()})
        for peer, target in targets.items():
            _upload(buffers[peer], target)

    def _exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        try:
            self._carrier.exchange(outgoing, incoming)
        except RuntimeError as error:
            raise self._lost() from error

    def _lost(self) -> CollectiveError:
        message = f"rank {self.rank} has lost another rank in the middle of a collective."
        return CollectiveError(Finding("rank-lost", message, "that rank's own finding says why"))


def _outside_graphs(collective: Callable[..., None], *tensors: Tensor) -> None:
    """Run it now, and at each replay if a step is being recorded."""
    if tensors[0].is_cuda:
        between_graphs(partial(collective, *tensors))
    else:
        exchanging(collective, *tensors)


def _host_buffer(tensor: Tensor) -> Tensor:
    """PyTorch keeps pinned memory for reuse, and hands it out again only after the copies from it have ended."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True) if tensor.is_cuda else tensor


def _downloaded(tensor: Tensor) -> Tensor:
    return _host_buffer(tensor).copy_(tensor) if tensor.is_cuda else tensor


def _upload(source: Tensor, target: Tensor) -> None:
    if target.is_cuda:
        target.copy_(source, non_blocking=True)
