"""Swaps host tensors among the processes of one machine, over gloo on loopback."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A rank may wait long for a slow one. It is for others to notice one that is lost, or that hangs.
TIMEOUT = timedelta(minutes=30)
_DIGITS = 7  # of a text's length. An odd size, so that a rank that is out of step can't take activations for it


class Mesh:
    """A connection between each pair of ranks. If one ends, the calls that need it raise RuntimeError."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        """Returns once all ranks have called it."""
        self.peers = [peer for peer in range(size) if peer != rank]
        self._rank = rank
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._threads, options._timeout = [_loopback_device()], 1, TIMEOUT
        self._group = gloo(store, rank, size, options)

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Send and receive dense tensors, by peer. gloo's own collectives would add a hand-over to another thread.

        A message's tag is its size, since gloo would take a shorter one for it and leave the rest as it was.
        """
        works = [
            start([tensor], peer, tensor.nbytes % 2**31)
            for start, tensors in ((self._group.recv, incoming), (self._group.send, outgoing))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        for work in works:
            work.wait()

    def all_gather_text(self, text: str) -> list[str]:
        """What each rank says, in their order."""
        own = text.encode() + b"\n"  # a buffer can't be empty
        lengths = self._all_gather(b"%0*d" % (_DIGITS, len(own)), [_DIGITS] * (len(self.peers) + 1))
        return [each[:-1].decode() for each in self._all_gather(own, list(map(int, lengths)))]

    def _all_gather(self, own: bytes, sizes: list[int]) -> list[bytearray]:
        buffers = [bytearray(own if rank == self._rank else size) for rank, size in enumerate(sizes)]
        tensors = [torch.frombuffer(each, dtype=torch.uint8) for each in buffers]
        incoming = {peer: tensors[peer] for peer in self.peers}
        self.exchange(dict.fromkeys(self.peers, tensors[self._rank]), incoming)
        return buffers


def _loopback_device() -> Any:
    """gloo's socket thread spins while a sender holds the connection's lock. If the two share a core, it mustn't
    preempt the sender, or it spins for a whole time slice. So it inherits Linux's policy for threads that never do.
    """

    def create() -> Any:
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()
